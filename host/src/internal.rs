//! What the conformance suite needs of the host: sample calls, and a driver's slots with no
//! staging, no fallback and no waiting in between.
//!
//! **This module is outside the compatibility promise.** It changes in any release.

pub mod framework;

use opdock_plugin::program::{Input, Instruction, Opcode, Output, Program};

pub use opdock_driver::reference::arithmetic;

pub use crate::custom::schema::is_custom_name;
pub use crate::ops::direct::{Form, Parameter, Steering, Use};
pub use crate::tuning::choices::choose_variant;
pub use crate::wire::plain;

use crate::ops::router::{self, Group, Operand, caller};
use crate::program::{Expr, Graph, Store};
use crate::{DType, Device, Error, Operator, Result, Tensor, Value};
use opdock_base::ensure;
use opdock_base::layout::Layout;

/// The driver's reason for declining, or what it did.
pub type Attempt<T = ()> = std::result::Result<T, String>;

fn answer<T>(attempt: opdock_base::Attempt<T>) -> Result<Attempt<T>> {
    Ok(opdock_base::or_declined(attempt)?.map_err(|decline| match decline {
        opdock_base::Decline::Driver(message) => message.to_string(),
        other => other.to_string(),
    }))
}

/// An operand of a program.
pub enum Place {
    /// It broadcasts to the shape of its group.
    Tensor(Tensor),
    /// The offset and strides of a position.
    Position(i64, Vec<i64>),
}

/// One group of a launch.
pub struct Launch<'a> {
    /// None of the extents is 0.
    pub shape: &'a [i64],
    /// A bit for each reduced dimension, along which the outputs have one element.
    pub reduced: u32,
    /// The program's inputs, then its outputs.
    pub operands: Vec<Place>,
    /// As `OpdockNumber`s.
    pub scalars: Vec<u64>,
}

/// The operator whose arguments a kernel of that name is given.
pub fn operator_of(kernel: &str) -> Option<&'static Operator> {
    Operator::of_kernel(kernel)
}

/// How an operator's kernel is called.
pub fn form(operator: &Operator) -> Form {
    operator.form()
}

/// All the arguments of one call, which may be invalid.
pub fn sample(
    operator: &Operator,
    device: &Device,
    dtype: DType,
    steering: Steering<'_>,
) -> Result<Vec<Value>> {
    operator.steered_sample(device, dtype, steering)
}

/// For each result of a call, new tensors for its kernel to write, or `None` if it is given none.
/// It is an error if the host would not take this call to a kernel that claims `dtype`.
pub fn outputs(
    operator: &Operator,
    device: &Device,
    dtype: DType,
    arguments: &[Value],
) -> Result<Vec<Value>> {
    operator.kernel_outputs(device, dtype, arguments)
}

/// Runs one variant of the device's kernel on these very tensors. `outputs` is shaped like what
/// [`outputs`] gives, and so is the answer, which holds the tensors that the kernel sized itself.
pub fn run_kernel(
    operator: &Operator,
    device: &Device,
    variant: u32,
    arguments: &[Value],
    outputs: &[Value],
) -> Result<Attempt<Vec<Value>>> {
    operator.scoped(device, || answer(operator.run_kernel(device, variant, arguments, outputs)))
}

/// The program that computes `outputs`, with its prologue first and nothing unused, and the former
/// index of each of its inputs and scalars. An output is converted to the type that it stores.
pub fn assemble(
    instructions: &[Instruction],
    inputs: &[Input],
    outputs: &[Output],
) -> Result<(Program, Vec<usize>, Vec<usize>)> {
    let graph = Graph::default();
    let (mut values, mut read, mut scalars) = (Vec::<Expr<'_>>::new(), Vec::new(), Vec::new());
    for instruction in instructions {
        let Instruction { opcode, ty, immediate, .. } = *instruction;
        let operands: Vec<_> =
            instruction.operands().iter().map(|&id| values[id as usize]).collect();
        values.push(match opcode {
            Opcode::Input => {
                let Input { kind, dtype, .. } = inputs[*read.push_mut(immediate as usize)];
                graph.input(kind, dtype)
            }
            Opcode::Scalar => {
                scalars.push(immediate as usize);
                graph.scalar(0.into(), ty)
            }
            _ => graph.push(opcode, ty, &operands, immediate),
        });
    }
    let stores = outputs.iter().map(|&Output { value, dtype, reduction, .. }| Store {
        value: values[value as usize],
        dtype,
        reduction,
    });
    let compiled = graph.finish(&stores.collect::<Vec<_>>())?;
    let former = |kept: &[usize], all: &[usize]| kept.iter().map(|&index| all[index]).collect();
    let program = Program::clone(&compiled.program);
    Ok((program, former(&compiled.inputs, &read), former(&compiled.scalar_sources, &scalars)))
}

/// Launches one variant of a program whole.
pub fn launch(
    device: &Device,
    program: &Program,
    variant: u32,
    launches: &[Launch<'_>],
) -> Result<Attempt> {
    let positions = launches.iter().flat_map(|launch| {
        launch.operands.iter().filter_map(|place| match place {
            Place::Position(offset, strides) => {
                Some(Layout::affine(launch.shape, strides, *offset))
            }
            Place::Tensor(_) => None,
        })
    });
    let positions = positions.collect::<Result<Vec<_>>>()?;
    let (mut positions, mut groups) = (positions.iter(), Vec::new());
    for launch in launches {
        let operands = launch.operands.iter().filter_map(|place| match place {
            Place::Tensor(tensor) => Some(tensor.into()),
            Place::Position(..) => positions.next().map(Operand::position),
        });
        let mut group = Group::new(launch.shape, operands.collect(), launch.scalars[..].into());
        group.reduced = launch.reduced;
        ensure!(
            group.operands.len() == program.inputs().len() + program.outputs().len()
                && group.scalars.len() == program.scalar_count(),
            "a group does not fit the program"
        );
        groups.push(group);
    }
    let program = program.clone().into();
    router::scoped("a program", None, device, || {
        answer(device.flush().launch_whole(&caller(), &program, Some(variant), &groups))
    })
}

/// Releases every prepared program.
pub fn release_programs(device: &Device) {
    device.flush().forget_programs();
}

/// Writes the bytes of a contiguous view.
pub fn upload(target: &Tensor, bytes: &[u8]) -> Result<()> {
    target.device().flush().upload(&caller(), target.as_view(), bytes)
}

/// Reads the bytes of a contiguous view, and leaves all waiting to the driver.
pub fn download(source: &Tensor, bytes: &mut [u8]) -> Result<()> {
    source.device().flush().download_unsettled(source.as_view(), bytes)
}

/// Whether the driver has the slot `copy`.
pub fn copies(device: &Device) -> bool {
    device.driver().copies()
}

/// Copies between two contiguous views with the slot `copy`.
pub fn copy(target: &Tensor, source: &Tensor) -> Result<Attempt> {
    answer(target.device().flush().copy_bytes(&caller(), source.as_view(), target.as_view()))
}

/// Asks the driver for a buffer, whatever it declares, and frees it. It must either give one or
/// say that it is out of memory.
pub fn try_allocate(device: &Device, bytes: usize) -> Result<bool> {
    match device.driver().allocate(bytes) {
        Err(Error::OutOfMemory { .. }) => Ok(false),
        allocated => allocated.map(|_| true),
    }
}
