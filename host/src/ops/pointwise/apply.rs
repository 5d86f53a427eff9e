//! One call of a pointwise operator.

use opdock_base::layout::{Dims, Overlap, broadcast};
use opdock_base::{ensure, invalid, or_declined};
use opdock_driver::Claim;
use smallvec::SmallVec;

use super::{Entry, Role, Signature, batched};
use crate::ops::router::{self, Group, Route};
use crate::ops::table::Definition;
use crate::ops::{Args, Operator};
use crate::{MemoryFormat, Result, Scalar, Tensor, Value};

/// An argument of a pointwise operator. Those after the last one given take their defaults.
#[derive(Clone, Copy)]
pub(crate) enum Term<'a> {
    Tensor(&'a Tensor),
    Number(Scalar),
    Text(&'a str),
    Absent,
}

impl<'a> Term<'a> {
    #[inline]
    pub(in crate::ops) fn tensor(self) -> Option<&'a Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }
}

impl<'a> From<&'a Value> for Term<'a> {
    #[inline]
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Tensor(tensor) => Self::Tensor(tensor),
            Value::Number(number) => Self::Number(*number),
            Value::Text(text) => Self::Text(text),
            _ => Self::Absent,
        }
    }
}

impl Entry {
    pub(super) fn name(&self, slot: usize) -> &'static str {
        self.schema.arguments[slot].name
    }

    pub(super) fn term<'a>(&'a self, terms: &[Term<'a>], slot: usize) -> Term<'a> {
        terms
            .get(slot)
            .copied()
            .or_else(|| self.schema.arguments[slot].default().map(Term::from))
            .unwrap_or(Term::Absent)
    }
}

#[inline]
fn entry_of(operator: &Operator) -> &'static Entry {
    let Definition::Pointwise(entry) = operator.definition else {
        unreachable!("{operator:?} is pointwise")
    };
    entry
}

