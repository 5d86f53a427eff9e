//! Row programs, whole and cut, and the operators that are made of them.

use opdock::program::{Builder, Reduction};
use opdock::{DType, Device, Result, Tensor, vmap};

use crate::support::{close, counting, device, devices, read, refused};

/// More than a row of the example `core` may have.
const LONG: i64 = 70_000;

fn launches<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> u64 {
    let before = device.counters().launches;
    let _results = work().unwrap();
    device.counters().launches - before
}

/// Each element over its row's greatest, less the mean of those; and that mean.
fn centered(x: &Tensor, dims: &[i64], count: f64) -> Result<[Tensor; 2]> {
    let p = Builder::new(x.device());
    let x = p.load(x);
    let scaled = x / x.over_row(Reduction::Max);
    let mean = scaled.over_row(Reduction::Sum) / count;
    p.map_rows(dims, [(scaled - mean, DType::F32), (mean, DType::F64)])
}

#[test]
fn every_route_gives_values_for_elements_and_for_rows() -> Result<()> {
    for device in devices() {
        let x = counting(&device, &[2, 2]).add(1)?;
        let [values, means] = centered(&x, &[0], 2.0)?;
        assert!(close(&read(&values), &[-1.0 / 3.0, -0.25, 1.0 / 3.0, 0.25], 1e-6), "{device}");
        assert!(close(&read(&means), &[2.0 / 3.0, 0.75], 1e-6), "{device}");
        assert_eq!(means.shape(), [1, 2]);
    }
    Ok(())
}

/// The CPU driver has a routine of its own for a plain softmax, and keeps other programs' shared
/// values in their output.
#[test]
fn programs_that_resemble_a_softmax_equal_the_references() -> Result<()> {
    let on = |name, kind, length: i64| -> Result<Vec<f64>> {
        let x = counting(&device(name), &[70, length + 3]).sin()?.mul(9)?;
        x.select(0, 1)?.narrow(0, 5, 1)?.fill_(f64::NAN)?;
        x.select(0, 2)?.narrow(0, 9, 20)?.fill_(f64::NEG_INFINITY)?;
        x.device().synchronize()?;
        let (x, p) = (x.narrow(1, 2, length)?, Builder::new(x.device()));
        let loaded = p.load(&x);
        let shift = if kind == 2 { Reduction::Min } else { Reduction::Max };
        let weight = (loaded - loaded.over_row(shift)).exp();
        let share = weight * (3.0 / weight.over_row(Reduction::Sum));
        let value = if kind == 3 { share + weight } else { share };
        let target =
            if kind == 1 { x.clone() } else { Tensor::empty(x.device(), x.shape(), DType::F32)? };
        p.store_rows(&[1], &[(value, &target)])?;
        Ok(read(&target).into_iter().map(|it| if it.is_nan() { -1.0 } else { it }).collect())
    };
    for (kind, length) in (0..4).flat_map(|kind| [40, 131, 1024, 4100].map(|it| (kind, it))) {
        let (actual, expected) = (on("cpu", kind, length)?, on("reference", kind, length)?);
        assert!(close(&actual, &expected, 1e-4), "kind {kind}, rows of {length}");
    }
    Ok(())
}

#[test]
fn a_long_sum_takes_each_element_once() -> Result<()> {
    let device = device("cpu");
    for length in [2047_i64, 2048, 8192 * 5, 8192 * 5 + 1, 1_000_003] {
        let x = Tensor::arange(&device, 0, length, 1, DType::I64)?;
        device.synchronize()?;
        let total = (length * (length - 1) / 2) as f64;
        assert_eq!(read(&x.sum(&[0], false)?), [total]);
        let doubled = x.mul(2)?.sum(&[0], false)?;
        assert_eq!(read(&doubled), [2.0 * total]);
    }
    Ok(())
}

#[test]
fn a_row_that_is_too_long_is_cut() -> Result<()> {
    let device = device("core");
    let x = counting(&device, &[2, LONG]);
    let mut results = None;
    assert!(launches(&device, || centered(&x, &[1], LONG as f64).map(|it| results = Some(it))) > 2);
    let [values, means] = results.unwrap();
    assert!(close(&read(&means), &[0.5, 0.75], 1e-5));
    assert!(close(&[read(&values)[LONG as usize - 1]], &[0.5], 1e-5));
    Ok(())
}

