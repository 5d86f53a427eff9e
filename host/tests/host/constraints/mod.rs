//! Kernels that take only some extents.

mod driver;

use fastrand::Rng;
use opdock::{DType, Device, Error, Operator, Route, Scalar, Tensor, Value};

use crate::support::{counting, device, read};
use driver::constrained;

/// M, K and N are multiples of 64.
const TILES: &[i64] = &[0, 1, 64, 1, 0, 0, 2, 64, 1, 0, 1, 2, 64, 1, 0];

/// Draws one call's arguments, the same on any device.
struct Draw<'a> {
    device: &'a Device,
    random: Rng,
    dtype: DType,
}

impl Draw<'_> {
    fn extents<const N: usize>(&mut self) -> [i64; N] {
        [(); N].map(|()| self.random.i64(1..=7))
    }

    /// Contiguous, transposed or broadcast.
    fn filled(
        &mut self,
        shape: &[i64],
        dtype: DType,
        mut number: impl FnMut(&mut Rng) -> Scalar,
    ) -> Tensor {
        let numbers =
            Vec::from_iter((0..shape.iter().product()).map(|_: i64| number(&mut self.random)));
        let tensor = Tensor::from_scalars(self.device, &numbers, shape, dtype).unwrap();
        match self.random.u8(..4) {
            0 => tensor.narrow(self.random.i64(0..shape.len() as i64), 0, 1).unwrap().expand(shape),
            1 => tensor.transpose(0, -1).unwrap().contiguous().unwrap().transpose(0, -1),
            _ => Ok(tensor),
        }
        .unwrap()
    }

    /// Small integers, whose sums are exact in any order, and now and then an extreme.
    fn data(&mut self, shape: &[i64]) -> Tensor {
        let extremes = match self.dtype {
            DType::I32 => [i32::MAX.into(), i32::MIN.into(), 0.into()],
            _ => [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].map(Scalar::from),
        };
        self.filled(shape, self.dtype, |random| match random.usize(..40) {
            rare @ 0..3 => extremes[rare],
            _ => random.i64(-2..=2).into(),
        })
    }

    fn index(&mut self, shape: &[i64], length: i64) -> Tensor {
        self.filled(shape, DType::I64, |random| match random.u8(..12) {
            0 => i64::MIN.into(),
            _ => random.i64(-1..length + 3).into(),
        })
    }

    fn arguments(&mut self, kernel: &str) -> Vec<Value> {
        let [outer, rows, depth, inner] = self.extents();
        let (indexed, shape) = ([outer, depth, inner], [outer, rows, inner]);
        let reduction = self.random.i64(1..=4).into();
        match kernel {
            "core::matmul" => {
                vec![self.data(&[outer, rows, depth]).into(), self.data(&indexed).into()]
            }
            "core::matmul_add" => {
                let [a, b] = [[outer, rows, depth], indexed].map(|shape| self.data(&shape));
                let out = self.data(&shape).duplicate().unwrap();
                let addends = [Value::None, out.clone().into(), self.data(&shape).into()];
                vec![a.into(), b.into(), self.random.choice(addends).unwrap(), out.into()]
            }
            "core::gather" => vec![self.data(&indexed).into(), self.index(&shape, depth).into()],
            "core::scatter" => {
                let target = self.data(&indexed).duplicate().unwrap();
                let (index, source) = (self.index(&shape, depth), self.data(&shape));
                vec![target.into(), index.into(), source.into(), reduction]
            }
            "core::scan" => vec![self.data(&indexed).into(), reduction],
            _ => vec![self.data(&[outer, depth]).into(), self.random.bool().into()],
        }
    }
}

/// The results of a call and its tensors afterwards, as text in which NaN equals NaN and -0 equals 0.
fn outcome(device: &Device, kernel: &str, seed: u64) -> String {
    let dtypes = [DType::F32, DType::I32, DType::BF16];
    let dtype = dtypes[seed as usize % if kernel.contains("matmul") { 3 } else { 2 }];
    let arguments = Draw { device, random: Rng::with_seed(seed), dtype }.arguments(kernel);
    let results = device.call(kernel, &arguments).unwrap();
    let tensors = results.iter().chain(&arguments).filter_map(Value::as_tensor);
    let numbers = |tensor: &Tensor| Vec::from_iter(read(tensor).into_iter().map(|it| it + 0.0));
    tensors.map(|it| format!("{:?} {:?} {:?}\n", it.shape(), it.dtype(), numbers(it))).collect()
}

#[test]
fn every_core_kernel_is_padded_and_cut_to_the_same_results() {
    let free = device("core");
    // With the argument and the dimension at which each axis can be constrained.
    let products = &[(1, 0), (0, 1), (1, 1), (1, -1)][..];
    let indexing = &[(1, 0), (0, 1), (1, 1), (0, -1)][..];
    let kernels = [
        ("core::matmul", products),
        ("core::matmul_add", products),
        ("core::gather", indexing),
        ("core::scatter", indexing),
        ("core::scan", &[(0, 0), (0, 1), (0, 2)]),
        ("core::sort", &[(0, 0), (0, 1)]),
    ];
    for (kernel, axes) in kernels {
        let mut composites = 0;
        for seed in 0..60 {
            let random = &mut Rng::with_seed(!seed);
            let integers = axes.iter().flat_map(|&(argument, dimension)| {
                let (multiple, least) = (random.i64(1..=3), random.i64(1..=2));
                let is_cut = random.u8(..3) == 0 && (kernel, dimension) != ("core::sort", 1);
                [argument, dimension, multiple, least, if is_cut { random.i64(3..=5) } else { 0 }]
            });
            let integers = Vec::from_iter(integers);
            let (_runtime, fitted) = constrained(kernel, &integers).unwrap();
            let (found, route) = Route::of(|| outcome(&fitted, kernel, seed));
            assert_eq!(found, outcome(&free, kernel, seed), "{kernel} {seed} {integers:?}");
            composites += usize::from(route == Route::Composite);
        }
        assert!(composites > 30, "{kernel} was fitted only {composites} times");
    }
}

