//! Runs a program as a sequence of a driver's pointwise kernels, for a chip with no compiler.
//!
//! The host evaluates the prologue itself. Each other instruction becomes one kernel call into a
//! temporary, and the outputs are written last, so that a decline before then has changed nothing.

use opdock_base::{Attempt, Decline, Scalar, or_declined};
use opdock_driver::{Claims, reference};
use opdock_plugin::program::{InputKind, Instruction, Opcode, Program};
use opdock_plugin::{DType, Type};

use super::{Executor, PointwiseArgument, PointwiseCall, Served};
use crate::caller::Caller;
use crate::storage::{Argument, Group, View};

/// The kernel that stands for an instruction on values of that type.
fn kernel_name(opcode: Opcode, ty: Type) -> Option<&'static str> {
    Some(match opcode {
        _ if ty.is_unsigned() => return None,
        Opcode::Bitcast | Opcode::MulHigh | Opcode::Shl | Opcode::Shr => return None,
        Opcode::Div | Opcode::Rem if ty.is_integer() => return None,
        Opcode::Cast | Opcode::Narrow => "copy",
        Opcode::Select => "where",
        Opcode::Rem => "fmod",
        Opcode::Min => "minimum",
        Opcode::Max => "maximum",
        Opcode::And => "bitwise_and",
        Opcode::Or => "bitwise_or",
        Opcode::Xor => "bitwise_xor",
        Opcode::Not => "bitwise_not",
        _ => opcode.name(),
    })
}

/// The type in which an instruction computes.
fn computing_type(program: &Program, instruction: &Instruction) -> Type {
    if instruction.opcode.is_comparison() {
        program.type_of(instruction.operands()[0])
    } else {
        instruction.ty
    }
}

/// Whether an instruction chooses by a condition that the host knows.
fn chooses_uniformly(program: &Program, instruction: &Instruction) -> bool {
    instruction.opcode == Opcode::Select
        && (instruction.operands()[0] as usize) < program.prologue_count()
}

/// Whether a program only stores its one input, in that input's dtype.
pub(super) fn is_plain_copy(program: &Program) -> bool {
    let shape = (program.instructions(), program.inputs(), program.outputs());
    matches!(shape, ([_], [input], [output]) if input.dtype == output.dtype)
}

/// Declines a program for which the driver does not declare every kernel.
pub(super) fn check(claims: &Claims, program: &Program) -> Result<(), Decline> {
    let inputs = program.inputs().iter().filter(|input| input.kind == InputKind::Tensor);
    let mut dtypes =
        inputs.map(|input| input.dtype).chain(program.outputs().iter().map(|output| output.dtype));
    let reads_position = program.inputs().iter().any(|input| input.kind == InputKind::Position);
    if claims.kernels().is_empty() {
        return Err(Decline::NoKernels);
    } else if let Some(dtype) = dtypes.find(|&dtype| !claims.dtypes().contains(dtype)) {
        return Err(Decline::NoDType(dtype));
    } else if program.has_rows() || reads_position {
        return Err(Decline::NotPointwise);
    }
    let body = program.instructions()[program.prologue_count()..].iter();
    for instruction in
        body.filter(|at| at.opcode != Opcode::Input && !chooses_uniformly(program, at))
    {
        let (opcode, ty) = (instruction.opcode, computing_type(program, instruction));
        let name = kernel_name(opcode, ty);
        if !name.is_some_and(|name| claims.offers(name, ty.dtype())) {
            return Err(Decline::NoKernel(name.unwrap_or(opcode.name()), ty.dtype()));
        }
    }
    Ok(())
}

/// The value of an instruction.
#[derive(Clone)]
enum Lowered {
    Number(Scalar),
    Tensor(View),
}

impl Executor {
    pub(super) fn launch_lowered(
        &self,
        caller: &Caller<'_>,
        program: &Program,
        group: &Group<'_>,
    ) -> Attempt<Served> {
        if let ([_], [source, target]) = (program.instructions(), &group.operands[..])
            && let (Some(source), Some(target), false) =
                (source.view(), target.view(), program.reduces())
            && or_declined(self.copy_with_kernel(caller, source, target))?.is_ok()
        {
            return Ok(Served::Kernel);
        }
        check(self.device().claims(), program)?;
        let results = Lowering { executor: self, caller, program, group }.evaluate()?;
        let mut served = Served::Lowered;
        for (index, (result, output)) in results.into_iter().zip(group.writes(program)).enumerate()
        {
            let stored = match &result {
                Lowered::Number(number) => self.fill(caller, *number, output),
                Lowered::Tensor(view) => self.copy_with_kernel(caller, view, output),
            };
            let Err(decline) = or_declined(stored)? else { continue };
            if index == 0 {
                return Err(decline.into());
            }
            // An earlier output is written already, so only this step may take the next route.
            let source = match result {
                Lowered::Number(number) => self.constant(caller, number, output.dtype())?,
                Lowered::Tensor(view) => view,
            };
            served = served.max(self.copy_on_host(caller, &source, output, &decline)?);
        }
        Ok(served)
    }
}

