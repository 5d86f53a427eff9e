//! The device that takes every liberty that the ABI gives, and insists on every limit it declares.

use std::sync::Arc;

use opdock_plugin::program::Opcode::{self, *};
use opdock_plugin::program::{InputKind, Program};
use opdock_plugin::{Constraint, DeviceInfo, Error, KernelInfo, ProgramInfo, Result, Type};

use crate::call::Call;
use crate::contraction::{contracted, run_contracting_sums, summed_factors};
use crate::cpu::{Block, Cpu};
use crate::group::Group;
use crate::rows::Cut;
use crate::view::View;
use crate::writer::{Step, Writer, least_normal};

const ALIGNMENT: i64 = 64;
const MAX_RANK: usize = 3;
const MAX_OPERANDS: usize = 6;
const MAX_INSTRUCTIONS: usize = 14;
const MAX_ROW: i64 = 600;
const MISSING: [Opcode; 2] = [Log10, Ceil];

pub(crate) fn device() -> DeviceInfo {
    DeviceInfo::new("different in every way that is allowed").flushes_subnormals()
}

pub(crate) fn kernel(mut info: KernelInfo) -> KernelInfo {
    (info.strided, info.in_place) = (false, false);
    info.constraints = constraints(&info.name);
    info.alignment(ALIGNMENT as usize).max_rank(MAX_RANK + 1)
}

/// No two axes have the same multiple, so a host or a suite that mixes them up is found out.
fn constraints(kernel: &str) -> Vec<Constraint> {
    let on = Constraint::on;
    match kernel {
        "core::matmul" | "core::matmul_add" => {
            vec![
                on(0, 1).multiple_of(2),
                on(1, 1).multiple_of(3).at_most(5000),
                on(1, -1).at_least(2),
            ]
        }
        "core::gather" | "core::scatter" => vec![on(0, 1).at_most(5000), on(1, 1).multiple_of(2)],
        "core::scan" => vec![on(0, 0).at_most(100), on(0, 1).multiple_of(4).at_most(5000)],
        "core::sort" => vec![on(0, -1).multiple_of(4).at_least(8)],
        "addmm" => vec![on(1, 1).multiple_of(20), on(2, 1).multiple_of(12)],
        "convolution" => vec![on(0, 1).multiple_of(4), on(1, 0).multiple_of(2)],
        "_softmax" | "relu" | "_foreach_add_.List" => vec![on(0, -1).multiple_of(6)],
        _ => Vec::new(),
    }
}

pub(crate) fn programs() -> ProgramInfo {
    let mut info = ProgramInfo::new(Opcode::ALL).reductions().max_rank(MAX_RANK);
    info.opcodes.retain(|opcode| !MISSING.contains(opcode));
    info.max_operands(MAX_OPERANDS).max_instructions(MAX_INSTRUCTIONS).max_row(MAX_ROW as usize)
}

/// Fresh memory holds garbage, which is NaN in every floating dtype and not even a bool.
pub(crate) fn allocate(cpu: &Arc<Cpu>, bytes: usize) -> Result<Arc<Block>> {
    let block = cpu.allocate(bytes)?;
    block.upload(0, &vec![0xff; bytes.min(1 << 20)]).map(|()| block)
}

fn admit(within_limits: bool, numel: i64) -> Result<()> {
    if !within_limits {
        Err(Error::failed("the call is beyond what the driver declared"))
    } else if numel % 11 == 5 {
        Err(Error::declined("it has no tile for that size"))
    } else {
        Ok(())
    }
}

pub(crate) fn admit_call(call: &mut Call) -> Result<()> {
    let fits = |view: &mut View| {
        view.is_contiguous()
            && view.offset * view.size() % ALIGNMENT == 0
            && view.shape.len() <= MAX_RANK + 1
    };
    let numel = call.views_mut().next().map_or(0, |view| view.numel());
    admit(call.views_mut().all(fits), numel)?;
    call.groups().map(drop)
}

pub(crate) fn admit_launch(groups: &[Group]) -> Result<()> {
    let fits = |group: &Group| {
        group.shape().len() <= MAX_RANK
            && (!group.program.is_row_program() || group.row_length() <= MAX_ROW)
    };
    admit(groups.iter().all(fits), groups[0].outputs[0].numel())
}

pub(crate) fn compile(program: &Program) -> Result<Program> {
    let instructions = program.instructions();
    let within_limits = instructions.len() <= MAX_INSTRUCTIONS
        && program.inputs().len() + program.outputs().len() <= MAX_OPERANDS
        && instructions.iter().all(|instruction| !MISSING.contains(&instruction.opcode));
    admit(within_limits, 0)?;
    let program = Writer::rewriting(program, contracted).finish();
    // Rewriting a product would hide it from the launch, which contracts it with its sum.
    if program.outputs().iter().any(|output| summed_factors(&program, output).is_some()) {
        return Ok(program);
    }
    Ok(Writer::rewriting(&program, instruction).finish())
}

