//! Calls of a driver's pointwise kernels, each of which serves every form of its operator.

use opdock_base::layout::{Layout, MemoryFormat, Overlap};
use opdock_base::{Attempt, Decline, Result, Scalar, or_declined};
use opdock_driver::Claim;
use opdock_plugin::DType;

use super::Executor;
use super::kernel::takes;
use crate::caller::Caller;
use crate::storage::{Argument, KernelOperands, View};

/// An argument of a pointwise kernel, before staging.
pub enum PointwiseArgument<'a> {
    /// Broadcast, and converted to the kernel's dtype.
    Operand(&'a View),
    /// Broadcast, in its own dtype.
    Unconverted(&'a View),
    /// An operand that is a number.
    Immediate(Scalar),
    /// Passed as it is.
    Parameter(Argument<'a>),
}

/// A valid call of a pointwise kernel.
pub struct PointwiseCall<'a> {
    /// The kernel, which takes `dtype`.
    pub claim: &'a Claim,
    /// Of the operands.
    pub dtype: DType,
    /// In the order of its operator's schema.
    pub arguments: &'a [PointwiseArgument<'a>],
    /// Of what the kernel writes.
    pub result: DType,
}

/// Whether operands that a kernel does not take may be copied for it. The copy that stages an
/// operand may not stage its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Staging {
    Allowed,
    Forbidden,
}

impl PointwiseCall<'_> {
    /// Whether all views are dense in one order other than row-major, and need no staging.
    fn shares_order(&self, output: &View) -> bool {
        let (kernel, layout) = (&self.claim.info, output.layout());
        let alike = |view: &View| {
            (view.shape(), view.layout().strides(), view.dtype())
                == (layout.shape(), layout.strides(), self.dtype)
                && view.byte_span().start.is_multiple_of(kernel.alignment)
        };
        !layout.is_contiguous()
            && layout.is_dense()
            && self.arguments.iter().enumerate().all(|(index, argument)| match *argument {
                PointwiseArgument::Operand(view) | PointwiseArgument::Unconverted(view) => {
                    alike(view)
                }
                PointwiseArgument::Immediate(_) => kernel.immediates && index > 0,
                PointwiseArgument::Parameter(_) => true,
            })
    }
}

impl Executor {
    /// The driver's kernel of that name, if it takes `dtype`.
    pub(super) fn claim(&self, name: &'static str, dtype: DType) -> Attempt<&Claim> {
        let claim = self.device().claims().kernel(name).filter(|claim| claim.takes(dtype));
        Ok(claim.ok_or(Decline::NoKernel(name, dtype))?)
    }

    /// Writes a call's result to `output`, which has elements, and converts it if need be.
    pub fn run_pointwise(
        &self,
        caller: &Caller<'_>,
        call: &PointwiseCall<'_>,
        output: &View,
    ) -> Attempt {
        self.pointwise(caller, call, output, Staging::Allowed)
    }

