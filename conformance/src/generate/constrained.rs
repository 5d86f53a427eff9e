//! Moves the extents that were drawn to the nearest that a kernel's constraints allow.

use opdock::internal::testing;
use opdock::{DType, Operator, Tensor, Value};
use opdock_plugin::{Constraint, Extents};

use super::operator::upload;
use super::shape::{Scale, VERY_LONG};
use super::{Draw, Sequence, Style};
use crate::case::{Block, Storage, positions, row_major};
use crate::description::Declared;
use crate::oracle;

/// Tiles multiply the work of a case. So the oracle is given about this many terms, and eight times
/// as many in a very long case, unless the case was drawn with more.
const TERMS: i64 = 1 << 21;
/// The most dimensions that are tried as partners of one that changes.
const PARTNERS: usize = 9;

/// Adds cases that ignore a kernel's constraints, as a host of ABI 1.0 does.
pub(super) fn add_styles(declared: &Declared, styles: &mut Vec<Style>) {
    if !declared.constraints.is_empty() {
        let single = styles.iter().filter(|style| style.sequence == Sequence::Single).take(12);
        let ignoring = Vec::from_iter(single.map(|&style| Style { constrained: false, ..style }));
        styles.extend(ignoring);
    }
}

/// The next of them from `extent` up, or else the greatest.
pub(super) fn nearest(allowed: &Extents, extent: i64) -> i64 {
    allowed.round_up(extent).or(allowed.last()).unwrap_or(extent)
}

/// One extent in a call: of a tensor, or an integer in a list that may stand for one.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    argument: usize,
    /// The tensor's index in its argument, or the integer's.
    item: usize,
    dimension: Option<usize>,
}

impl<'a> Draw<'a> {
    fn constraints(&self) -> &'a [Constraint] {
        if self.style.constrained { &self.declared.constraints } else { &[] }
    }

    /// The extents of a core kernel's axes, which are named by their letters in the header.
    pub(super) fn core_shape(&mut self, axes: &str, drawn: &[i64]) -> Vec<i64> {
        let (kernel, constraints) = (&self.declared.name, self.constraints());
        let allowed =
            |axis| testing::core_extents(kernel, constraints, axis).unwrap_or(Extents::ANY);
        self.within(&Vec::from_iter(axes.chars().map(allowed)), drawn)
    }

    /// The one shape of a pointwise kernel's operands.
    pub(super) fn pointwise_shape(&mut self, mut drawn: Vec<i64>) -> Option<Vec<i64>> {
        let lacks = |shape: &[i64], it: &Constraint| {
            it.dimension_in(shape.len()).is_none() && !it.extents.contains(1)
        };
        while self.constraints().iter().any(|it| lacks(&drawn, it)) {
            drawn.push((drawn.len() < self.declared.max_rank).then_some(1)?);
        }
        let mut allowed = vec![Extents::ANY; drawn.len()];
        for constraint in self.constraints() {
            if let Some(dim) = constraint.dimension_in(drawn.len()) {
                allowed[dim] = allowed[dim].intersection(&constraint.extents)?;
            }
        }
        Some(self.within(&allowed, &drawn))
    }

    fn within(&mut self, allowed: &[Extents], drawn: &[i64]) -> Vec<i64> {
        if self.constraints().is_empty() {
            return drawn.to_vec();
        }
        let terms = |shape: &[i64]| shape.iter().fold(1_i64, |all, &it| all.saturating_mul(it));
        let is_very_long =
            matches!(self.style.scale, Scale::Exactly(length) if length >= VERY_LONG);
        let budget = terms(drawn).max(if is_very_long { 8 * TERMS } else { TERMS });
        let mut shape = drawn.to_vec();
        for (extent, allowed) in shape.iter_mut().zip(allowed) {
            // Most draws are smaller than a tile, and one tile would hide a fault in the next.
            let further = if self.random.u8(..4) == 0 { allowed.multiple - 1 } else { 0 };
            *extent = nearest(allowed, extent.saturating_add(further));
        }
        // A case that is too large keeps its long extent for as long as it can.
        let mut order = Vec::from_iter(0..shape.len());
        order.sort_by_key(|&dim| drawn[dim]);
        for dim in order {
            let others = terms(&shape) / shape[dim];
            shape[dim] = shape[dim].min(nearest(&allowed[dim], budget / others.max(1)));
        }
        shape
    }

    /// A sample of any other operator, resized until it meets the constraints.
    ///
    /// Only the operator knows which extents must agree. So with each one that changes, this tries
    /// the sets of those that equal it, the smallest first, until the call is valid again.
    pub(super) fn resized(
        &mut self,
        operator: &Operator,
        dtype: DType,
        mut values: Vec<Value>,
    ) -> Option<Vec<Value>> {
        if self.constraints().is_empty() || testing::form(operator).pointwise {
            return Some(values);
        }
        // Two constraints on extents that must agree may take turns.
        for _ in 0..4 * places(&values).len() {
            let Some((place, old, new)) = self.first_misfit(&values)? else { return Some(values) };
            let partners = places(&values).into_iter().filter(|&(other, extent)| {
                let is_list = |at: Place| values[at.argument].as_tensor().is_none();
                let in_step = other.item == place.item || !is_list(place) || !is_list(other);
                other != place && extent == old && in_step
            });
            let partners = Vec::from_iter(partners.map(|it| it.0).take(PARTNERS));
            let mut sets = Vec::from_iter(0..1_usize << partners.len());
            sets.sort_by_key(|set| set.count_ones());
            let mut sets = sets.into_iter().map(|set| {
                let chosen = partners.iter().enumerate().filter(|it| set >> it.0 & 1 == 1);
                Vec::from_iter(chosen.map(|it| *it.1).chain([place]))
            });
            let meta = oracle::device().meta().ok()?.clone();
            let blank = |it: &Tensor, shape: &[i64]| Tensor::empty(&meta, shape, it.dtype()).ok();
            let valid = sets.find(|set| {
                let values = with_extent(&values, set, new, blank);
                values
                    .is_some_and(|values| testing::outputs(operator, &meta, dtype, &values).is_ok())
            })?;
            values = with_extent(&values, &valid, new, |old, shape| self.refilled(old, shape))?;
        }
        None
    }

    /// An extent that is not allowed, and the one to replace it. It fails if a tensor lacks a
    /// dimension that it needs.
    fn first_misfit(&mut self, values: &[Value]) -> Option<Option<(Place, i64, i64)>> {
        for constraint in self.constraints() {
            let tensors = values.get(constraint.argument).into_iter().flat_map(Value::tensors);
            if let Some((item, tensor)) =
                tensors.enumerate().find(|(_, it)| !constraint.admits(it.shape()))
            {
                let dimension = Some(constraint.dimension_in(tensor.rank())?);
                let (place, old) = (
                    Place { argument: constraint.argument, item, dimension },
                    constraint.extent_of(tensor.shape()),
                );
                let further =
                    if self.random.u8(..4) == 0 { constraint.extents.multiple } else { 0 };
                return Some(Some((
                    place,
                    old,
                    nearest(&constraint.extents, old.saturating_add(further)),
                )));
            }
        }
        Some(None)
    }

    /// A tensor of another shape whose elements suit the operator as well. Floats are drawn from
    /// the old ones. Integers may be indices, so they keep their places and repeat.
    fn refilled(&mut self, old: &Tensor, shape: &[i64]) -> Option<Tensor> {
        if old.shape() == shape {
            return Some(old.clone());
        } else if old.numel() == 0
            || shape.iter().try_fold(1_i64, |all, &it| all.checked_mul(it))? > TERMS
        {
            return None;
        }
        let (elements, strides) = (Block::download(old).ok()?.elements, row_major(shape));
        let old_strides = row_major(old.shape());
        let mut bytes = Vec::new();
        for position in positions(0, shape, &strides) {
            let repeated = (0..shape.len()).map(|dim| {
                position / strides[dim] % shape[dim] % old.shape()[dim] * old_strides[dim]
            });
            let source = match old.dtype().is_float() {
                true => self.random.usize(..elements.len()),
                false => repeated.sum::<i64>() as usize,
            };
            bytes.extend(elements.element(source));
        }
        upload(&Storage::new(old.dtype(), bytes), shape)?.as_tensor().cloned()
    }
}