#[test]
fn a_half_product_that_is_cut_is_still_rounded_once() {
    for kernel in ["core::matmul", "core::matmul_add"] {
        let (_runtime, device) = constrained(kernel, &[0, 2, 1, 1, 2]).unwrap();
        // 257 is no bf16, so each partial sum but the last would lose its 1.
        let a = crate::support::tensor(&device, DType::BF16, &[256.0, 1.0, 1.0, 0.0]);
        let (a, b) =
            (a.view(&[1, 1, 4]).unwrap(), Tensor::ones(&device, &[1, 4, 1], DType::BF16).unwrap());
        let out = Tensor::empty(&device, &[1, 1, 1], DType::BF16).unwrap();
        let all = [a.into(), b.into(), Value::None, out.clone().into()];
        let results =
            device.call(kernel, &all[..if kernel == "core::matmul" { 2 } else { 4 }]).unwrap();
        assert_eq!(read(results.first().and_then(Value::as_tensor).unwrap_or(&out)), [258.0]);
    }
}

#[test]
fn a_call_that_fits_is_one_launch_and_explain_says_why_another_is_not() {
    let (_runtime, device) = constrained("core::matmul", TILES).unwrap();
    let (a, b) = (counting(&device, &[1, 64, 128]), counting(&device, &[1, 128, 64]));
    let (_, route) = Route::of(|| device.call("core::matmul", &[a.into(), b.into()]).unwrap());
    assert_eq!((route, device.counters().launches), (Route::Native, 1));

    let text = device.explain(Operator::named("core::matmul").unwrap(), None).unwrap();
    assert!(text.contains(": composite"), "{text}");
    assert!(text.contains("needs dimension 1 of argument 0 to be a multiple of 64, not"), "{text}");
}

#[test]
fn a_call_that_cannot_be_fitted_leaves_before_anything_launches() {
    let (runtime, device) = constrained("core::sort", &[0, 1, 1, 1, 16]).unwrap();
    let keys =
        crate::support::tensor(&device, DType::F16, &Vec::from_iter((0..17).rev().map(f64::from)));
    let sort = || device.call("sort", &[keys.clone().into()]);
    let Error::Strict { reason, .. } = sort().unwrap_err() else {
        panic!("it is not strict mode's")
    };
    assert_eq!(
        reason,
        "its kernel core::sort needs dimension 1 of argument 0 to be at most 16, not 17"
    );
    assert_eq!(device.counters().launches, 0);

    runtime.set_strict(false);
    let sorted = read(sort().unwrap()[0].as_tensor().unwrap());
    assert_eq!(sorted, Vec::from_iter((0..17).map(f64::from)));
    assert_eq!((device.counters().launches, device.counters().host_trips), (0, 1));
}

#[test]
fn without_programs_to_pad_with_strict_mode_gives_both_reasons() {
    let (_runtime, device) = constrained("core::matmul", TILES).unwrap();
    device.disable_kernel("program", DType::ALL).unwrap();
    let a = counting(&device, &[1, 3, 3]);
    let error = device.call("core::matmul", &[a.clone().into(), a.into()]).unwrap_err().to_string();
    assert!(error.contains("a multiple of 64, not 3, and its programs lack"), "{error}");
}

#[test]
fn a_malformed_constraint_is_refused_with_its_cause() {
    let refused: [(&str, &[i64], &str); 9] = [
        ("core::matmul", &[0, 1, 64], "3 integers"),
        ("core::matmul", &[0, 1, 0, 1, 0], "a multiple below 1"),
        ("core::matmul", &[0, 1, 64, 1, 63], "allows no extent"),
        ("core::matmul", &[0, 99, 2, 1, 0], "a dimension that no tensor has"),
        ("core::matmul", &[0, 3, 2, 1, 0], "no such dimension"),
        ("core::matmul", &[0, 1, 1, 9, 0, 0, 1, 1, 1, 8], "its other constraints rule out"),
        ("core::matmul", &[0, 2, 1, 9, 0, 1, 1, 1, 1, 8], "on K"),
        ("core::matmul", &[2, 0, 2, 1, 0], "has 2 argument(s)"),
        ("core::sort", &[1, 0, 1, 1, 8], "descending is no tensor"),
    ];
    for (kernel, integers, cause) in refused {
        let Err(Error::NoDevice { reason, .. }) = constrained(kernel, integers) else {
            panic!("{integers:?} was taken")
        };
        assert!(reason.contains(kernel) && reason.contains(cause), "{reason}");
    }
}
