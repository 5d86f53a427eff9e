//! One kernel that runs any program, so that a little work need not wait for the compiler.

use std::sync::LazyLock;

use opdock_plugin::program::{InputKind, Opcode, Program};
use opdock_plugin::{DType, Reduction, Type};
use rustc_hash::FxHashMap;

use super::Prepared;
use super::generate::list;
use crate::Capabilities;
use crate::operation::{self, Operation};
use crate::source::{Index, Source};

/// The most operands of a program that it runs.
pub(super) const SLOTS: usize = 16;
/// The most values alive at once. A GPU sets memory aside for these in every thread that it holds.
const REGISTERS: usize = 64;
/// The most outputs and reductions together.
const TOTALS: usize = 24;
/// Operations are looked for in groups of this many codes. With a power of two, LLVM would switch on
/// an integer of 12 bits, which Oclgrind gets wrong.
const GROUP: usize = 15;

const READ_CONSTANT: u16 = 0;
const READ_SCALAR: u16 = 1;
const READ_POSITION: u16 = 2;
const READ_TENSOR: u16 = 3;
const READ_TOTAL: u16 = 4;
const FIRST_OPERATION: u16 = 5;

static CODES: LazyLock<FxHashMap<Operation, u16>> =
    LazyLock::new(|| Operation::all().zip(FIRST_OPERATION..).collect());

pub(super) fn source(device: &Capabilities, threads: usize) -> Source {
    let has = |ty: Type| device.f64 || ty != Type::F64;
    let case = |operation: Operation| {
        let Operation { opcode, result, operand, .. } = operation;
        let first = if opcode == Opcode::Select { Type::Bool } else { operand };
        let expression = operation.expression(["a", "b", "c"]).ok()?;
        let code = CODES[&operation];
        (has(result) && has(operand))
            .then(|| format!("{code}, {result}, {first}, {operand}, {expression}"))
    };
    let combiners = Reduction::ALL.iter().flat_map(|&reduction| {
        let wide = [Type::I32, Type::I64, Type::F32, Type::F64];
        wide.into_iter().filter_map(move |ty| Operation::combining(reduction, ty).ok())
    });
    let dtypes = DType::ALL.iter().filter(|dtype| has(dtype.loads_as()));
    let dtypes = dtypes.map(|dtype| format!("{}, {dtype}, {}", dtype.code(), dtype.loads_as()));
    let operations: Vec<_> = Operation::all().collect();
    let groups = operations.chunks(GROUP).map(|group| {
        let cases = list(group.iter().copied().filter_map(case));
        format!("\nif (code - {}u < {GROUP}u) {{{cases}\n}}", CODES[&group[0]])
    });
    Source::new(
        "opdock_interpret",
        threads,
        &[include_str!("table.c"), include_str!("interpreter.c")],
    )
    .index(Index::Narrow)
    .define("SLOT_COUNT", SLOTS)
    .define("REGISTER_COUNT", REGISTERS)
    .define("TOTAL_COUNT", TOTALS)
    .define("READ_TOTAL", READ_TOTAL)
    .define("READ_CONSTANT", READ_CONSTANT)
    .define("READ_SCALAR", READ_SCALAR)
    .define("READ_POSITION", READ_POSITION)
    .define("FIRST_OPERATION", FIRST_OPERATION)
    .define("SLOTS(X)", list(0..SLOTS))
    .define("DTYPES(X)", list(dtypes))
    .define("COMBINERS(X)", list(combiners.filter_map(case)))
    .define("OPERATIONS(X)", groups.collect::<String>())
}

/// The bytecode of a program from `INPUTS` on, unless it needs more slots, totals or registers than
/// there are.
pub(super) fn assemble(prepared: &Prepared) -> Option<Vec<i64>> {
    let program = &prepared.program;
    let (inputs, outputs) = (program.inputs(), program.outputs());
    let of_rows = if program.is_row_program() { &prepared.totals[..] } else { &[] };
    if inputs.len() + outputs.len() > SLOTS || of_rows.len() + outputs.len() > TOTALS {
        return None;
    }
    let registers = assign_registers(program)?;
    let mut body = Vec::new();
    let mut scalars = 0;
    for (index, (instruction, &target)) in program.instructions().iter().zip(&registers).enumerate()
    {
        let mut fields = [target, 0, 0, 0];
        for (field, &operand) in fields[1..].iter_mut().zip(instruction.operands()) {
            *field = registers[operand as usize];
        }
        let immediate = instruction.immediate;
        let (code, immediate) = match instruction.opcode {
            Opcode::Constant => (READ_CONSTANT, operation::word(instruction.ty, immediate)),
            Opcode::Scalar => {
                scalars += 1;
                (READ_SCALAR, scalars as u64 - 1)
            }
            Opcode::Reduce => (READ_TOTAL, prepared.total_of(index) as u64),
            Opcode::Input => {
                let input = inputs[immediate as usize];
                fields[1] = input.dtype.code() as u8;
                let position = input.kind == InputKind::Position;
                (if position { READ_POSITION } else { READ_TENSOR }, immediate)
            }
            _ => (*CODES.get(&Operation::of(program, instruction)?)?, 0),
        };
        body.extend([encode(code, fields), immediate as i64]);
    }
    let mut add_total = |how: Option<Reduction>, value: u32, [dtype, pass, is_walked]: [u8; 3]| {
        let ty = program.type_of(value);
        let (code, identity) = match how {
            Some(how) => {
                (CODES[&Operation::combining(how, ty).ok()?], operation::identity(how, ty))
            }
            None => (0, 0),
        };
        body.extend([
            encode(code, [registers[value as usize], dtype, pass, is_walked]),
            identity as i64,
        ]);
        Some(())
    };
    for total in of_rows {
        add_total(Some(total.reduction), total.operand, [0, total.pass as u8, 0])?;
    }
    for (k, output) in (inputs.len()..).zip(outputs) {
        let fields = [output.dtype.code() as u8, u8::MAX, prepared.is_walked(k).into()];
        add_total(output.reduction, output.value, fields)?;
    }
    let header = [inputs.len(), outputs.len(), scalars, registers.len(), of_rows.len()];
    Some(header.into_iter().map(|count| count as i64).chain(body).collect())
}

fn encode(code: u16, fields: [u8; 4]) -> i64 {
    i64::from(code) | i64::from(u32::from_le_bytes(fields)) << 16
}

/// Gives each value the lowest register whose last reader has run.
fn assign_registers(program: &Program) -> Option<Vec<u8>> {
    let mut last_reader: Vec<usize> = (0..program.instructions().len()).collect();
    for (index, instruction) in program.instructions().iter().enumerate() {
        instruction.operands().iter().for_each(|&value| last_reader[value as usize] = index);
    }
    program.outputs().iter().for_each(|output| last_reader[output.value as usize] = usize::MAX);
    for reduction in program.instructions().iter().filter(|it| it.opcode == Opcode::Reduce) {
        last_reader[reduction.operands()[0] as usize] = usize::MAX;
    }
    let mut busy_until = [0; REGISTERS];
    let assign = |(index, until)| {
        let register = busy_until.iter().position(|&busy| busy <= index)?;
        busy_until[register] = until;
        Some(register as u8)
    };
    last_reader.into_iter().enumerate().map(assign).collect()
}
