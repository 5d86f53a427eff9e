//! Pads and cuts the calls of core kernels, to fit the constraints that a driver declares.
//!
//! The dimensions of a kernel's tensors are named *axes*, as in `[B, M, K] x [B, K, N]`. A
//! constraint on one dimension holds for its axis, and so for every tensor that has that axis.

use std::iter::zip;

use opdock_plugin::{Constraint, Extents, Reduction};

use super::core;
use crate::ops::router::host::Reach;
use crate::ops::value::read;
use crate::ops::{Args, Operator, OutputMeta, Plan};
use crate::{DType, KernelInfo, Result, Scalar, Tensor, Value};

type Join = fn(&Cut<'_>) -> Result<Vec<Value>>;

/// The axes of a core kernel.
pub(crate) struct Axes {
    name: &'static str,
    /// A letter for each dimension of its leading arguments, which are its tensors.
    arguments: &'static [&'static str],
    results: &'static [&'static str],
    mutated: Option<usize>,
    /// The axis whose elements combine or are indexed. Along any other, the pieces of a call run
    /// one after the other as they are.
    coupled: char,
    /// Runs a call in pieces along that axis, if that can be done.
    join: Option<Join>,
    /// The padding of the argument with that index, which must change no result. It has none if
    /// the kernel only writes it.
    padding: fn(&[Value], usize) -> Option<Scalar>,
}

pub(super) static MATMUL: Axes = Axes {
    name: "core::matmul",
    arguments: &["BMK", "BKN"],
    results: &["BMN"],
    mutated: None,
    coupled: 'K',
    join: Some(join_matmul),
    // Both factors get zeros along K, so no NaN or infinity meets one in a result that is kept.
    padding: |_, argument| (argument < 3).then_some(0.into()),
};

pub(super) static MATMUL_ADD: Axes = Axes {
    name: "core::matmul_add",
    arguments: &["BMK", "BKN", "BMN", "BMN"],
    results: &[],
    mutated: Some(3),
    join: Some(join_matmul_add),
    ..MATMUL
};

pub(super) static GATHER: Axes = Axes {
    name: "core::gather",
    arguments: &["ONI", "OMI"],
    results: &["OMI"],
    mutated: None,
    coupled: 'N',
    join: Some(join_gather),
    // An index that was out of range may now be in the padding, where it still reads zero.
    padding: |_, _| Some(0.into()),
};

pub(super) static SCATTER: Axes = Axes {
    name: "core::scatter",
    arguments: &["ONI", "OMI", "OMI"],
    results: &[],
    mutated: Some(0),
    coupled: 'N',
    join: Some(join_scatter),
    padding: |_, argument| Some(if argument == 1 { -1 } else { 0 }.into()),
};

pub(super) static SCAN: Axes = Axes {
    name: "core::scan",
    arguments: &["ONI"],
    results: &["ONI"],
    join: Some(join_scan),
    ..GATHER
};

pub(super) static SORT: Axes = Axes {
    name: "core::sort",
    arguments: &["RN"],
    results: &["RN", "RN"],
    mutated: None,
    coupled: 'N',
    join: None,
    padding: last_key,
};

