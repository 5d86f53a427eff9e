//! Results, against the reference device. Values are small integers, whose sums are exact.

use opdock::optim::AdamW;
use opdock::{DType, Device, Runtime, Scalar, Tensor, Value, foreach};

use crate::machine::{DOUBLE, Machine, calls, fail_next_cublas_start};
use crate::{gpu, matmul, runtime, vector};

type Strides = [i64; 3];

/// Checks a product of views of `[2, rows, inner]` and `[2, inner, columns]`, at odd offsets.
#[track_caller]
fn check_product(gpu: &Device, dtype: DType, sizes: [i64; 3], left: Strides, right: Strides) {
    let [rows, inner, columns] = sizes;
    let numbers: Vec<Scalar> = (0..200_i64).map(|n| (n * n % 13 - 6).into()).collect();
    let [actual, expected] = [gpu, &Runtime::new().device("reference").unwrap()].map(|device| {
        let storage = Tensor::from_scalars(device, &numbers, &[200], dtype).unwrap();
        let left = storage.as_strided(&[2, rows, inner], &left, 1).unwrap();
        let right = storage.as_strided(&[2, inner, columns], &right, 7).unwrap();
        matmul(&left, &right).unwrap().to_scalars().unwrap()
    });
    assert_eq!(actual, expected, "{dtype} {sizes:?} by {left:?} and {right:?}");
}

#[test]
fn cublas_reads_every_layout_that_it_is_given() {
    DOUBLE.run(|| {
        let (device, mut products) = (gpu(), 0);
        // By rows and by columns, dense, padded, and shared by the batch.
        let layouts =
            |r: i64, c: i64| [[r * c, c, 1], [r * c, 1, r], [61, c + 2, 1], [0, 1, r + 3]];
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            for sizes @ [rows, inner, columns] in [[3, 4, 5], [1, 4, 5], [3, 1, 5], [3, 4, 1]] {
                for left in layouts(rows, inner) {
                    for right in layouts(inner, columns) {
                        check_product(&device, dtype, sizes, left, right);
                        products += 1;
                    }
                }
            }
        }
        assert_eq!(calls(c"cublasGemmStridedBatchedEx"), products);
        assert_eq!([calls(c"cublasCreate_v2"), calls(c"cuLaunchKernel")], [1, 0]);
    });
}

#[test]
#[ignore = "needs g++"]
fn the_tiles_take_what_cublas_cannot() {
    DOUBLE.run(|| {
        let device = gpu();
        check_product(&device, DType::F32, [3, 4, 5], [12, 0, 1], [20, 5, 1]);
        check_product(&device, DType::F32, [3, 4, 5], [12, 4, 1], [40, 10, 2]);
        check_product(&device, DType::I64, [3, 4, 5], [12, 4, 1], [20, 5, 1]);
        assert_eq!([calls(c"cublasGemmStridedBatchedEx"), calls(c"cuLaunchKernel")], [0, 3]);
    });
}

#[test]
#[ignore = "needs g++"]
fn cublas_is_tried_again_after_it_fails_to_start() {
    DOUBLE.run(|| {
        let device = gpu();
        fail_next_cublas_start();
        for products in [0, 1] {
            check_product(&device, DType::F32, [3, 4, 5], [12, 4, 1], [20, 5, 1]);
            assert_eq!(calls(c"cublasGemmStridedBatchedEx"), products);
        }
    });
}

#[test]
#[ignore = "needs g++"]
fn cublas_keeps_a_products_width_with_any_addend_and_output() {
    use DType::{BF16, F32};
    DOUBLE.run(|| {
        let device = gpu();
        // The dtypes of the addend and of `out`, the strides of `out`, and the kernels beside cuBLAS.
        let table = [
            (None, F32, [9, 3, 1], 0),
            (Some(BF16), BF16, [20, 5, 1], 1),
            (Some(BF16), F32, [9, 1, 3], 1),
            (Some(F32), BF16, [9, 3, 1], 1),
            (None, BF16, [18, 6, 2], 1),
        ];
        for case @ (addend, dtype, strides, kernels) in table {
            let counts = || [c"cublasGemmStridedBatchedEx", c"cuLaunchKernel"].map(calls);
            let before = counts();
            let [actual, expected] =
                [&device, &Runtime::new().device("reference").unwrap()].map(|it| {
                    let numbers = |shape: &[i64], dtype, first: i64| {
                        let all = Vec::from_iter(
                            (first..)
                                .take(shape.iter().product::<i64>() as usize)
                                .map(Scalar::from),
                        );
                        Tensor::from_scalars(it, &all, shape, dtype).unwrap()
                    };
                    // The sums have more digits than bf16, and the addend cancels most of them.
                    let (factor, storage) =
                        (numbers(&[2, 3, 3], BF16, 15), numbers(&[40], dtype, 0));
                    let addend =
                        addend.map(|dtype| numbers(&[3], dtype, -900).expand(&[2, 3, 3]).unwrap());
                    let out = storage.as_strided(&[2, 3, 3], &strides, 0).unwrap();
                    let arguments = [
                        (&factor).into(),
                        factor.into(),
                        addend.map_or(Value::None, Value::from),
                        out.into(),
                    ];
                    it.call("core::matmul_add", &arguments).unwrap();
                    storage.to_scalars().unwrap()
                });
            assert_eq!(actual, expected, "{case:?}");
            assert_eq!(counts(), [before[0] + 1, before[1] + kernels], "{case:?}");
        }
    });
}