#[test]
fn targets_may_be_inputs_whether_or_not_rows_are_cut() -> Result<()> {
    for (device, length) in devices().into_iter().map(|it| (it, 3)).chain([(device("core"), LONG)])
    {
        let x = Tensor::ones(&device, &[2, length], DType::F32)?;
        let state = counting(&device, &[2, 1]).add(2)?;
        let p = Builder::new(&device);
        let (old, loaded) = (p.load(&state), p.load(&x));
        let total = loaded.over_row(Reduction::Sum);
        p.store_rows(&[1], &[(old + total, &state), (loaded * old - total, &x)])?;
        let length = length as f64;
        assert_eq!(read(&state), [2.0 + length, 3.0 + length], "{device}");
        assert_eq!(read(&x.select(1, -1)?), [2.0 - length, 3.0 - length], "{device}");
    }
    Ok(())
}

#[test]
fn rows_of_one_element_or_none_and_flags_reduce() -> Result<()> {
    let device = device("cpu");
    for (length, sum, all) in [(0, 0.0, 1.0), (1, 2.0, 0.0)] {
        let p = Builder::new(&device);
        let x = p.load(&Tensor::full(&device, &[2, length], 2, DType::F32)?);
        let (total, large) = (x.over_row(Reduction::Sum), x.gt(5).over_row(Reduction::Min));
        let values = [(x - total, DType::F32), (total, DType::F32), (large, DType::Bool)];
        let [rest, totals, flags] = p.map_rows(&[1], values)?;
        assert_eq!(
            (rest.shape(), read(&totals), read(&flags)),
            (&[2, length][..], vec![sum; 2], vec![all; 2])
        );
    }
    Ok(())
}

#[test]
fn a_row_program_runs_under_vmap() -> Result<()> {
    let x = counting(&device("cpu"), &[3, 2]).add(1)?;
    let [mapped, _] = vmap([(&x, 0)], [0, 0], |[row]| centered(&row, &[0], 2.0))?;
    assert_eq!(read(&mapped), read(&centered(&x, &[1], 2.0)?[0]));
    Ok(())
}

#[test]
fn a_misused_reduction_is_refused() {
    let device = device("cpu");
    let (p, x) = (Builder::new(&device), counting(&device, &[2, 3]));
    let (element, total) = (p.load(&x), p.load(&x).over_row(Reduction::Sum));
    refused(p.map(total, DType::F32), &["map_rows"]);
    refused(p.reduce(Reduction::Max, total, &[0], false, DType::F32), &["malformed"]);
    refused(p.map_rows(&[1], [(element, DType::F32)]), &["over_row"]);
    refused(p.map_rows(&[2], [(total, DType::F32)]), &["dim 2"]);
    refused(p.store_rows(&[1], &[(total, &x)]), &["[2, 1]"]);
}

#[test]
fn long_rows_far_from_zero_keep_their_variance() -> Result<()> {
    // The rows rise, so that their first elements are a poor sample of the mean.
    let x = counting(&device("core"), &[1, LONG]).div(LONG)?.add(100)?;
    let normalized = read(&x.layer_norm(&[LONG], None, None, 0.0)?);
    let edge = 3.0_f64.sqrt();
    assert!(close(&[normalized[0], normalized[LONG as usize - 1]], &[-edge, edge], 1e-4));
    Ok(())
}

#[test]
fn rms_norm_and_its_gradients_are_pytorchs() -> Result<()> {
    let device = device("cpu");
    let (x, weight) = (counting(&device, &[2, 2]), counting(&device, &[2]).add(1)?);
    let arguments = [x.clone().into(), [2].into(), weight.clone().into(), 0.5.into()];
    let forward = device.call("_fused_rms_norm", &arguments)?;
    let output = read(&x.rms_norm(&[2], Some(&weight), 0.5)?);
    assert!(close(&output, &[0.0, 2.0, 0.755_929, 2.267_787], 1e-6), "{output:?}");

    let grad = Tensor::ones(&device, &[2, 2], DType::F32)?;
    let [x, shape, weight, _] = arguments;
    let arguments = [grad.into(), x, shape, forward[1].clone(), weight, [true, true].into()];
    let gradients = device.call("_fused_rms_norm_backward", &arguments)?;
    let [of_input, of_weight] = [0, 1].map(|at| read(gradients[at].as_tensor().unwrap()));
    assert!(close(&of_input, &[1.0, 1.0, -0.053_995, 0.107_990], 1e-5), "{of_input:?}");
    assert!(close(&of_weight, &[0.755_929, 2.133_893], 1e-6), "{of_weight:?}");
    Ok(())
}
