//! What ATen promises of a result beyond its values: its strides, the signs of its zeros, and that
//! making it takes little more memory than it does.

use opdock::{DType, Device, Tensor, Value};

use crate::support::{counting, device, floats, read};

fn call(device: &Device, name: &str, arguments: &[Value]) -> Tensor {
    device.call(name, arguments).unwrap()[0].tensors().next().unwrap().clone()
}

/// A tensor whose dimensions lie in memory in that order, the outermost first.
fn ordered(device: &Device, shape: &[i64], order: &[i64]) -> Value {
    let stored: Vec<i64> = order.iter().map(|&dim| shape[dim as usize]).collect();
    let place = |dim| order.iter().position(|&own| own == dim).unwrap() as i64;
    let places: Vec<i64> = (0..order.len() as i64).map(place).collect();
    counting(device, &stored).permute(&places).unwrap().into()
}

#[test]
fn pointwise_results_have_atens_strides() {
    let cpu = device("cpu");
    let (rows, columns) = (|| ordered(&cpu, &[3, 4], &[0, 1]), || ordered(&cpu, &[3, 4], &[1, 0]));
    let mask = call(&cpu, "gt.Scalar", &[columns(), 5.into()]);
    let calls: [(_, Vec<Value>, _); 8] = [
        ("sub.Tensor", vec![columns(), rows()], [1, 3]),
        ("rsub.Tensor", vec![columns(), rows()], [4, 1]),
        ("threshold_backward", vec![rows(), columns(), 0.into()], [1, 3]),
        ("leaky_relu_backward", vec![rows(), columns(), 0.1.into(), false.into()], [1, 3]),
        ("masked_fill.Scalar", vec![columns(), mask.into(), 1.into()], [4, 1]),
        ("pow.Tensor_Scalar", vec![columns(), 2.into()], [1, 3]),
        ("pow.Scalar", vec![2.into(), columns()], [4, 1]),
        ("_foreach_pow.ScalarAndTensor", vec![2.into(), [columns()].into()], [4, 1]),
    ];
    for (name, arguments, strides) in calls {
        assert_eq!(call(&cpu, name, &arguments).strides(), strides, "{name}");
    }
}

#[test]
fn other_results_have_atens_strides() {
    let cpu = device("cpu");
    let image = || ordered(&cpu, &[2, 3, 4, 4], &[0, 2, 3, 1]);
    let volume = || ordered(&cpu, &[2, 3, 4, 4, 4], &[0, 2, 3, 4, 1]);
    let heads = || ordered(&cpu, &[2, 3, 4, 5], &[0, 2, 1, 3]);
    let one_volume = ordered(&cpu, &[3, 4, 4, 4], &[1, 2, 3, 0]);
    let mask = Tensor::ones(&cpu, &[2], DType::Bool).unwrap();
    let calls: [(_, Vec<Value>, &[i64]); 8] = [
        ("stack", vec![[image(), image()].into()], &[96, 48, 1, 12, 3]),
        ("index.Tensor", vec![image(), [mask].into()], &[48, 1, 12, 3]),
        (
            "unique_consecutive",
            vec![image(), false.into(), false.into(), 1.into()],
            &[16, 32, 4, 1],
        ),
        ("reflection_pad3d", vec![image(), [0, 1, 0, 0, 0, 0].into()], &[60, 1, 15, 3]),
        ("avg_pool3d", vec![volume(), [2, 2, 2].into()], &[24, 8, 4, 2, 1]),
        ("_adaptive_avg_pool3d", vec![volume(), [2, 2, 2].into()], &[24, 8, 4, 2, 1]),
        ("max_pool3d_with_indices", vec![one_volume, [2, 2, 2].into()], &[1, 12, 6, 3]),
        ("scaled_dot_product_attention", vec![heads(), heads(), heads()], &[60, 5, 15, 1]),
    ];
    for (name, arguments, strides) in calls {
        assert_eq!(call(&cpu, name, &arguments).strides(), strides, "{name}");
    }
}

/// The values as text, in which the zeros differ.
fn signed(tensor: &Tensor) -> String {
    format!("{:?}", read(tensor))
}

#[test]
fn a_sum_of_negative_zeros_is_positive() {
    for device in ["reference", "cpu", "core"].map(device) {
        for length in [1, 5, 5000] {
            let zeros = Tensor::full(&device, &[length, 2], -0.0, DType::F32).unwrap();
            for zeros in [zeros.t().unwrap().contiguous().unwrap(), zeros.t().unwrap()] {
                let running = zeros.cumsum(1).unwrap().select(1, -1);
                for total in [zeros.sum(&[1], false), zeros.mean(&[1], false), running] {
                    assert_eq!(signed(&total.unwrap()), "[0.0, 0.0]", "{length} on {device}");
                }
            }
        }
    }
}

#[test]
fn a_floored_quotient_of_zero_keeps_its_sign() {
    for device in ["reference", "cpu", "core"].map(device) {
        let dividends = floats(&device, &[-0.0, 0.0, -0.0, -1.0, 1.0, -1.0, -1.0]);
        let divisors = floats(&device, &[1.0, -1.0, -1.0, -2.0, 2.0, f64::NEG_INFINITY, 2.0]);
        let quotients = call(&device, "floor_divide", &[dividends.into(), divisors.into()]);
        assert_eq!(signed(&quotients), "[-0.0, -0.0, 0.0, 0.0, 0.0, 0.0, -1.0]");
    }
}

#[test]
fn a_large_rearrangement_makes_no_index_of_its_own_size() {
    const SIDE: i64 = 3001;
    const LAST: i64 = SIDE - 1;
    let element = |row: i64, column: i64| ((row * 7 + column) % 251) as u8;
    let bytes: Vec<u8> = (0..SIDE * SIDE).map(|at| element(at / SIDE, at % SIDE)).collect();
    type Arguments = fn(Tensor, Tensor) -> Vec<Value>;
    /// The source's row and column for those of the result.
    type Origin = fn(i64, i64) -> (i64, i64);
    let calls: [(_, Arguments, Origin); 3] = [
        ("flip", |x, _| vec![x.into(), [0, 1].into()], |row, column| (LAST - row, LAST - column)),
        (
            "replication_pad2d",
            |x, _| vec![x.unsqueeze(0).unwrap().into(), [2, -2, 1, -1].into()],
            |row, column| ((row - 1).max(0), (column - 2).max(0)),
        ),
        (
            "index.Tensor",
            |x, back| vec![x.into(), [back.unsqueeze(1).unwrap(), back.neg().unwrap()].into()],
            |row, column| (LAST - row, (column + 1) % SIDE),
        ),
    ];
    for (name, arguments, origin) in calls {
        let cpu = device("cpu");
        let source = Tensor::from_slice(&cpu, &bytes, &[SIDE, SIDE]).unwrap();
        let backwards = Tensor::arange(&cpu, LAST, -1, -1, DType::I64).unwrap();
        let result = call(&cpu, name, &arguments(source, backwards));
        let expected = (0..SIDE * SIDE).map(|at| origin(at / SIDE, at % SIDE));
        let expected = expected.map(|(row, column)| element(row, column));
        assert!(result.to_bytes().unwrap().into_iter().eq(expected), "{name}");
        // The source and the result, and less than either for the blocks.
        let peak = cpu.counters().peak_bytes_in_use;
        assert!(peak < 3 * bytes.len(), "{name} took {peak} bytes");
    }
}
