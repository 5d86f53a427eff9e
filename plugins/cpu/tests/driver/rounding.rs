//! A value depends on its instructions and operands alone, so fusing operators changes no bit.

use opdock_plugin::DType::F32;
use opdock_plugin::Reduction::Sum;
use opdock_plugin::program::{InputKind, Opcode, Opcode::*, Program};

use crate::builder::Builder;
use crate::host::{Device, Group, view};

/// Several blocks and a tail.
const LENGTH: usize = 70;

/// In postfix notation, where `_` is a new operand: every combined routine, and each function.
const FORMULAS: &[&str] = &[
    "_ _ mul erf _ mul _ add _ mul",
    "_ _ mul _ _ mul _ mul add",
    "_ sqrt _ mul _ add",
    "_ sqrt _ div _ add",
    "_ _ div _ mul _ add",
    "_ _ mul _ div _ add",
    "_ _ _ div _ mul sub",
    "_ _ sub _ mul _ add",
    "_ _ mul _ _ mul add",
    "_ _ mul _ mul _ add",
    "_ _ mul _ add",
    "_ _ _ mul add",
    "_ _ mul _ sub",
    "_ _ _ mul sub",
    "_ _ _ mul mul",
    "_ _ sub _ mul",
    "_ _ mul barrier _ sub",
    "_ exp _ expm1 mul _ log add",
    "_ log1p _ log2 mul _ log10 sub",
    "_ sin _ cos mul _ tanh add",
    "_ _ pow _ erfc mul _ add",
];

/// Numbers from 0.5 to 2.5 that use every digit, so that their products are inexact.
fn inexact(seed: usize) -> Vec<f32> {
    (0..LENGTH).map(|index| 1.5 + ((index + 1000 * seed) as f32).sin()).collect()
}

fn evaluate<T>(formula: &str, mut step: impl FnMut(Option<Opcode>, Vec<T>) -> T) -> T {
    let mut stack = Vec::new();
    for opcode in formula.split(' ').map(Opcode::from_name) {
        let operands = stack.split_off(stack.len() - opcode.map_or(0, Opcode::arity));
        stack.push(step(opcode, operands));
    }
    stack.pop().unwrap()
}

fn compiled(formula: &str, kind: InputKind) -> Program {
    let mut b = Builder::default();
    let inputs: Vec<_> = formula.matches('_').map(|_| b.input(kind, F32)).collect();
    let mut inputs = inputs.into_iter();
    let result = evaluate(formula, |opcode, operands| match opcode {
        Some(opcode) => b.apply(opcode, &operands),
        None => inputs.next().unwrap(),
    });
    b.finish(&[(result, F32, None)])
}

/// Runs a formula as one program: on whole tensors, or with a group for each element.
fn run(device: &Device, formula: &str, kind: InputKind, inputs: &[Vec<f32>]) -> Vec<f32> {
    let output = device.buffer(&[0.0_f32; LENGTH]);
    let buffers: Vec<_> = inputs.iter().map(|values| device.buffer(values)).collect();
    let (length, stride) = if kind == InputKind::Uniform { (1, 0) } else { (LENGTH, 1) };
    let groups = (0..LENGTH as i64).step_by(length).map(|offset| {
        let inputs = buffers.iter().map(|&buffer| view(buffer, offset, &[stride]));
        let operands = inputs.chain([view(output, offset, &[1])]).collect();
        Group { shape: vec![length as i64], operands, ..Group::default() }
    });
    device.launch(&compiled(formula, kind), &groups.collect::<Vec<_>>());
    device.read(output, LENGTH)
}

#[test]
fn a_program_gives_what_its_instructions_give_one_at_a_time() {
    Device::each(|device| {
        for formula in FORMULAS {
            let mut inputs = Vec::new();
            let expected = evaluate(formula, |opcode, operands| match opcode {
                Some(opcode) => {
                    let single = "_ ".repeat(opcode.arity()) + opcode.name();
                    run(device, &single, InputKind::Tensor, &operands)
                }
                None => inputs.push_mut(inexact(inputs.len())).clone(),
            });
            for kind in [InputKind::Tensor, InputKind::Uniform] {
                assert_eq!(run(device, formula, kind, &inputs), expected, "{formula} on a {kind}");
            }
        }
    });
}

#[test]
fn a_sum_of_squares_rounds_each_square() {
    const COUNT: usize = 8192;
    let mut b = Builder::default();
    let x = b.tensor(F32);
    let square = b.apply(Mul, &[x, x]);
    let program = b.finish(&[(square, F32, Some(Sum))]);
    Device::each(|device| {
        // Only two terms are not 0, so the order of the sum does not matter.
        for second in (64..COUNT).step_by(64) {
            let mut values = vec![0.0_f32; COUNT];
            (values[0], values[second]) = (4097.0, 1.0);
            let sum = device.buffer(&[0.0_f32]);
            let operands = vec![view(device.buffer(&values), 0, &[1]), view(sum, 0, &[0])];
            let shape = vec![COUNT as i64];
            device.launch(
                &program,
                &[Group { shape, operands, reduced_rank: 1, ..Group::default() }],
            );
            // The square is 16,785,409. It rounds down, and so does its sum with 1.
            assert_eq!(device.read::<f32>(sum, 1), [16_785_408.0], "with 1 at {second}");
        }
    });
}
