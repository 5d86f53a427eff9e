//! The corner cases of the instruction set, against literals.

use opdock_plugin::Type::{Bool, F32, F64, I32, I64, U32, U64};
use opdock_plugin::program::Opcode::*;
use opdock_plugin::program::{self, InputKind, Instruction, Opcode, Output, Program};
use opdock_plugin::{DType, Type, abi};

use super::buffer::Buffer;
use super::prologue;
use super::walk::Walk;

/// An instruction: its opcode, type, operands and immediate.
type Step<'a> = (Opcode, Type, &'a [u32], u64);

/// The value of the last step, after one scalar of type `ty` for each of `scalars`.
fn evaluate(ty: Type, scalars: &[u64], steps: &[Step<'_>]) -> u64 {
    let reads = (0..scalars.len() as u64).map(|index| Instruction::new(Scalar, ty, &[], index));
    let steps = steps.iter().map(|step| Instruction::new(step.0, step.1, step.2, step.3));
    let mut instructions: Vec<_> = reads.chain(steps).collect();
    let last = instructions.len();
    // No tensor is unsigned, so the output cannot always be the value itself.
    instructions.push(Instruction::new(Constant, Bool, &[], 0));
    let outputs = vec![Output::new(last as u32, DType::Bool, None)];
    let program = Program::new(instructions, vec![], outputs, scalars.len()).unwrap();
    prologue(&program, scalars, &[])[last - 1]
}

fn on_f32(scalars: &[f64], steps: &[Step<'_>]) -> u64 {
    evaluate(F32, &scalars.iter().map(|scalar| scalar.to_bits()).collect::<Vec<_>>(), steps)
}

/// Text tells -0 from 0, and makes all NaNs equal.
fn shown(bits: u64) -> String {
    format!("{:?}", f64::from_bits(bits))
}

#[test]
fn integers_wrap_and_never_trap() {
    const MIN32: i64 = i32::MIN as i64;
    let cases: &[(Opcode, Type, i64, i64, i64)] = &[
        (Add, I32, 0x7fff_ffff, 1, MIN32),
        (Add, I64, (1 << 53) + 1, 2, (1 << 53) + 3),
        (Sub, U32, 0, 1, 0xffff_ffff),
        (Mul, U64, -1, -1, 1),
        (Div, I32, -7, 2, -3),
        (Div, I32, 7, 0, 0),
        (Div, I32, MIN32, -1, MIN32),
        (Div, I64, i64::MIN, -1, i64::MIN),
        (Div, U64, -2, 2, i64::MAX),
        (Rem, I32, -7, 2, -1),
        (Rem, I64, 7, 0, 0),
        (Rem, I64, i64::MIN, -1, 0),
        (Neg, I32, MIN32, 0, MIN32),
        (Abs, I64, i64::MIN, 0, i64::MIN),
        (Min, I64, -1, 1, -1),
        (Min, U64, -1, 1, 1),
        (Pow, I64, 0, 0, 1),
        (Pow, I32, 3, 21, 1_870_418_611),
        (Pow, I64, 2, 1 << 32, 0),
        (Pow, I32, 2, -1, 0),
        (Pow, I32, 0, -1, 0),
        (Pow, I32, -1, -3, -1),
        (Pow, I64, -1, i64::MIN, 1),
        (MulHigh, U32, 0xffff_ffff, 0xffff_ffff, 0xffff_fffe),
        (MulHigh, U64, -1, -1, -2),
        (Not, Bool, 1, 0, 0),
        (Not, U32, 0, 0, 0xffff_ffff),
        (Shl, I32, 1, 31, MIN32),
        (Shl, I32, 1, 32, 0),
        (Shl, I64, 1, -1, 0),
        (Shr, I32, -8, 1, -4),
        (Shr, I64, -8, 64, -1),
        (Shr, I32, 8, -1, 0),
        (Shr, U32, 0x8000_0000, 31, 1),
        (Shr, U64, -1, 64, 0),
    ];
    for &(opcode, ty, a, b, expected) in cases {
        let actual = evaluate(ty, &[a as u64, b as u64], &[(opcode, ty, &[0, 1], 0)]);
        assert_eq!(actual as i64, expected, "{opcode} {ty} {a} {b}");
    }
}

#[test]
fn floats_keep_their_special_values() {
    const NAN: f64 = f64::NAN;
    const INFINITY: f64 = f64::INFINITY;
    let cases = [
        (Min, NAN, 1.0, NAN),
        (Min, 1.0, NAN, NAN),
        (Max, NAN, 1.0, NAN),
        (Max, 1.0, NAN, NAN),
        (Rem, -7.0, 2.0, -1.0),
        (Rem, 1.0, 0.0, NAN),
        (Neg, 0.0, 0.0, -0.0),
        (Round, 2.5, 0.0, 2.0),
        (Round, -0.5, 0.0, -0.0),
        (Pow, NAN, 0.0, 1.0),
        (Log, 0.0, 0.0, -INFINITY),
        (Tanh, 50.0, 0.0, 1.0),
        (Atan2, -0.0, 1.0, -0.0),
        (Lgamma, -1.0, 0.0, INFINITY),
    ];
    for (opcode, a, b, expected) in cases {
        let actual = on_f32(&[a, b], &[(opcode, F32, &[0, 1], 0)]);
        assert_eq!(shown(actual), format!("{expected:?}"), "{opcode} {a} {b}");
    }
}

#[test]
fn an_f32_keeps_extra_precision_but_not_extra_range() {
    let steps = [(Add, F32, &[0, 1][..], 0), (Sub, F32, &[2, 0], 0)];
    assert_eq!(shown(on_f32(&[16_777_216.0, 1.0], &steps)), "1.0");
    assert_eq!(shown(on_f32(&[3e38, 3e38], &steps)), "inf");
}

#[test]
fn a_scalar_is_rounded_to_its_type() {
    assert_eq!(shown(on_f32(&[16_777_217.0, 16_777_216.0], &[(Sub, F32, &[0, 1], 0)])), "0.0");
}

#[test]
fn an_f32_is_rounded_before_a_step() {
    // Value 2 is just below 1, and is 1 as an f32.
    let after = |step| on_f32(&[1.0, 1e-10], &[(Sub, F32, &[0, 1], 0), step]);
    assert_eq!(after((Eq, Bool, &[2, 0], 0)), 1);
    assert_eq!(after((Lt, Bool, &[2, 0], 0)), 0);
    assert_eq!(after((Cast, I32, &[2], 0)), 1);
    assert_eq!(after((Bitcast, U32, &[2], 0)), 0x3f80_0000);
    assert_eq!(shown(after((Cast, F64, &[2], 0))), "1.0");
    assert_eq!(shown(after((Floor, F32, &[2], 0))), "1.0");
    assert_eq!(shown(after((Trunc, F32, &[2], 0))), "1.0");
    assert_eq!(shown(after((Rem, F32, &[2, 0], 0))), "0.0");
}

#[test]
fn a_barrier_rounds_a_product() {
    // 4097² is odd and above 2²⁴, so no f32 holds it.
    let steps = [(Mul, F32, &[0, 0][..], 0), (Barrier, F32, &[1], 0), (Sub, F32, &[1, 2], 0)];
    assert_eq!(shown(on_f32(&[4097.0], &steps)), "1.0");
}

#[test]
fn conversions_extend_wrap_and_round_once() {
    let real = f64::to_bits;
    let cases = [
        (Cast, I32, -1_i64 as u64, U64, u64::MAX),
        (Cast, U32, 0xffff_ffff, I64, 0xffff_ffff),
        (Cast, I64, 0x1_8000_0000, I32, 0xffff_ffff_8000_0000),
        (Cast, I64, 256, Bool, 1),
        (Cast, F32, real(f64::NAN), Bool, 1),
        (Cast, F32, real(-0.0), Bool, 0),
        (Cast, F64, real(-2.9), I64, -2_i64 as u64),
        (Cast, F64, real(1e39), F32, real(f64::INFINITY)),
        (Cast, U64, u64::MAX, F64, real(18_446_744_073_709_551_616.0)),
        // Just above a tie, by less than an f64 holds.
        (Cast, I64, (1 << 60) + (1 << 36) + 1, F32, real(1_152_921_642_045_800_448.0)),
        (Bitcast, F32, real(-0.0), I32, 0xffff_ffff_8000_0000),
        (Bitcast, U32, 0x4000_0000, F32, real(2.0)),
        (Bitcast, I64, 0x4000_0000_0000_0000, F64, real(2.0)),
    ];
    for (opcode, from, a, to, expected) in cases {
        let actual = evaluate(from, &[a], &[(opcode, to, &[0], 0)]);
        assert_eq!(actual, expected, "{opcode} of {from} {a:#x} to {to}");
    }
}

#[test]
fn narrowing_is_a_store_and_a_load() {
    let narrow = |ty, dtype: DType, value| (Narrow, ty, value, dtype.code().into());
    for (dtype, a, expected) in
        [(DType::U8, -9_i64, 247), (DType::I8, 247, -9), (DType::I16, 32_768, -32_768)]
    {
        assert_eq!(evaluate(I32, &[a as u64], &[narrow(I32, dtype, &[0][..])]) as i64, expected);
    }
    for (dtype, a, b, expected) in [
        (DType::F16, 2049.0, 0.0, "2048.0"),
        (DType::F16, 2049.0, 0.01, "2050.0"),
        // The sum is a tie once it is an f32.
        (DType::F16, 2049.0, 1e-6, "2048.0"),
        (DType::F16, 65_520.0, 0.0, "inf"),
        (DType::BF16, 259.0, 0.0, "260.0"),
    ] {
        let steps = [(Add, F32, &[0, 1][..], 0), narrow(F32, dtype, &[2])];
        assert_eq!(shown(on_f32(&[a, b], &steps)), expected, "{a} + {b} as {dtype}");
    }
}

#[test]
fn the_prologue_reads_uniforms_by_input_and_stops_at_a_tensor() {
    let instructions = vec![
        Instruction::new(Input, I64, &[], 1),
        Instruction::new(Constant, I64, &[], 2),
        Instruction::new(Mul, I64, &[0, 1], 0),
        Instruction::new(Input, I64, &[], 0),
    ];
    let inputs = [InputKind::Tensor, InputKind::Uniform];
    let inputs = inputs.map(|kind| program::Input::new(kind, DType::I64)).to_vec();
    let program = Program::new(instructions, inputs, vec![Output::new(3, DType::I64, None)], 0);
    assert_eq!(prologue(&program.unwrap(), &[], &[99, 21]), [21, 2, 42]);
}

#[test]
fn a_walk_is_row_major() {
    let walk = |offset, shape, strides| Walk::new(offset, shape, strides).collect::<Vec<_>>();
    assert_eq!(walk(7, &[], &[]), [7]);
    assert_eq!(walk(1, &[2, 1, 3], &[1, 9, 2]), [1, 3, 5, 2, 4, 6]);
    assert_eq!(walk(0, &[2, 2], &[0, -1]), [0, -1, 0, -1]);
}

#[test]
fn an_impossible_buffer_is_out_of_memory() {
    for bytes in [1 << 60, usize::MAX] {
        // The optimizer would drop an allocation that nothing uses, and call it a success.
        let status = std::hint::black_box(Buffer::zeroed(bytes)).err().map(|error| error.status());
        assert_eq!(status, Some(abi::OPDOCK_STATUS_OUT_OF_MEMORY));
    }
}