/// Computes a new tensor.
pub(crate) fn apply(operator: &Operator, terms: &[Term<'_>]) -> Result<Tensor> {
    let entry = entry_of(operator);
    let no_tensor = || invalid!("no operand is a tensor").in_operator(operator.name());
    let first = terms.iter().find_map(|term| term.tensor()).ok_or_else(no_tensor)?;
    operator.scoped(first.device(), || {
        if batched::is_batched(terms) {
            return batched::apply(entry, terms, false);
        }
        let (checked, output) = Checked::out_of_place(entry, terms)?;
        checked.run(entry, terms, &output).map(|()| output)
    })
}

/// Overwrites `target`, which is the first of `terms`.
pub(crate) fn apply_(operator: &Operator, target: &Tensor, terms: &[Term<'_>]) -> Result<()> {
    let entry = entry_of(operator);
    operator.scoped(target.device(), || {
        if batched::is_batched(terms) {
            return batched::apply(entry, terms, true).map(drop);
        }
        let checked = Checked::in_place(entry, target, terms)?;
        router::guard_writes([target].into_iter(), || checked.run(entry, terms, target))
    })
}

pub(in crate::ops) fn call(
    operator: &Operator,
    Args { device, values, .. }: Args<'_>,
) -> Result<Tensor> {
    // With nothing but numbers, the first becomes the tensor that gives the result a device.
    let wrapped = match values[0] {
        Value::Number(first) if values.iter().all(|value| value.as_tensor().is_none()) => {
            Some(Tensor::from_scalars(device, &[first], &[], first.default_dtype())?)
        }
        _ => None,
    };
    let mut terms: SmallVec<[Term<'_>; 4]> = values.iter().map(Term::from).collect();
    terms[0] = wrapped.as_ref().map_or(terms[0], Term::Tensor);
    match values[0].as_tensor().filter(|_| operator.is_in_place()) {
        Some(target) => apply_(operator, target, &terms).map(|()| target.clone()),
        None => apply(operator, &terms),
    }
}

/// A valid call.
pub(in crate::ops) struct Checked {
    pub(in crate::ops) signature: &'static Signature,
    /// An input with gaps may share elements with the target.
    pub(in crate::ops) may_alias: bool,
    /// A kernel would round an operand that its program does not.
    pub(super) only_program: bool,
    /// It is more than one group: its source is on another device, or its target overlaps itself.
    pub(in crate::ops) irregular: bool,
}

impl Checked {
    /// Validates a call, and allocates its result.
    #[inline(always)]
    pub(in crate::ops) fn out_of_place(
        entry: &Entry,
        terms: &[Term<'_>],
    ) -> Result<(Self, Tensor)> {
        let first = terms.iter().find_map(|term| term.tensor());
        let first = first.ok_or_else(|| invalid!("no operand is a tensor"))?;
        let (checked, grown) = Self::new(entry, terms, first, false)?;
        let layout = match entry.roles[0] {
            Role::Template => first.layout().like(MemoryFormat::Preserve)?,
            _ => entry.result_layout(grown.as_deref().unwrap_or(first.shape()), terms)?,
        };
        let output = Tensor::for_result(first.device(), layout, checked.signature.result)?;
        Ok((checked, output))
    }

    /// Validates a call that writes to `target`, the first of `terms`.
    #[inline]
    pub(in crate::ops) fn in_place(
        entry: &Entry,
        target: &Tensor,
        terms: &[Term<'_>],
    ) -> Result<Self> {
        let (mut checked, _) = Self::new(entry, terms, target, true)?;
        let inputs = terms
            .iter()
            .enumerate()
            .skip(1)
            .filter_map(|(slot, term)| Some((slot, term.tensor()?)));
        // Writing one value to an element twice does no harm.
        let idempotent = || {
            entry.roles[0] == Role::Template
                && inputs.clone().all(|(slot, _)| entry.roles[slot] == Role::Parameter)
        };
        if target.layout().overlaps_itself() && idempotent() {
            checked.irregular = true;
        } else {
            target.check_writable("self")?;
        }
        for (slot, input) in inputs {
            checked.may_alias |= match entry.roles[slot] {
                Role::Parameter => target.overlap(input) != Overlap::Apart,
                _ => target.check_apart(input, entry.name(slot))?,
            };
        }
        Ok(checked)
    }

    /// Also gives the shape of the result, unless it is that of `first`.
    #[inline]
    fn new(
        entry: &Entry,
        terms: &[Term<'_>],
        first: &Tensor,
        in_place: bool,
    ) -> Result<(Self, Option<Dims>)> {
        let signature = Signature::of(entry, terms, in_place)?;
        let (mut grown, mut irregular): (Option<Dims>, _) = (None, false);
        for (slot, (&term, &role)) in terms.iter().zip(&entry.roles).enumerate() {
            match term {
                Term::Tensor(tensor) if !std::ptr::eq(tensor, first) => {
                    let name = || entry.name(slot);
                    irregular |= tensor.device() != first.device();
                    if irregular && !entry.transfers {
                        tensor.check_on(first.device(), name())?;
                    }
                    ensure!(
                        role != Role::Parameter || tensor.rank() == 0,
                        "{} ({tensor:?}) must be 0-dimensional",
                        name()
                    );
                    let shape = grown.as_deref().unwrap_or(first.shape());
                    if tensor.rank() > 0 && !tensor.shape().iter().eq(shape) {
                        let wider = broadcast(shape, tensor.shape())?;
                        let fixed = in_place || entry.roles[0] == Role::Template;
                        ensure!(
                            !fixed || *wider == *shape,
                            "{} ({tensor:?}) does not broadcast to self ({first:?})",
                            name()
                        );
                        grown = Some(wider);
                    }
                }
                Term::Number(number) => entry.check_number(slot, number, signature.dtype)?,
                _ => {}
            }
        }
        entry.check.map_or(Ok(()), |check| check(terms, signature.dtype))?;
        Ok((Self { signature, may_alias: false, only_program: false, irregular }, grown))
    }

    /// Gives a group the operands of its program.
    #[inline(always)]
    pub(in crate::ops) fn bind<'a>(
        &self,
        entry: &Entry,
        terms: &[Term<'a>],
        output: &'a Tensor,
        group: &mut Group<'a>,
    ) {
        for &slot in &self.signature.inputs {
            if let Term::Tensor(tensor) = terms[slot] {
                group.operands.push(tensor.into());
            }
        }
        group.operands.push(output.into());
        for source in &self.signature.scalars {
            if let Term::Number(number) = terms[source.slot] {
                group.scalars.push(
                    entry
                        .convert(source.slot, number, source.dtype)
                        .to_bits(source.dtype.loads_as()),
                );
            }
        }
    }

    /// The device's kernel for it, if there is one.
    #[inline]
    pub(in crate::ops) fn claim<'d>(&self, entry: &Entry, output: &'d Tensor) -> Option<&'d Claim> {
        let claim = output.device().claim(entry.kernel);
        claim.filter(|claim| claim.takes(self.signature.dtype) && !self.only_program)
    }

    #[inline]
    pub(in crate::ops) fn run(
        &self,
        entry: &Entry,
        terms: &[Term<'_>],
        output: &Tensor,
    ) -> Result<()> {
        if output.numel() == 0 {
            return Ok(());
        } else if self.irregular {
            return self.run_irregular(entry, terms, output);
        } else if let Some(claim) = self.claim(entry, output)
            && or_declined(self.run_native(claim, entry, terms, output))?.is_ok()
        {
            router::note(Route::Native);
            return Ok(());
        }
        let mut group = Group::new(output.shape(), SmallVec::new(), SmallVec::new());
        self.bind(entry, terms, output, &mut group);
        router::launch(output.device(), &self.signature.program, &group, self.may_alias)
    }

    #[cold]
    fn run_irregular(&self, entry: &Entry, terms: &[Term<'_>], output: &Tensor) -> Result<()> {
        let moved = terms
            .iter()
            .map(|term| term.tensor().map(|tensor| tensor.to_device(output.device())).transpose());
        let moved = moved.collect::<Result<Vec<_>>>()?;
        let terms: Vec<_> = terms
            .iter()
            .zip(&moved)
            .map(|(&term, moved)| moved.as_ref().map_or(term, Term::Tensor))
            .collect();
        let regular = Self { irregular: false, ..*self };
        let layouts = if output.layout().overlaps_itself() {
            output.layout().untangled()?
        } else {
            vec![output.layout().clone()]
        };
        layouts
            .into_iter()
            .try_for_each(|layout| regular.run(entry, &terms, &output.with_layout(layout)?))
    }
}