/// Every extent of a call, those of tensors first.
fn places(values: &[Value]) -> Vec<(Place, i64)> {
    let (mut extents, mut integers) = (Vec::new(), Vec::new());
    for (argument, value) in values.iter().enumerate() {
        for (item, tensor) in value.tensors().enumerate() {
            let place = |dim| Place { argument, item, dimension: Some(dim) };
            extents.extend(tensor.shape().iter().enumerate().map(|(dim, &it)| (place(dim), it)));
        }
        let Value::List(items) = value else { continue };
        for (item, value) in items.iter().enumerate() {
            if let Value::Number(opdock::Scalar::Int(integer)) = *value {
                integers.push((Place { argument, item, dimension: None }, integer));
            }
        }
    }
    [extents, integers].concat()
}

/// The same call with `extent` in those places. `remake` gives each tensor in its new shape.
fn with_extent(
    values: &[Value],
    changed: &[Place],
    extent: i64,
    mut remake: impl FnMut(&Tensor, &[i64]) -> Option<Tensor>,
) -> Option<Vec<Value>> {
    let mut values = values.to_vec();
    for (argument, value) in values.iter_mut().enumerate() {
        let items =
            if let Value::List(items) = value { items } else { std::slice::from_mut(value) };
        for (item, value) in items.iter_mut().filter(|it| !matches!(it, Value::None)).enumerate() {
            let mut own = changed.iter().filter(|it| (it.argument, it.item) == (argument, item));
            if let Value::Tensor(tensor) = value {
                let mut shape = tensor.shape().to_vec();
                own.filter_map(|place| place.dimension).for_each(|dim| shape[dim] = extent);
                *tensor = remake(tensor, &shape)?;
            } else if own.next().is_some() {
                *value = extent.into();
            }
        }
    }
    Some(values)
}
