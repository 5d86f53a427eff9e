//! Checks a driver's constraints against the schemas of its kernels.

use opdock_base::{Error, Result};
use opdock_plugin::KernelInfo;

use crate::Operator;
use crate::ops::definitions::fitting::Axes;
use crate::ops::forms::{self, Use};

/// Refuses a device that has a kernel whose constraints are about no tensor, or meet in no call.
pub(crate) fn check_constraints(
    device: &opdock_driver::Device,
    brought: &[&Operator],
) -> Result<()> {
    let kernels = device.claims().kernels().iter().map(|claim| &claim.info);
    for kernel in kernels.filter(|kernel| !kernel.constraints.is_empty()) {
        let own = brought.iter().copied().find(|operator| operator.name() == kernel.name);
        let operator = own.or_else(|| Operator::of_kernel(&kernel.name));
        let cause = operator.and_then(|operator| stray_argument(kernel, operator));
        let contradiction = || Axes::of(&kernel.name)?.contradiction(&kernel.constraints);
        if let Some(cause) = cause.or_else(contradiction) {
            let reason = format!("kernel {:?}: {cause}", kernel.name);
            return Err(Error::no_device(device.name(), reason));
        }
    }
    Ok(())
}

fn stray_argument(kernel: &KernelInfo, operator: &Operator) -> Option<String> {
    let form = forms::form(operator);
    let given = Vec::from_iter(form.given());
    kernel.constraints.iter().find_map(|constraint| match given.get(constraint.argument) {
        None => Some(format!("it needs {constraint}, but has {} argument(s)", given.len())),
        Some(it) if matches!(it.usage, Use::Read | Use::Mutated | Use::Operand) => None,
        Some(it) => Some(format!("it needs {constraint}, but {} is no tensor", it.name)),
    })
}
