//! A value depends on its instructions and operands alone, so fusing operators changes no bit.

use opdock::internal::testing::{self, Group};
use opdock::{DType, Device, Tensor};
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program};

use crate::{each_variant, printed};

/// Where a program reads a number from.
#[derive(Clone, Copy, Debug)]
enum Source {
    Tensor,
    Scalar,
    Constant,
}

/// An opcode on earlier values, of which the first are the numbers.
type Step = (Opcode, [u32; 2]);

/// The value of each step, in every variant.
fn run(
    dtype: DType,
    numbers: &[f64],
    source: Source,
    steps: &[Step],
) -> Vec<(String, Vec<String>)> {
    let (ty, mut inputs) = (dtype.loads_as(), Vec::new());
    let reads = numbers.iter().zip(0..).map(|(number, index)| match source {
        Source::Tensor => {
            inputs.push(Input::new(InputKind::Tensor, dtype));
            Instruction::new(Opcode::Input, ty, &[], index)
        }
        Source::Scalar => Instruction::new(Opcode::Scalar, ty, &[], index),
        Source::Constant => Instruction::new(Opcode::Constant, ty, &[], number.to_bits()),
    });
    let computed =
        steps.iter().map(|(opcode, operands)| Instruction::new(*opcode, ty, operands, 0));
    let instructions: Vec<_> = reads.chain(computed).collect();
    let outputs = (numbers.len()..instructions.len()).map(|id| Output::new(id as u32, dtype, None));
    let program = Program::new(instructions, inputs, outputs.collect(), numbers.len()).unwrap();

    let mut results = Vec::new();
    each_variant("program", |pair| {
        results.push((pair.variant.clone(), launch(&pair.opencl, &program, numbers)));
    });
    results
}

fn launch(device: &Device, program: &Program, numbers: &[f64]) -> Vec<String> {
    let dtype = program.outputs()[0].dtype;
    let tensor = |number: f64| Tensor::from_scalars(device, &[number.into()], &[1], dtype).unwrap();
    let inputs = numbers[..program.inputs().len()].iter().map(|&number| tensor(number));
    let outputs: Vec<_> = program.outputs().iter().map(|_| tensor(0.0)).collect();
    let views: Vec<_> = inputs.chain(outputs.clone()).map(|it| testing::view(&it)).collect();
    let scalars = numbers.iter().map(|number| number.to_bits()).collect();
    let group = Group::new(&[1], views.iter().map(Into::into).collect(), scalars);
    testing::launch(device, program, &[group]).unwrap();
    printed(&outputs)
}

#[test]
#[ignore = "needs OpenCL"]
fn a_product_is_rounded_before_it_is_added() {
    use Opcode::{Barrier, Mul, Sub};
    // The square of each ends in a bit that its dtype lacks.
    for (dtype, root) in [(DType::F32, 4097.0), (DType::F64, 134_217_729.0)] {
        let square = if dtype == DType::F32 { root * root - 1.0 } else { root * root };
        let steps = [(Mul, [0, 0]), (Sub, [3, 2]), (Mul, [0, 1]), (Barrier, [5, 5]), (Sub, [2, 6])];
        for source in [Source::Tensor, Source::Scalar] {
            for (variant, values) in run(dtype, &[root, root, square], source, &steps) {
                let zero = format!("{:?}", opdock::Scalar::from(0.0));
                assert_eq!([&values[1], &values[4]], [&zero; 2], "{variant}, {dtype}, {source:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs OpenCL"]
fn a_function_of_a_constant_is_that_of_a_tensor() {
    use Opcode::*;
    let functions = [
        Sqrt, Exp, Expm1, Log, Log1p, Log2, Log10, Sin, Cos, Tan, Tanh, Atan2, Erf, Erfc, Lgamma,
        Pow,
    ];
    let numbers = [0.3_f32, 1.7, 2.9].map(f64::from);
    let steps = functions.iter().flat_map(|&opcode| [0, 1, 2].map(|a| (opcode, [a, (a + 1) % 3])));
    let steps: Vec<Step> = steps.collect();
    for dtype in [DType::F32, DType::F64] {
        let expected = run(dtype, &numbers, Source::Tensor, &steps).remove(0).1;
        for (variant, values) in run(dtype, &numbers, Source::Constant, &steps) {
            for ((value, expected), step) in values.iter().zip(&expected).zip(&steps) {
                assert_eq!(value, expected, "{step:?} in {dtype}, from {variant}");
            }
        }
    }
}