    fn pointwise(
        &self,
        caller: &Caller<'_>,
        call: &PointwiseCall<'_>,
        output: &View,
        staging: Staging,
    ) -> Attempt {
        let (kernel, shares_order) = (&call.claim.info, call.shares_order(output));
        // Flattening follows the order in memory, so every view must then have the same order.
        let flat = output.shape().len() > kernel.max_rank || (!kernel.strided && shares_order);
        let is_tensor = |index| match call.arguments.get(index) {
            Some(PointwiseArgument::Immediate(_)) => !kernel.immediates || index == 0,
            Some(PointwiseArgument::Parameter(_)) | None => false,
            Some(_) => true,
        };
        let row = [output.numel()];
        let shape = if flat { &row } else { output.shape() };
        call.claim.check_extents(|index| is_tensor(index).then_some(shape))?;
        let shaped = |view: &View| -> Result<View> {
            let flattened = || Layout::new(&[output.numel()], &[1], view.layout().offset());
            Ok(if flat { view.with_layout(flattened()?) } else { view.clone() })
        };
        let fits = |view: &View, dtype| -> Result<bool> {
            let in_order = !flat || view.layout().is_contiguous() || shares_order;
            Ok(view.dtype() == dtype && in_order && takes(kernel, &shaped(view)?))
        };
        let may_stage =
            || if staging == Staging::Allowed { Ok(()) } else { Err(Decline::Operands) };

        let (mut arguments, mut aliased) = (Vec::new(), false);
        for (index, argument) in call.arguments.iter().enumerate() {
            let (source, dtype) = match *argument {
                PointwiseArgument::Operand(view) => (view.clone(), call.dtype),
                PointwiseArgument::Unconverted(view) => (view.clone(), view.dtype()),
                PointwiseArgument::Immediate(number) if kernel.immediates && index > 0 => {
                    arguments.push(Argument::Number(number));
                    continue;
                }
                // A tensor of a narrow dtype would round a number that ATen does not.
                PointwiseArgument::Immediate(number)
                    if call.dtype.is_narrow()
                        && number.stored_as(call.dtype).to_f64() != number.to_f64() =>
                {
                    return Err(Decline::Operands.into());
                }
                PointwiseArgument::Immediate(number) => {
                    (self.constant(caller, number, call.dtype)?, call.dtype)
                }
                PointwiseArgument::Parameter(ref parameter) => {
                    arguments.push(parameter.clone());
                    continue;
                }
            };
            let overlap = output.overlap(&source);
            let mut view = source.with_layout(source.layout().expand(output.shape())?);
            if !fits(&view, dtype)? {
                may_stage()?;
                view = self.staged(caller, &view, dtype)?;
            }
            aliased |= view.shares_storage(output)
                && overlap != Overlap::Apart
                && !(overlap == Overlap::Same && kernel.in_place);
            arguments.push(Argument::Tensor(shaped(&view)?));
        }

        let direct = !aliased && fits(output, call.result)?;
        let target = if direct {
            output.clone()
        } else {
            may_stage()?;
            let format = if flat && shares_order {
                MemoryFormat::Preserve
            } else {
                MemoryFormat::Contiguous
            };
            self.allocate(caller, output.layout().like(format)?, call.result)?
        };
        let outputs = vec![Argument::Tensor(shaped(&target)?)];
        let operands = KernelOperands { arguments, mutated: Vec::new(), outputs };
        self.run_kernel_as_is(caller, call.claim, &operands, &mut [])?;
        // Nothing of the caller's is written yet, so this copy may still decline.
        if direct { Ok(()) } else { self.stage(caller, &target, output) }
    }

    /// Copies, converts and broadcasts with the driver's kernel `copy`.
    pub(super) fn copy_by_kernel(
        &self,
        caller: &Caller<'_>,
        source: &View,
        target: &View,
        staging: Staging,
    ) -> Attempt {
        self.claim("copy", target.dtype())?;
        let call = PointwiseCall {
            claim: self.claim("copy", source.dtype())?,
            dtype: source.dtype(),
            arguments: &[PointwiseArgument::Unconverted(source)],
            result: target.dtype(),
        };
        self.pointwise(caller, &call, target, staging)
    }

    /// Fills with the driver's kernel `fill`, or else by copying one uploaded element.
    pub(super) fn fill(&self, caller: &Caller<'_>, number: Scalar, target: &View) -> Attempt {
        let dtype = target.dtype();
        let arguments = &[PointwiseArgument::Parameter(Argument::Number(number.stored_as(dtype)))];
        let filled = self.claim("fill", dtype).and_then(|claim| {
            let call = PointwiseCall { claim, dtype, arguments, result: dtype };
            self.run_pointwise(caller, &call, target)
        });
        match or_declined(filled)? {
            Ok(()) => Ok(()),
            Err(_) => self.copy_with_kernel(caller, &self.constant(caller, number, dtype)?, target),
        }
    }
}
