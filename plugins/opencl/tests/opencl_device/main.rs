//! Every kernel in every variant against the reference device, on the first OpenCL device.
//!
//! The sizes are the smallest that reach each path, so that Oclgrind can run them all. Values are
//! small integers, whose sums are exact in any order.

mod attention;
mod kernels;
mod programs;
mod rounding;

use std::fmt::Debug;

use opdock::{DType, Device, Result, Runtime, Scalar, Tensor, Value};

/// An OpenCL device with one variant of a kernel chosen, and the reference.
struct Pair {
    opencl: Device,
    reference: Device,
    variant: String,
}

fn each_variant(kernel: &str, mut test: impl FnMut(&Pair)) {
    let runtime = Runtime::new();
    runtime.set_strict(true);
    // The driver is under test, so each call should reach it at once and as it is.
    runtime.set_fusion(false);
    runtime.register(&opdock_opencl::DRIVER).unwrap();
    let [opencl, reference] = ["opencl", "reference"].map(|name| runtime.device(name).unwrap());
    let variants = match opencl.kernels().find(|info| info.name == kernel) {
        Some(info) => info.variants.clone(),
        None => opencl.programs().unwrap().variants.clone(),
    };
    assert!(!variants.is_empty());
    for (index, variant) in variants.into_iter().enumerate() {
        opdock::internal::testing::choose_variant(&opencl, kernel, index);
        test(&Pair { opencl: opencl.clone(), reference: reference.clone(), variant });
    }
}

impl Pair {
    /// Both devices must give the same numbers, with the same signs of zero.
    #[track_caller]
    fn check(&self, case: impl Debug, run: impl Fn(&Device) -> Result<Vec<Tensor>>) {
        let [actual, expected] =
            [&self.opencl, &self.reference].map(|device| printed(&run(device).unwrap()));
        let variant = &self.variant;
        assert_eq!(actual.len(), expected.len(), "{variant} on {case:?}");
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            assert_eq!(actual, expected, "number {index} from {variant} on {case:?}");
        }
    }

    /// For results that no order of sums gives exactly.
    #[track_caller]
    fn check_close(&self, case: impl Debug, run: impl Fn(&Device) -> Result<Vec<Tensor>>) {
        let [actual, expected] = [&self.opencl, &self.reference].map(|device| {
            let numbers = run(device).unwrap().into_iter().flat_map(|it| it.to_scalars().unwrap());
            Vec::from_iter(numbers.map(Scalar::to_f64))
        });
        assert_eq!(actual.len(), expected.len(), "{} on {case:?}", self.variant);
        for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
            let is_close = (actual - expected).abs() <= 1e-4 * (1.0 + expected.abs());
            assert!(
                is_close,
                "{actual} for {expected} at {index}, from {} on {case:?}",
                self.variant
            );
        }
    }
}

/// Every element as text, in which all NaNs are alike.
fn printed(tensors: &[Tensor]) -> Vec<String> {
    let numbers = tensors.iter().flat_map(|tensor| tensor.to_scalars().unwrap());
    numbers.map(|number| format!("{number:?}")).collect()
}

/// A tensor of numbers that are drawn from `choices` in no order.
fn drawn(
    device: &Device,
    shape: &[i64],
    dtype: DType,
    choices: &[impl Into<Scalar> + Copy],
) -> Tensor {
    let count = shape.iter().product::<i64>() as u64;
    let pick = |index: u64| {
        let mixed = (index + count).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        choices[mixed as usize % choices.len()].into()
    };
    Tensor::from_scalars(device, &(0..count).map(pick).collect::<Vec<_>>(), shape, dtype).unwrap()
}

fn small(device: &Device, shape: &[i64], dtype: DType) -> Tensor {
    drawn(device, shape, dtype, &[-3, -2, -1, 1, 2, 3, 4])
}

fn call(device: &Device, name: &str, arguments: &[Value]) -> Result<Vec<Tensor>> {
    Ok(device.call(name, arguments)?.iter().flat_map(Value::tensors).cloned().collect())
}