struct Lowering<'g, 'a> {
    executor: &'g Executor,
    caller: &'g Caller<'g>,
    program: &'g Program,
    group: &'g Group<'a>,
}

impl Lowering<'_, '_> {
    /// The value of each output.
    fn evaluate(&self) -> Attempt<Vec<Lowered>> {
        let Self { program, group, .. } = *self;
        let instructions = program.instructions();
        let mut uniforms = vec![0; program.inputs().len()];
        for (index, input) in program.inputs().iter().enumerate() {
            if let (InputKind::Uniform, Some(view)) = (input.kind, group.operands[index].view()) {
                uniforms[index] =
                    self.executor.peek(self.caller, view)?[0].to_bits(input.dtype.loads_as());
            }
        }
        let prologue =
            reference::prologue(program, &group.scalars, &uniforms).into_iter().zip(instructions);
        let mut values: Vec<_> = prologue
            .map(|(bits, at)| Some(Lowered::Number(Scalar::from_bits(bits, at.ty))))
            .collect();

        let mut last_use = vec![0; instructions.len()];
        for (id, instruction) in instructions.iter().enumerate() {
            instruction.operands().iter().for_each(|&operand| last_use[operand as usize] = id);
        }
        program.outputs().iter().for_each(|output| last_use[output.value as usize] = usize::MAX);
        for (id, instruction) in instructions.iter().enumerate().skip(values.len()) {
            let operands = instruction.operands().iter().map(|&operand| operand as usize);
            let given: Vec<_> = operands.clone().filter_map(|at| values[at].clone()).collect();
            values.push(Some(self.instruction(instruction, &given)?));
            operands.filter(|&at| last_use[at] == id).for_each(|at| values[at] = None);
        }

        let results = program.outputs().iter().filter_map(|it| values[it.value as usize].clone());
        let results = results.map(|result| match result {
            // An input that is passed through may be an output that is written before it.
            Lowered::Tensor(view) if group.writes(program).any(|it| it.shares_storage(&view)) => {
                self.converted(&view, view.dtype()).map(Lowered::Tensor)
            }
            result => Ok(result),
        });
        results.collect()
    }

    fn instruction(&self, instruction: &Instruction, operands: &[Lowered]) -> Attempt<Lowered> {
        let dtype = instruction.ty.dtype();
        let narrow = instruction.narrow_dtype().unwrap_or(dtype);
        let loaded = |view: &View| match view.dtype() == dtype {
            true => Ok(Lowered::Tensor(view.clone())),
            false => self.converted(view, dtype).map(Lowered::Tensor),
        };
        match (instruction.opcode, operands) {
            (Opcode::Input, _) => {
                let operand = self.group.operands[instruction.immediate as usize];
                loaded(operand.view().ok_or(Decline::NotPointwise)?)
            }
            (Opcode::Select, [Lowered::Number(condition), chosen, other]) => {
                Ok(if condition.to_bool() { chosen } else { other }.clone())
            }
            (Opcode::Cast | Opcode::Narrow, [Lowered::Number(number)]) => {
                Ok(Lowered::Number(number.stored_as(narrow)))
            }
            (Opcode::Cast | Opcode::Narrow, [Lowered::Tensor(view)]) => {
                loaded(&self.converted(view, narrow)?)
            }
            _ => self.call(instruction, operands).map(Lowered::Tensor),
        }
    }

    fn call(&self, instruction: &Instruction, operands: &[Lowered]) -> Attempt<View> {
        let (opcode, ty) = (instruction.opcode, computing_type(self.program, instruction));
        let mut arguments: Vec<PointwiseArgument<'_>> = (operands.iter().enumerate())
            .map(|(index, operand)| match operand {
                Lowered::Tensor(mask) if opcode == Opcode::Select && index == 0 => {
                    PointwiseArgument::Unconverted(mask)
                }
                Lowered::Tensor(view) => PointwiseArgument::Operand(view),
                Lowered::Number(number) => PointwiseArgument::Immediate(*number),
            })
            .collect();
        if let (Opcode::Add | Opcode::Mul, [PointwiseArgument::Immediate(_), _]) =
            (opcode, &arguments[..])
        {
            arguments.swap(0, 1);
        }
        if let Opcode::Add | Opcode::Sub = opcode {
            arguments.push(PointwiseArgument::Parameter(Argument::Number(1.into())));
        }
        let (dtype, result) = (ty.dtype(), instruction.ty.dtype());
        let name = kernel_name(opcode, ty).ok_or(Decline::NoKernel(opcode.name(), dtype))?;
        let claim = self.executor.claim(name, dtype)?;
        let output = self.executor.temporary(self.caller, self.group.shape, result)?;
        let call = PointwiseCall { claim, dtype, arguments: &arguments, result };
        self.executor.run_pointwise(self.caller, &call, &output).map(|()| output)
    }

    fn converted(&self, view: &View, dtype: DType) -> Attempt<View> {
        let converted = self.executor.temporary(self.caller, self.group.shape, dtype)?;
        self.executor.copy_with_kernel(self.caller, view, &converted).map(|()| converted)
    }
}
