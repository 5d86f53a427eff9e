//! Runs a driver's named kernel, on copies of the operands that it has not declared it takes.

use opdock_base::layout::Overlap;
use opdock_base::{Attempt, Decline};
use opdock_driver::Claim;
use opdock_plugin::KernelInfo;

use super::{Executor, Served};
use crate::caller::Caller;
use crate::storage::{Argument, KernelOperands, View};
use crate::submit::SizedOutput;

/// Whether a kernel takes this view as it is.
pub(super) fn takes(kernel: &KernelInfo, view: &View) -> bool {
    let layout = view.layout();
    (kernel.strided || layout.is_contiguous())
        && layout.rank() <= kernel.max_rank
        && (layout.offset() as usize * view.dtype().size()).is_multiple_of(kernel.alignment)
}

impl Executor {
    /// Runs a kernel that is not pointwise. The call meets its constraints, and its outputs are in a
    /// layout that it takes.
    pub fn run_kernel(
        &self,
        caller: &Caller<'_>,
        claim: &Claim,
        mut operands: KernelOperands<'_>,
        sized: &mut [SizedOutput],
    ) -> Attempt<Served> {
        let is_suitable =
            |view: &View| view.numel() > 0 && view.shape().len() <= claim.info.max_rank;
        if !operands.reads().chain(operands.writes()).all(is_suitable)
            || writes_overlap(claim, &operands)
        {
            return Err(Decline::Operands.into());
        }
        let mut write_backs = Vec::new();
        for (index, argument) in operands.arguments.iter_mut().enumerate() {
            for view in argument.tensors_mut().filter(|view| !takes(&claim.info, view)) {
                let original = std::mem::replace(view, self.staged(caller, view, view.dtype())?);
                if operands.mutated.contains(&index) {
                    write_backs.push((view.clone(), original));
                }
            }
        }
        self.run_kernel_as_is(caller, claim, &operands, sized)?;
        // The kernel has run, so writing back may take any route.
        let mut served = Served::Kernel;
        for (staged, original) in write_backs {
            if self.copy(caller, &staged, &original)? == Served::Host {
                served = Served::Host;
            }
        }
        Ok(served)
    }

    /// Runs a kernel on these very operands, in the variant that tuning chose.
    pub(super) fn run_kernel_as_is(
        &self,
        caller: &Caller<'_>,
        claim: &Claim,
        operands: &KernelOperands<'_>,
        sized: &mut [SizedOutput],
    ) -> Attempt {
        let sizes = operands.arguments.iter().map(|it| it.tensors().map(View::numel).sum());
        let variant = claim.choices.variant(|| sizes.max().unwrap_or(0));
        self.submitter.lock().run_kernel(caller, (claim, variant), operands, sized)
    }
}

/// Whether a mutated argument may overlap itself or any other. Only the order of an operator's
/// definition gives such a call a meaning.
fn writes_overlap(claim: &Claim, operands: &KernelOperands<'_>) -> bool {
    if operands.mutated.is_empty() {
        return false;
    }
    let (mut spans, exempt) = (Vec::new(), accumulated_addend(claim, operands));
    for (index, argument) in operands.arguments.iter().enumerate().filter(|it| Some(it.0) != exempt)
    {
        let written = operands.mutated.contains(&index);
        for view in argument.tensors() {
            if written && view.layout().overlaps_itself() {
                return true;
            }
            let bytes = view.byte_span();
            spans.push((view.storage().id(), bytes.start, bytes.end, written));
        }
    }
    spans.sort_unstable();
    spans.chunk_by(|a, b| a.0 == b.0).any(|spans| {
        let (mut touched_end, mut written_end) = (0, 0);
        spans.iter().any(|&(_, start, end, written)| {
            let crosses = start < if written { touched_end } else { written_end };
            touched_end = touched_end.max(end);
            written_end = written_end.max(if written { end } else { 0 });
            crosses
        })
    })
}

/// The index of `core::matmul_add`'s addend, if that is the very view that `out` is. The ABI allows
/// no other argument to overlap a mutated one.
fn accumulated_addend(claim: &Claim, operands: &KernelOperands<'_>) -> Option<usize> {
    let [_, _, Argument::Tensor(addend), Argument::Tensor(out)] = &operands.arguments[..] else {
        return None;
    };
    let is_out = addend.dtype() == out.dtype() && addend.overlap(out) == Overlap::Same;
    (is_out && claim.info.name == "core::matmul_add").then_some(2)
}
