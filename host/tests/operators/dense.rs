//! Reductions, matrix products, distances, ranges, joins and padding.

use opdock::{DType, Result, Tensor, Value};

use crate::calls::{self, devices};
use crate::support::{close, counting, floats, read, refused, strict, tensor};

const NAN: f64 = f64::NAN;

/// The first result of an operator whose first argument is a tensor.
fn call(name: &str, first: &Tensor, rest: &[Value]) -> Result<Tensor> {
    Ok(calls::call(first.device(), name, &[&[first.into()], rest].concat())?.remove(0))
}

#[track_caller]
fn assert_tensor(got: Result<Tensor>, shape: &[i64], values: &[f64]) {
    let got = got.unwrap();
    assert_eq!((got.shape(), &read(&got)[..]), (shape, values), "{got:?}");
}

#[test]
fn reductions_follow_their_dims() -> Result<()> {
    for device in devices() {
        let x = counting(&device, &[3, 2]).t()?;
        assert_tensor(x.sum(&[], false), &[], &[15.0]);
        assert_tensor(x.sum(&[-1], true), &[2, 1], &[6.0, 9.0]);
        assert_tensor(x.mean(&[0], false), &[3], &[0.5, 2.5, 4.5]);
        assert_tensor(x.amax(&[1, 0], true), &[1, 1], &[5.0]);
        assert_tensor(call("prod.dim_int", &x, &[1.into()]), &[2], &[0.0, 15.0]);
        assert_tensor(call("all.dim", &x, &[1.into()]), &[2], &[0.0, 1.0]);
        let none = Value::List(vec![]);
        assert_tensor(call("any.dims", &x, &[none]), &[2, 3], &[0.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
        refused(x.sum(&[0, -2], false), &["sum", "twice"]);
        refused(x.argmax(2, false), &["argmax", "dim 2"]);
    }
    Ok(())
}

#[test]
fn empty_reductions_give_an_identity_or_are_refused() -> Result<()> {
    for device in devices() {
        let x = Tensor::empty(&device, &[2, 0], DType::F32)?;
        assert_tensor(x.sum(&[1], false), &[2], &[0.0, 0.0]);
        assert_tensor(call("prod", &x, &[]), &[], &[1.0]);
        assert_tensor(call("all", &x.to_dtype(DType::U8)?, &[]), &[], &[1.0]);
        assert_tensor(x.amax(&[0], false), &[0], &[]);
        assert!(x.mean(&[], false)?.item()?.to_f64().is_nan());
        refused(x.amin(&[1], false), &["amin", "self", "empty"]);
        refused(call("linalg_vector_norm", &x, &[(-1).into()]), &["self", "order -1"]);
    }
    Ok(())
}

#[test]
fn narrow_dtypes_accumulate_widely() -> Result<()> {
    for device in devices() {
        let full = |value, dtype| Tensor::full(&device, &[4096], value, dtype);
        assert_tensor(full(1, DType::F16)?.sum(&[], false), &[], &[4096.0]);
        assert_tensor(full(100, DType::F16)?.mean(&[], false), &[], &[100.0]);
        assert_tensor(call("linalg_vector_norm", &full(512, DType::F16)?, &[]), &[], &[32768.0]);
        assert_tensor(full(255, DType::U8)?.sum(&[], false), &[], &[1_044_480.0]);
    }
    Ok(())
}

#[test]
fn variance_neither_cancels_nor_overflows() -> Result<()> {
    for device in devices() {
        let variance = |values: &[f64]| call("var.correction", &floats(&device, values), &[]);
        assert_tensor(variance(&[16e6 + 1.0, 16e6 + 2.0, 16e6 + 3.0]), &[], &[1.0]);
        assert_tensor(variance(&[3e38; 100]), &[], &[0.0]);
        assert_tensor(variance(&[3e38, -3e38]), &[], &[f64::INFINITY]);
        assert!(close(&read(&variance(&[1e19, -1e19].repeat(50))?), &[1e40 / 99.0], 1e-5));
        assert!(read(&variance(&[1.0])?)[0].is_nan());
    }
    Ok(())
}

#[test]
fn the_first_extreme_wins_and_nan_beats_all() -> Result<()> {
    for device in devices() {
        let x = floats(&device, &[1.0, 7.0, 7.0, 1.0, 9.0, NAN, 0.0, NAN]).view(&[2, 4])?;
        assert_tensor(x.argmax(1, false), &[2], &[1.0, 1.0]);
        assert_tensor(x.argmin(1, true), &[2, 1], &[0.0, 1.0]);
        assert_tensor(call("argmax", &x.t()?, &[]), &[], &[3.0]);
    }
    Ok(())
}

#[test]
fn matmul_broadcasts_and_drops_a_vectors_dimension() -> Result<()> {
    let cases: [([&[i64]; 3], &[f64]); 6] = [
        ([&[3], &[3], &[]], &[5.0]),
        ([&[2, 3], &[3], &[2]], &[5.0, 14.0]),
        ([&[2], &[2, 2, 1], &[2, 1]], &[1.0, 3.0]),
        ([&[2, 1, 2], &[2, 2], &[2, 1, 2]], &[2.0, 3.0, 6.0, 11.0]),
        ([&[2, 1, 1, 2], &[2, 2, 1], &[2, 2, 1, 1]], &[1.0, 3.0, 3.0, 13.0]),
        ([&[2, 0], &[0, 1], &[2, 1]], &[0.0, 0.0]),
    ];
    for device in devices() {
        for ([a, b, shape], values) in cases {
            assert_tensor(counting(&device, a).matmul(&counting(&device, b)), shape, values);
        }
        let (x, bias) = (counting(&device, &[2, 1, 3]), floats(&device, &[100.0, 200.0]));
        let linear = x.linear(&counting(&device, &[2, 3]), Some(&bias));
        assert_tensor(linear, &[2, 1, 2], &[105.0, 214.0, 114.0, 250.0]);
        refused(x.matmul(&bias), &["matmul", "self", "other", "[2, 1, 3]"]);
    }
    Ok(())
}

#[test]
fn addmm_scales_before_it_rounds_and_skips_an_unused_addend() -> Result<()> {
    for device in devices() {
        let matrix = |dtype, value| tensor(&device, dtype, &[value]).view(&[1, 1]);
        let (nan, a) = (matrix(DType::F16, NAN)?, Value::from(matrix(DType::F16, 512.0)?));
        let scaled = call("addmm", &nan, &[a.clone(), a, 0.into(), 0.125.into()]);
        assert_tensor(scaled, &[1, 1], &[32768.0]);
        let byte = matrix(DType::U8, 1.0)?;
        let overflowing = [(&byte).into(), (&byte).into(), 300.into()];
        refused(call("addmm", &byte, &overflowing), &["beta", "300"]);
    }
    Ok(())
}

#[test]
fn sums_products_and_long_joins_are_one_launch() -> Result<()> {
    let device = strict("cpu");
    let (x, columns) = (counting(&device, &[64, 64]), vec![counting(&device, &[64, 1]); 200]);
    let calls: [&dyn Fn() -> Result<Tensor>; 4] =
        [&|| x.sum(&[], false), &|| x.matmul(&x.t()?), &|| Tensor::cat(&columns, 1), &|| {
            Tensor::stack(&columns, 2)
        }];
    for call in calls {
        let before = device.counters().launches;
        let _result = call()?;
        assert_eq!(device.counters().launches - before, 1);
    }
    Ok(())
}

#[test]
fn arange_is_exact_in_integers_and_accurate_near_zero() -> Result<()> {
    for device in devices() {
        let high = Tensor::arange(&device, i64::MAX, i64::MAX - 5, -2, DType::I64)?;
        assert_eq!(high.to_vec::<i64>()?, [i64::MAX, i64::MAX - 2, i64::MAX - 4]);
        let crossing = read(&Tensor::arange(&device, -1000.0, 0.25, 0.1, DType::F32)?);
        assert!(close(&crossing[9999..], &[-0.1, 0.0, 0.1, 0.2], 1e-6));
        refused(Tensor::arange(&device, 0, 3, -1, DType::I64), &["arange", "step -1"]);
        refused(Tensor::arange(&device, 0.0, 1.0, 1e-300, DType::F32), &["overflows"]);
    }
    Ok(())
}

#[test]
fn joins_promote_and_keep_their_order() -> Result<()> {
    for device in devices() {
        let bytes = tensor(&device, DType::U8, &[200.0, 7.0]).view(&[2, 1])?;
        let parts = [bytes.clone(), floats(&device, &[]), counting(&device, &[2, 2]), bytes];
        let joined = [200.0, 0.0, 1.0, 200.0, 7.0, 2.0, 3.0, 7.0];
        assert_tensor(Tensor::cat(&parts, -1), &[2, 4], &joined);
        refused(Tensor::cat(&parts, 0), &["cat", "entry 2"]);
        refused(Tensor::stack(&[], 0), &["stack", "empty"]);

        let pair = counting(&device, &[2]);
        assert_tensor(
            Tensor::stack(&[pair.clone(), pair.add(5)?], 1),
            &[2, 2],
            &[0.0, 5.0, 1.0, 6.0],
        );
        assert_tensor(call("repeat", &pair, &[[2, 2].into()]), &[2, 4], &[0.0, 1.0].repeat(4));
        let slice = [pair.into(), 0.into(), 1.into(), Value::None, 2.into()];
        let sliced = call("slice_scatter", &floats(&device, &[9.0; 4]), &slice);
        assert_tensor(sliced, &[4], &[9.0, 0.0, 9.0, 1.0]);
    }
    Ok(())
}

#[test]
fn flips_triangles_and_pads_choose_by_coordinates() -> Result<()> {
    let cases: [(&str, Value, &[i64], &[f64]); 7] = [
        ("flip", [0].into(), &[1, 2, 3], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]),
        ("flip", [-1].into(), &[1, 2, 3], &[2.0, 1.0, 0.0, 5.0, 4.0, 3.0]),
        ("tril", 0.into(), &[1, 2, 3], &[0.0, 0.0, 0.0, 3.0, 4.0, 0.0]),
        ("triu", i64::MIN.into(), &[1, 2, 3], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]),
        ("constant_pad_nd", [-2, 1].into(), &[1, 2, 2], &[2.0, 0.0, 5.0, 0.0]),
        ("reflection_pad2d", [2, -1, -1, 0].into(), &[1, 1, 4], &[5.0, 4.0, 3.0, 4.0]),
        ("replication_pad2d", [-2, 1, 1, 0].into(), &[1, 3, 2], &[2.0, 2.0, 2.0, 2.0, 5.0, 5.0]),
    ];
    for device in devices() {
        let x = counting(&device, &[1, 2, 3]);
        let by_columns = x.transpose(1, 2)?.contiguous()?.transpose(1, 2)?;
        for (name, argument, shape, values) in &cases {
            for x in [&x, &by_columns] {
                assert_tensor(call(name, x, std::slice::from_ref(argument)), shape, values);
            }
        }
        refused(call("reflection_pad1d", &x, &[[3, 0].into()]), &["padding", "less than"]);
        refused(call("constant_pad_nd", &x, &[[i64::MIN, i64::MIN].into()]), &["crops"]);
    }
    Ok(())
}

#[test]
fn distances_stay_accurate_far_from_the_origin() -> Result<()> {
    for device in devices() {
        let points = floats(&device, &[0.0, 0.0, 3.0, 4.0, 3.0, 0.0]).add(1e6)?.view(&[3, 2])?;
        assert_tensor(call("_pdist_forward", &points, &[]), &[3], &[5.0, 3.0, 4.0]);
        let to_first = [points.narrow(0, 0, 1)?.into(), 1.0.into()];
        assert_tensor(call("_cdist_forward", &points, &to_first), &[3, 1], &[0.0, 7.0, 3.0]);
    }
    Ok(())
}
