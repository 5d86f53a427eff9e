//! What the conformance suite and a driver's tests need of the host: sample calls from the operator
//! table, the way that a kernel is given them, and one launch of a program for the oracle.

pub use opdock_exec::{Group, Operand};

pub use crate::custom::schema::is_custom_name;
pub use crate::ops::forms::{
    Form, KernelResult, Parameter, Steering, Use, form, kernel_arguments, kernel_results, outputs,
    sample,
};
pub use crate::tuning::choices::choose_variant;
pub use crate::wire::plain;

use opdock_base::Attempt;
use opdock_exec::View;
use opdock_plugin::program::Program;
use opdock_plugin::{Constraint, Extents, KernelInfo};

use crate::certificate::Subject;
use crate::ops::definitions::fitting::{self, Axes};
use crate::ops::router::caller;
use crate::{Device, Operator, Plugin, Result, Tensor, Value};

/// The operator whose arguments a kernel of that name is given.
pub fn operator_of(kernel: &str) -> Option<&'static Operator> {
    Operator::of_kernel(kernel)
}

/// A plugin's driver, whose devices can be opened without the host.
pub fn driver(plugin: &Plugin) -> &opdock_driver::Plugin {
    plugin.driver()
}

/// As [`Subject::of`], for a device that was opened without the host.
pub fn subject(device: &opdock_driver::Device) -> Result<Subject> {
    Subject::of_driver(device)
}

/// Refuses constraints as the host does when it opens a device.
pub fn check_constraints(plugin: &Plugin, device: &opdock_driver::Device) -> Result<()> {
    crate::ops::device::check_constraints(device, plugin.operators())
}

/// What a core kernel's constraints allow along the axis with that letter in the header.
pub fn core_extents(kernel: &str, constraints: &[Constraint], axis: char) -> Option<Extents> {
    Axes::of(kernel)?.extents(constraints, axis)
}

/// Whether the host sends some calls of a core kernel to the host route, for its constraints.
pub fn has_calls_that_never_fit(kernel: &KernelInfo) -> bool {
    fitting::has_calls_that_never_fit(kernel)
}

/// The same value, with each of its tensors replaced.
pub fn map_tensors(
    value: &Value,
    mut replace: impl FnMut(&Tensor) -> Result<Tensor>,
) -> Result<Value> {
    value.map_tensors(&mut replace)
}

/// A tensor, as an operand of a [`Group`].
pub fn view(tensor: &Tensor) -> View {
    tensor.as_view().clone()
}

/// Launches a program as it is, over groups that fit it.
pub fn launch(device: &Device, program: &Program, groups: &[Group<'_>]) -> Attempt {
    device.flush().launch_whole(&caller(), &program.clone().into(), groups)
}
