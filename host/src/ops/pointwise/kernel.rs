//! What a driver's kernel for a pointwise operator is given.

use opdock_base::{Attempt, Decline};
use opdock_driver::Claim;
use opdock_exec::{Argument as Plain, PointwiseArgument as Argument, PointwiseCall};

use super::{Checked, Entry, Role, Signature, Term, Typing};
use crate::ops::router::caller;
use crate::{DType, Scalar, Tensor};

impl Entry {
    /// A number, as a kernel that computes in `dtype` is given it.
    pub(in crate::ops) fn kernel_number(
        &self,
        slot: usize,
        number: Scalar,
        dtype: DType,
    ) -> Scalar {
        match self.roles[slot] {
            Role::Operand if self.unrounded >> slot & 1 == 1 && dtype.is_float() => {
                self.convert(slot, number, dtype.loads_as().dtype())
            }
            Role::Operand => self.convert(slot, number, dtype),
            Role::Parameter if !dtype.is_float() || self.typing == Typing::LikeSelf => {
                self.convert(slot, number, dtype)
            }
            _ => number,
        }
    }
}

impl Checked {
    pub(super) fn run_native(
        &self,
        claim: &Claim,
        entry: &Entry,
        terms: &[Term<'_>],
        output: &Tensor,
    ) -> Attempt {
        let Signature { dtype, result, .. } = *self.signature;
        let (mut arguments, device, output) = (Vec::new(), output.device(), output.as_view());
        for (slot, &role) in entry.roles.iter().enumerate() {
            let unrounded = entry.unrounded >> slot & 1 == 1 && dtype.is_float();
            arguments.push(match (role, entry.term(terms, slot)) {
                (Role::Template, _) => continue,
                (Role::Parameter, Term::Tensor(_)) => return Err(Decline::Operands.into()),
                (_, Term::Tensor(source)) if entry.transfers => {
                    return device.flush().copy_with_kernel(&caller(), source.as_view(), output);
                }
                (Role::Mask, Term::Tensor(mask)) => Argument::Unconverted(mask.as_view()),
                // Converting it to a narrow dtype would round what the program does not.
                (_, Term::Tensor(single))
                    if unrounded
                        && single.rank() == 0
                        && dtype.is_narrow()
                        && single.dtype() != dtype =>
                {
                    return Err(Decline::Operands.into());
                }
                (_, Term::Tensor(tensor)) => Argument::Operand(tensor.as_view()),
                (Role::Mask, Term::Number(_)) => return Err(Decline::Operands.into()),
                (Role::Operand, Term::Number(number)) => {
                    Argument::Immediate(entry.kernel_number(slot, number, dtype))
                }
                (_, Term::Number(number)) => {
                    Argument::Parameter(Plain::Number(entry.kernel_number(slot, number, dtype)))
                }
                (_, Term::Text(text)) => Argument::Parameter(Plain::Text(text.into())),
                (_, Term::Absent) => Argument::Parameter(Plain::Absent),
            });
        }
        let call = PointwiseCall { claim, dtype, arguments: &arguments, result };
        device.flush().run_pointwise(&caller(), &call, output)
    }
}
