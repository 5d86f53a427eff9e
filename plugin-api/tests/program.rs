//! `Program::new` takes a well-typed program, and says what is wrong with any other.

use opdock_plugin::Type::{Bool, F32, F64, I32, I64, U32};
use opdock_plugin::program::{
    Input, InputKind, Instruction, Malformed, Opcode, Output, Program, Rate,
};
use opdock_plugin::{DType, Reduction, Type};

/// The values that [`program`] starts with.
const REAL: u32 = 0;
const INTEGER: u32 = 1;
const UNSIGNED: u32 = 2;
const FLAG: u32 = 3;
const ELEMENT: u32 = 4;

/// A scalar, three constants and an input, then `last`. It has an f16 tensor and an f32 uniform.
fn program(last: Instruction, outputs: &[Output]) -> Result<Program, Malformed> {
    let instructions = vec![
        Instruction::new(Opcode::Scalar, F32, &[], 0),
        Instruction::new(Opcode::Constant, I32, &[], 7),
        Instruction::new(Opcode::Constant, U32, &[], 7),
        Instruction::new(Opcode::Constant, Bool, &[], 1),
        Instruction::new(Opcode::Input, F32, &[], 0),
        last,
    ];
    let inputs =
        vec![Input::new(InputKind::Tensor, DType::F16), Input::new(InputKind::Uniform, DType::F32)];
    Program::new(instructions, inputs, outputs.to_vec(), 1)
}

fn product() -> Instruction {
    Instruction::new(Opcode::Mul, F32, &[REAL, ELEMENT], 0)
}

fn store(value: u32, dtype: DType) -> Output {
    Output::new(value, dtype, None)
}

#[test]
fn the_prologue_ends_at_the_first_tensor() {
    let program = program(product(), &[store(5, DType::BF16), store(FLAG, DType::Bool)]).unwrap();
    assert_eq!(program.prologue_count(), 4);
}

/// `x - max(x) * r`, its sum, and the sum of a constant, where `r` is one for each row.
fn row_program(outputs: &[Output]) -> Result<Program, Malformed> {
    let reduce =
        |value, how: Reduction| Instruction::new(Opcode::Reduce, F32, &[value], how.code().into());
    let instructions = vec![
        Instruction::new(Opcode::Constant, F32, &[], 0),
        reduce(0, Reduction::Sum),
        Instruction::new(Opcode::Input, F32, &[], 0),
        Instruction::new(Opcode::Input, F32, &[], 1),
        reduce(2, Reduction::Max),
        Instruction::new(Opcode::Mul, F32, &[4, 3], 0),
        Instruction::new(Opcode::Sub, F32, &[2, 5], 0),
        reduce(6, Reduction::Sum),
    ];
    let inputs = [InputKind::Tensor, InputKind::Row].map(|kind| Input::new(kind, DType::F32));
    Program::new(instructions, inputs.to_vec(), outputs.to_vec(), 0)
}

#[test]
fn a_row_program_tells_when_each_value_is_known() {
    use Rate::{Element, Group, Row};
    let program = row_program(&[store(6, DType::F32), store(7, DType::F32)]).unwrap();
    assert!(program.is_row_program() && program.has_rows() && !program.reduces());
    assert_eq!(program.prologue_count(), 1);
    let found = Vec::from_iter(program.dependences().iter().map(|it| (it.rate, it.passes)));
    let expected =
        [(Group, 0), (Row, 1), (Element, 0), (Row, 0), (Row, 1), (Row, 1), (Element, 1), (Row, 2)];
    assert_eq!(found, expected);
}

#[test]
fn a_malformed_row_program_is_refused() {
    let reducing = row_program(&[Output::new(6, DType::F32, Some(Reduction::Sum))]);
    assert!(reducing.unwrap_err().to_string().contains("must be an instruction"));

    let load = vec![Instruction::new(Opcode::Input, F32, &[], 0)];
    let row = vec![Input::new(InputKind::Row, DType::F32)];
    let rowless = Program::new(load, row, vec![store(0, DType::F32)], 0);
    assert!(rowless.unwrap_err().to_string().contains("no reduce instruction"));
}