#[test]
#[ignore = "needs g++"]
fn a_list_of_any_length_is_one_launch_that_does_not_wait() {
    DOUBLE.run(|| {
        let device = gpu();
        // The table goes from the parameters to the ring, and then outgrows its room on the GPU.
        for (length, tables) in [(1, 0), (4, 0), (9, 2), (300, 2), (9000, 2)] {
            let tensors: Vec<_> = (0..length).map(|n| vector(&device, &[n as f32, 1.0])).collect();
            device.synchronize().unwrap();
            let counts =
                || [c"cuLaunchKernel", c"cuMemcpyHtoDAsync_v2", c"cuStreamSynchronize"].map(calls);
            let before = counts();
            foreach::mul_(&tensors, 2).unwrap();
            foreach::add_(&tensors, 3).unwrap();
            device.synchronize().unwrap();
            let used = [0, 1, 2].map(|n| counts()[n] - before[n]);
            assert_eq!(used, [2, tables, 1], "{length} tensors");
            for (n, tensor) in tensors.iter().enumerate() {
                assert_eq!(tensor.to_vec::<f32>().unwrap(), [2.0 * n as f32 + 3.0, 5.0]);
            }
        }
    });
}

#[test]
#[ignore = "needs g++"]
fn fused_adamw_spans_allocations_and_a_second_opening_compiles_nothing() {
    // The second GPU is newer than NVRTC, and gets PTX.
    for (machine, image) in
        [(DOUBLE, c"nvrtcGetCUBIN"), (Machine { gpus: "130", ..DOUBLE }, c"nvrtcGetPTX")]
    {
        machine.run(|| {
            let (cache, mut compiled) = (tempfile::tempdir().unwrap(), None);
            for _ in 0..2 {
                let device = runtime(Runtime::builder().cache_folder(cache.path())).device("cuda");
                let device = device.unwrap();
                // This variant compiles each program at once, so no count depends on a thread's speed.
                opdock::internal::testing::choose_variant(&device, "program", 2);
                let ones = || [3, 1025, (1 << 20) + 1].map(|n| vector(&device, &vec![1.0; n]));
                let (params, grads) = (ones(), ones());
                let mut optimizer = AdamW::new(&params).unwrap();
                device.synchronize().unwrap();
                let before = calls(c"cuLaunchKernel");
                optimizer.learning_rate(0.25).weight_decay(0.0).step(&grads).unwrap();
                // A first step moves by the learning rate.
                for param in &params {
                    assert!(param.to_vec::<f32>().unwrap().iter().all(|x| (x - 0.75).abs() < 1e-6));
                }
                // One for the step counts, and one for the step.
                assert_eq!(calls(c"cuLaunchKernel") - before, 2);
                assert_eq!(*compiled.get_or_insert(calls(image)), calls(c"nvrtcCompileProgram"));
            }
        });
    }
}

#[test]
#[ignore = "needs g++"]
fn a_scattered_sum_keeps_subnormals() {
    DOUBLE.run(|| {
        let device = gpu();
        let (tiny, least_normal) = (f32::from_bits(1), f32::MIN_POSITIVE);
        let target = vector(&device, &[0.0, tiny, least_normal + tiny, tiny]);
        let source = vector(&device, &[tiny, tiny, 0.0, -least_normal, 1.0]);
        let index = Tensor::from_slice(&device, &[0_i64, 0, 1, 2, 3], &[5]).unwrap();
        let column = |tensor: &Tensor| Value::from(tensor.view(&[1, -1, 1]).unwrap());
        let sum = opdock_plugin::abi::OPDOCK_REDUCTION_SUM;
        let arguments = [column(&target), column(&index), column(&source), i64::from(sum).into()];
        device.call("core::scatter", &arguments).unwrap();
        assert_eq!(target.to_vec::<f32>().unwrap(), [2.0 * tiny, tiny, tiny, 1.0]);
    });
}