fn instruction(w: &Writer, step: Step) -> u32 {
    let Step { opcode, ty, a, b, .. } = step;
    if opcode == Cast && ty.is_integer() && w.type_of(a).is_float() {
        return cast_or_garbage(w, step);
    } else if !ty.is_float() || !(ulps(opcode).is_some() || matches!(opcode, Add | Sub | Mul | Div))
    {
        return w.keep(step);
    }
    let operands = &[a, b].map(|operand| w.type_of(operand).is_float().then(|| w.flushed(operand)));
    let operands: Vec<u32> = operands[..opcode.arity()].iter().flatten().copied().collect();
    let value = match ulps(opcode) {
        Some(ulps) => barely_accurate(w, opcode, &operands, ulps),
        None => w.apply(opcode, &operands),
    };
    let odd_nan = w.on_bits(Or, w.number(ty, -f64::NAN), 12345.0);
    w.or_else(w.flushed(value), odd_nan)
}

fn cast_or_garbage(w: &Writer, step: Step) -> u32 {
    let (whole, range) = (w.apply(Trunc, &[step.a]), (8.0 * step.ty.size() as f64).exp2());
    let least = if step.ty.is_unsigned() { 0.0 } else { -range / 2.0 };
    let inside = w.select(w.with(Lt, whole, least + range), w.keep(step), w.number(step.ty, 77.0));
    w.select(w.with(Lt, whole, least), w.number(step.ty, 99.0), inside)
}

/// The header's bound for a function.
fn ulps(opcode: Opcode) -> Option<f64> {
    let bounds: [(&[Opcode], f64); 5] = [
        (&[Sqrt, Exp, Expm1, Log, Log1p, Log2, Log10], 3.0),
        (&[Sin, Cos], 4.0),
        (&[Tan, Tanh], 5.0),
        (&[Atan2], 6.0),
        (&[Pow, Erf, Erfc, Lgamma], 16.0),
    ];
    bounds.iter().find(|(functions, _)| functions.contains(&opcode)).map(|bound| bound.1)
}

/// An f32 result ends half an ULP from its bound. One in f64 leaves half for the CPU's own error.
fn barely_accurate(w: &Writer, opcode: Opcode, operands: &[u32], ulps: f64) -> u32 {
    let ty = w.type_of(operands[0]);
    let wide: Vec<u32> = operands.iter().map(|&operand| w.cast(operand, Type::F64)).collect();
    let close = w.cast(w.apply(opcode, &wide), ty);
    let off = w.on_bits(Sub, close, if ty == Type::F32 { ulps - 1.0 } else { ulps / 2.0 });
    let finite = w.select(w.is_within(close, f64::INFINITY), off, close);
    w.select(w.is_within(close, 2.0 * least_normal(ty)), close, finite)
}

/// The groups run last to first, and so does each reduction.
pub(crate) fn launch(groups: Vec<Group>) -> Result<()> {
    groups.into_iter().rev().try_for_each(|mut group| {
        if group.program.is_row_program() {
            return Cut::new(&group).run_with(|reduction| launch(vec![reduction]));
        } else if group.reduced > 0 {
            let last = group.shape().len() - 1;
            group.inputs_of(InputKind::Tensor).for_each(|view| view.flip(last));
            for position in group.inputs_of(InputKind::Position) {
                let length = position.row();
                position.narrow(last, length - 1, length);
                position.strides[last] = position.strides[last].wrapping_neg();
            }
        }
        run_contracting_sums(group)
    })
}

pub(crate) fn call(kernel: &str, mut call: Call) -> Result<()> {
    match kernel {
        // Each sum runs backwards.
        "core::matmul" | "core::matmul_add" => {
            [(0, 2), (1, 1)].into_iter().for_each(|(at, depth)| call[at].flip(depth))
        }
        // Another duplicate wins.
        "core::scatter" => [1, 2].into_iter().for_each(|at| call[at].flip(1)),
        "topk" if !call[0].shape.is_empty() => return topk(call),
        "add" if call[0].dtype.loads_as() == Type::F32 => return fused_add(&call),
        "tanh" | "addcdiv" => {
            let mut groups = call.groups()?;
            for group in &mut groups {
                group.rewrite(contracted);
                group.rewrite(instruction);
            }
            return launch(groups);
        }
        _ => {}
    }
    call.run()
}

/// Of equal values it takes the last, and the worst comes first unless it must sort.
fn topk(mut call: Call) -> Result<()> {
    let dimension = call.dimension(2);
    call[0].flip(dimension);
    call.run()?;
    call.outputs[1].update(|index: i64| call[0].shape[dimension] - 1 - index);
    for output in call.outputs.iter().filter(|_| call.integer(4) == 0) {
        let mut reversed = output.clone();
        reversed.flip(dimension);
        output.copy_from(&reversed);
    }
    Ok(())
}

fn fused_add(call: &Call) -> Result<()> {
    let [a, b, alpha] = [0, 1, 2].map(|index| match call.arguments[index].view() {
        Some(view) => view.read(),
        None => vec![call.arguments[index].real(); call[0].numel() as usize],
    });
    let fused = |n: usize| (alpha[n] as f32).mul_add(b[n] as f32, a[n] as f32).into();
    call.outputs[0].write(&(0..a.len()).map(fused).collect::<Vec<f64>>());
    Ok(())
}