#[test]
fn a_malformed_instruction_is_refused() {
    use Opcode::*;
    const LATER: &str = "comes later";
    const TYPE: &str = "does not exist for that type";
    const OPERAND: &str = "does not fit";
    const PROLOGUE: &str = "belongs in the prologue";
    let code = |dtype: DType| u64::from(dtype.code());
    let cases: &[(Opcode, Type, &[u32], u64, &str)] = &[
        (Neg, F32, &[5], 0, LATER),
        (Add, F32, &[REAL, u32::MAX], 0, LATER),
        (Exp, I32, &[INTEGER], 0, TYPE),
        (Barrier, I32, &[INTEGER], 0, TYPE),
        (Reduce, Bool, &[FLAG], 1, TYPE),
        (Reduce, U32, &[UNSIGNED], 1, TYPE),
        (Reduce, F64, &[ELEMENT], 1, OPERAND),
        (Reduce, F32, &[ELEMENT], 0, "names no reduction"),
        (Reduce, F32, &[ELEMENT], 1 << 32 | 1, "names no reduction"),
        (And, F32, &[REAL, REAL], 0, TYPE),
        (Add, Bool, &[FLAG, FLAG], 0, TYPE),
        (Neg, U32, &[UNSIGNED], 0, TYPE),
        (MulHigh, I32, &[INTEGER, INTEGER], 0, TYPE),
        (Shl, Bool, &[FLAG, FLAG], 0, TYPE),
        (Eq, Bool, &[FLAG, FLAG], 0, TYPE),
        (Add, F32, &[REAL, INTEGER], 0, OPERAND),
        (Sqrt, F64, &[REAL], 0, OPERAND),
        (Lt, F32, &[REAL, REAL], 0, OPERAND),
        (Lt, Bool, &[INTEGER, UNSIGNED], 0, OPERAND),
        (Select, F32, &[INTEGER, REAL, REAL], 0, OPERAND),
        (Select, F32, &[FLAG, REAL, INTEGER], 0, OPERAND),
        (Bitcast, I64, &[REAL], 0, OPERAND),
        (Narrow, F32, &[REAL], code(DType::F32), OPERAND),
        (Narrow, F32, &[REAL], code(DType::U8), OPERAND),
        (Narrow, F32, &[INTEGER], code(DType::F16), OPERAND),
        (Narrow, F32, &[REAL], 99, OPERAND),
        (Input, F32, &[], 2, OPERAND),
        (Input, I32, &[], 0, OPERAND),
        (Scalar, F32, &[], 1, OPERAND),
        (Scalar, F32, &[], 0, PROLOGUE),
        (Constant, I32, &[], 0, PROLOGUE),
        (Input, F32, &[], 1, PROLOGUE),
    ];
    for &(opcode, ty, operands, immediate, cause) in cases {
        let instruction = Instruction::new(opcode, ty, operands, immediate);
        let verdict = program(instruction, &[store(REAL, DType::F32)]);
        let reason = verdict.expect_err(&format!("{instruction:?}")).to_string();
        assert!(reason.contains("instruction 5") && reason.contains(cause), "{reason}");
    }
}

#[test]
fn a_malformed_output_is_refused() {
    let sum = |value, dtype| Output::new(value, dtype, Some(Reduction::Sum));
    let cases: &[(&[Output], &str)] = &[
        (&[], "no output"),
        (&[store(6, DType::F32)], "output 0 stores no value"),
        (&[store(REAL, DType::F64)], "output 0 stores no value"),
        (&[store(REAL, DType::F32), store(UNSIGNED, DType::I32)], "output 1 stores no value"),
        (&[store(REAL, DType::F32), sum(REAL, DType::F32)], "output 1 differs"),
        (&[sum(REAL, DType::F32), store(REAL, DType::F32)], "output 1 differs"),
        (&[sum(FLAG, DType::Bool)], "output 0 reduces a bool"),
    ];
    for (outputs, cause) in cases {
        let reason = program(product(), outputs).expect_err(cause).to_string();
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn a_position_must_be_i64() {
    let reading = |ty: Type| {
        let inputs = vec![Input::new(InputKind::Position, ty.dtype())];
        let instructions = vec![Instruction::new(Opcode::Input, ty, &[], 0)];
        Program::new(instructions, inputs, vec![store(0, ty.dtype())], 0)
    };
    assert!(reading(I64).is_ok());
    assert!(reading(I32).unwrap_err().to_string().contains("position"));
}