impl Axes {
    /// Those of the kernel with that name, if it is of the core.
    pub(crate) fn of(kernel: &str) -> Option<&'static Self> {
        let all = [&MATMUL, &MATMUL_ADD, &GATHER, &SCATTER, &SCAN, &SORT];
        all.into_iter().find(|axes| axes.name == kernel)
    }

    /// The axis that a constraint is about, unless its tensor lacks that dimension.
    fn axis_of(&self, constraint: &Constraint) -> Option<char> {
        let letters = self.arguments.get(constraint.argument)?;
        letters.chars().nth(constraint.dimension_in(letters.len())?)
    }

    /// What the constraints together allow along an axis, unless that is nothing.
    pub(crate) fn extents(&self, constraints: &[Constraint], axis: char) -> Option<Extents> {
        let mut own = constraints.iter().filter(|it| self.axis_of(it) == Some(axis));
        own.try_fold(Extents::ANY, |all, own| all.intersection(&own.extents))
    }

    /// Why no call meets those constraints, if none does.
    pub(crate) fn contradiction(&self, constraints: &[Constraint]) -> Option<String> {
        constraints.iter().find_map(|constraint| match self.axis_of(constraint) {
            Some(axis) => self.extents(constraints, axis).is_none().then(|| {
                format!("its constraints on {axis}, such as {constraint}, allow no extent together")
            }),
            None => (!constraint.extents.contains(1))
                .then(|| format!("it needs {constraint}, but that tensor has no such dimension")),
        })
    }

    /// The plan for a valid call of a kernel that has no definition.
    pub(super) fn plan<'a>(
        &'static self,
        args: Args<'a>,
        metas: impl Into<Vec<OutputMeta>>,
        reach: Reach,
    ) -> Plan<'a> {
        match self.fitting(args) {
            Some(fitting) => Plan::new(metas, move || fitting.run()),
            None => Plan::core(metas, reach),
        }
    }

    /// How to make a valid call fit the driver's kernel, if it does not and can be made to.
    pub(super) fn fitting<'a>(&'static self, args: Args<'a>) -> Option<Fitting<'a>> {
        let claim = args.device.claims().kernel(self.name)?;
        let constraints = &claim.info.constraints[..];
        if constraints.is_empty() || !claim.takes(args.values[0].as_tensor()?.dtype()) {
            return None;
        }
        let (call, mut targets) = (Call { axes: self, args }, Vec::new());
        for (axis, extent) in call.extents() {
            let allowed = self.extents(constraints, axis)?;
            match allowed.round_up(extent) {
                Some(rounded) => targets.extend((rounded != extent).then_some((axis, rounded))),
                None if axis == self.coupled && self.join.is_none() => return None,
                None => return Some(Fitting::Cut(Cut { call, axis, step: allowed.last()? })),
            }
        }
        (!targets.is_empty()).then_some(Fitting::Pad(call, targets))
    }
}

/// Whether a kernel is of the core, and some calls can be neither padded nor cut to fit it.
#[inline]
pub(crate) fn has_calls_that_never_fit(kernel: &KernelInfo) -> bool {
    let is_bounded = |axes: &Axes| {
        axes.extents(&kernel.constraints, axes.coupled).is_none_or(|it| it.greatest.is_some())
    };
    !kernel.constraints.is_empty()
        && Axes::of(&kernel.name).is_some_and(|axes| axes.join.is_none() && is_bounded(axes))
}

/// One step towards a call that fits. The calls that it makes take any further steps.
pub(super) enum Fitting<'a> {
    /// With the new extent of each axis that grows.
    Pad(Call<'a>, Vec<(char, i64)>),
    Cut(Cut<'a>),
}

impl Fitting<'_> {
    pub(super) fn run(&self) -> Result<Vec<Value>> {
        match self {
            Self::Pad(call, targets) => call.padded(targets),
            Self::Cut(cut) => match cut.call.axes.join {
                Some(join) if cut.axis == cut.call.axes.coupled => join(cut),
                _ => cut.side_by_side(),
            },
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    axes: &'static Axes,
    args: Args<'a>,
}

impl<'a> Call<'a> {
    /// Each tensor, with its index and its axes.
    fn tensors(self) -> impl Iterator<Item = (usize, &'static str, &'a Tensor)> {
        let all = zip(self.axes.arguments, self.args.values).enumerate();
        all.filter_map(|(index, (&letters, value))| Some((index, letters, value.as_tensor()?)))
    }

    /// The axis and the extent of each dimension of each tensor.
    fn extents(self) -> impl Iterator<Item = (char, i64)> {
        self.tensors().flat_map(|(_, letters, it)| zip(letters.chars(), it.shape().iter().copied()))
    }

    fn extent(self, axis: char) -> i64 {
        self.extents().find(|own| own.0 == axis).expect("an argument has each axis").1
    }

    fn shape(self, letters: &str) -> Vec<i64> {
        letters.chars().map(|axis| self.extent(axis)).collect()
    }

    /// Calls the kernel with other arguments.
    fn with(self, values: Vec<Value>) -> Result<Vec<Value>> {
        Operator::named(self.axes.name)?.call(self.args.device, values, &[])
    }

    fn padded(self, targets: &[(char, i64)]) -> Result<Vec<Value>> {
        let Axes { results, mutated, coupled, padding, .. } = *self.axes;
        let mut values = self.args.values.to_vec();
        for (index, letters, tensor) in self.tensors() {
            let grown = |axis| targets.iter().find(|it| it.0 == axis).map(|it| it.1);
            let shape = letters.chars().map(|axis| grown(axis).unwrap_or(self.extent(axis)));
            // A broadcast may run on into padding whose results are dropped.
            let dropped = results.first().or(mutated.map(|at| &self.axes.arguments[at]));
            let may_repeat = |dim: usize| {
                let axis = char::from(letters.as_bytes()[dim]);
                axis != coupled && dropped.is_some_and(|letters| letters.contains(axis))
            };
            let shape = &Vec::from_iter(shape);
            values[index] = match padding(self.args.values, index) {
                _ if shape == tensor.shape() => continue,
                Some(filler) => pad(tensor, shape, filler, may_repeat)?.into(),
                None => Tensor::empty(tensor.device(), shape, tensor.dtype())?.into(),
            };
        }
        let outputs = self.with(values.clone())?;
        if let Some(index) = mutated {
            let [own, padded] = [self.args.values, &values].map(|all| read::<&Tensor>(all, index));
            let (own, padded) = (own?, padded?);
            if own.shape() != padded.shape() {
                own.copy_(&corner(padded, own.shape())?)?;
            }
        }
        let cropped = results.iter().enumerate().map(|(index, letters)| {
            corner(read(&outputs, index)?, &self.shape(letters)).map(Value::from)
        });
        cropped.collect()
    }
}

/// The first elements along each dimension.
fn corner(tensor: &Tensor, shape: &[i64]) -> Result<Tensor> {
    tensor.as_strided(shape, tensor.strides(), tensor.offset())
}

/// A tensor of that shape, which starts with `tensor` along each dimension and ends in `filler`.
/// Along a dimension that `may_repeat`, a broadcast stays one.
fn pad(
    tensor: &Tensor,
    shape: &[i64],
    filler: Scalar,
    may_repeat: impl Fn(usize) -> bool,
) -> Result<Tensor> {
    let (mut own, mut stored) = (tensor.shape().to_vec(), shape.to_vec());
    for dim in 0..shape.len() {
        if tensor.strides()[dim] == 0 && own[dim] > 1 && may_repeat(dim) {
            (own[dim], stored[dim]) = (1, 1);
        }
    }
    let source = corner(tensor, &own)?;
    if own == stored {
        return source.expand(shape);
    }
    let padded = Tensor::full(tensor.device(), &stored, filler, tensor.dtype())?;
    corner(&padded, &own)?.copy_(&source)?;
    padded.expand(shape)
}

/// A key that no other sorts after. The sort is stable, so the padding stays at the end.
fn last_key(values: &[Value], _: usize) -> Option<Scalar> {
    let (keys, descending): (&Tensor, bool) = (read(values, 0).ok()?, read(values, 1).ok()?);
    Some(match (keys.dtype(), descending) {
        (DType::I32, false) => i32::MAX.into(),
        (DType::I32, true) => i32::MIN.into(),
        (DType::I64, false) => i64::MAX.into(),
        (DType::I64, true) => i64::MIN.into(),
        (_, false) => f64::NAN.into(),
        (_, true) => f64::NEG_INFINITY.into(),
    })
}

/// A call in pieces of at most `step` along an axis.
pub(super) struct Cut<'a> {
    call: Call<'a>,
    axis: char,
    step: i64,
}

impl Cut<'_> {
    /// The start of each piece, and its arguments.
    fn pieces(&self) -> impl Iterator<Item = Result<(i64, Vec<Value>)>> {
        (0..self.call.extent(self.axis)).step_by(self.step as usize).map(|start| {
            let mut values = self.call.args.values.to_vec();
            for (index, letters, tensor) in self.call.tensors() {
                values[index] = self.piece(tensor, letters, start)?.into();
            }
            Ok((start, values))
        })
    }

    /// All of a tensor that lacks the axis.
    fn piece(&self, tensor: &Tensor, letters: &str, start: i64) -> Result<Tensor> {
        let end = start.saturating_add(self.step);
        let slice = |dim| tensor.slice(dim as i64, start, end, 1);
        letters.find(self.axis).map_or_else(|| Ok(tensor.clone()), slice)
    }

    /// Each piece gives its own part of the results.
    fn side_by_side(&self) -> Result<Vec<Value>> {
        let (call, mut results) = (self.call, Vec::new());
        for piece in self.pieces() {
            let (start, values) = piece?;
            let parts = call.with(values)?;
            for (index, letters) in call.axes.results.iter().enumerate() {
                let part: &Tensor = read(&parts, index)?;
                if start == 0 {
                    results.push(Tensor::empty(part.device(), &call.shape(letters), part.dtype())?);
                }
                self.piece(&results[index], letters, start)?.copy_(part)?;
            }
        }
        Ok(results.into_iter().map(Value::from).collect())
    }

    /// Combines the pieces into one result. `step` is given what it made of those before.
    fn fold(
        &self,
        mut step: impl FnMut(Option<Tensor>, i64, Vec<Value>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let last = self.pieces().try_fold(None, |earlier, piece| {
            piece.and_then(|(start, values)| step(earlier, start, values)).map(Some)
        });
        Ok(last?.expect("a call that is cut has pieces"))
    }
}

/// The partial sums are wide, so that the result is still rounded once.
fn join_matmul(cut: &Cut<'_>) -> Result<Vec<Value>> {
    let sum = cut.fold(|sum, _, values| {
        let (a, b): (&Tensor, &Tensor) = (read(&values, 0)?, read(&values, 1)?);
        let product = core::matmul_add(a, b, None, core::wide(a.dtype()))?;
        sum.map_or(Ok(product.clone()), |sum| sum.add(&product))
    });
    Ok(vec![sum?.into()])
}

fn join_matmul_add(cut: &Cut<'_>) -> Result<Vec<Value>> {
    let sum = cut.fold(|sum, _, values| {
        let (a, b): (&Tensor, &Tensor) = (read(&values, 0)?, read(&values, 1)?);
        let dtype = if a.dtype().is_float() { core::wide(a.dtype()) } else { a.dtype() };
        core::matmul_add(a, b, sum.as_ref().or(values[2].as_tensor()), dtype)
    });
    read::<&Tensor>(cut.call.args.values, 3)?.copy_(&sum?).map(|()| Vec::new())
}

fn join_gather(cut: &Cut<'_>) -> Result<Vec<Value>> {
    let gathered = cut.fold(|earlier, start, values| {
        let (source, index): (&Tensor, &Tensor) = (read(&values, 0)?, read(&values, 1)?);
        let Some(earlier) = earlier else { return core::gather(source, index) };
        index.ge(start)?.choose(&core::gather(source, &index.sub(start)?)?, &earlier)
    });
    Ok(vec![gathered?.into()])
}

/// Each piece of the target skips the indices of the others, which are out of its range.
fn join_scatter(cut: &Cut<'_>) -> Result<Vec<Value>> {
    for piece in cut.pieces() {
        let (start, mut values) = piece?;
        values[1] = read::<&Tensor>(&values, 1)?.sub(start)?.into();
        cut.call.with(values)?;
    }
    Ok(Vec::new())
}

/// Each piece goes on from the last element of the one before.
fn join_scan(cut: &Cut<'_>) -> Result<Vec<Value>> {
    let (source, code): (&Tensor, i64) = cut.call.args.unpack()?;
    let reduction = core::reduction(code)?;
    let result = Tensor::empty(source.device(), source.shape(), source.dtype())?;
    cut.fold(|carry, start, values| {
        let own = core::scan(read(&values, 0)?, reduction)?;
        let scanned = match (&carry, reduction) {
            (None, _) => own,
            (Some(carry), Reduction::Sum) => own.add(carry)?,
            (Some(carry), Reduction::Product) => own.mul(carry)?,
            (Some(carry), Reduction::Min) => own.minimum(carry)?,
            (Some(carry), _) => own.maximum(carry)?,
        };
        let stored = cut.piece(&result, SCAN.results[0], start)?;
        stored.copy_(&scanned)?;
        stored.narrow(1, stored.size(1)? - 1, 1)
    })?;
    Ok(vec![result.into()])
}
