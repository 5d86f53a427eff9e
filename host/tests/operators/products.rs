//! Products that keep their width, with `core::matmul_add` and without it.

use opdock::{DType, Device, Result, Tensor, Value, vmap};

use crate::calls::call;
use crate::support::{counting, read, refused, strict, tensor};

const KERNEL: &str = "core::matmul_add";

/// Each driver with the kernel, and then one without.
fn devices() -> [Device; 4] {
    let devices = ["reference", "cpu", "core", "core"].map(strict);
    devices[3].disable_kernel(KERNEL, DType::ALL).unwrap();
    devices
}

/// Each half type, with the least integer whose successor it cannot hold.
const HALVES: [(DType, f64); 2] = [(DType::F16, 2048.0), (DType::BF16, 256.0)];

fn matmul_add(a: &Tensor, b: &Tensor, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
    a.device().call(KERNEL, &[a.into(), b.into(), addend.into(), out.into()]).map(drop)
}

#[test]
fn half_products_round_once() -> Result<()> {
    for (device, (dtype, big)) in devices().iter().flat_map(|it| HALVES.map(|half| (it, half))) {
        // The product is `big + 1`, which rounds to `big`. So does the sum of that and 1.
        let (row, ones) = (tensor(device, dtype, &[big, 1.0]), tensor(device, dtype, &[1.0; 2]));
        let one = tensor(device, dtype, &[1.0]);
        let shaped = |it: &Tensor, shape: &[i64]| Value::from(it.view(shape).unwrap());
        let calls = [
            ("addmm", [(&one).into(), shaped(&row, &[1, 2]), shaped(&ones, &[2, 1])]),
            ("addmv", [(&one).into(), shaped(&row, &[1, 2]), (&ones).into()]),
            ("baddbmm", [(&one).into(), shaped(&row, &[1, 1, 2]), shaped(&ones, &[1, 2, 1])]),
            ("addbmm", [(&one).into(), shaped(&row, &[2, 1, 1]), shaped(&ones, &[2, 1, 1])]),
            ("linear", [(&row).into(), shaped(&ones, &[1, 2]), (&one).into()]),
            ("linear", [shaped(&row, &[1, 1, 2]), shaped(&ones, &[1, 2]), shaped(&one, &[1, 1])]),
            ("linear", [(&row).into(), (&ones).into(), shaped(&one, &[])]),
        ];
        for (name, arguments) in &calls {
            let sum = call(device, name, arguments)?.remove(0);
            assert_eq!((sum.dtype(), read(&sum)), (dtype, vec![big + 2.0]), "{name} on {device}");
        }
        for (beta, alpha, expected) in [(-big, 1.0, 1.0), (-2.0 * big, 2.0, 2.0)] {
            let scaled = [&calls[0].1[..], &[beta.into(), alpha.into()]].concat();
            assert_eq!(read(&call(device, "addmm", &scaled)?[0]), [expected], "{device}");
        }
    }
    Ok(())
}

#[test]
fn a_linear_layer_is_one_launch() -> Result<()> {
    for (device, dtype) in
        devices()[..3].iter().flat_map(|it| [(it, DType::F32), (it, DType::BF16)])
    {
        let operand = |shape| counting(device, shape).to_dtype(dtype);
        let (input, weight, bias) = (operand(&[2, 1, 3])?, operand(&[2, 3])?, operand(&[2])?);
        device.synchronize()?;
        let before = device.counters().launches;
        let output = input.linear(&weight, Some(&bias))?;
        device.synchronize()?;
        assert_eq!(device.counters().launches - before, 1, "{device} in {dtype}");
        assert_eq!(read(&output), [5.0, 15.0, 14.0, 51.0]);
    }
    Ok(())
}

#[test]
fn a_wide_strided_output_accumulates() -> Result<()> {
    for (device, (dtype, big)) in devices().iter().flat_map(|it| HALVES.map(|half| (it, half))) {
        let a = tensor(device, dtype, &[big, 1.0, 0.0, 1.0]).view(&[1, 2, 2])?;
        let b = tensor(device, dtype, &[1.0, 0.0, 1.0, 2.0]).view(&[1, 2, 2])?;
        let whole = Tensor::full(device, &[1, 2, 3], f64::NAN, DType::F32)?;
        let out = whole.narrow(2, 1, 2)?.transpose(1, 2)?;
        matmul_add(&a, &b, None, &out)?;
        matmul_add(&a, &b, Some(&out), &out)?;
        assert_eq!(read(&out), [2.0 * big + 2.0, 4.0, 2.0, 4.0], "{device}");
        assert!(read(&whole.select(2, 0)?).iter().all(|it| it.is_nan()));
    }
    Ok(())
}

#[test]
fn operands_are_read_before_out_is_written() -> Result<()> {
    for device in devices() {
        let x = counting(&device, &[1, 2, 2]);
        matmul_add(&x, &x, Some(&x.transpose(1, 2)?), &x)?;
        assert_eq!(read(&x), [2.0, 5.0, 7.0, 14.0], "{device}");
    }
    Ok(())
}

#[test]
fn a_large_weight_is_not_widened_whole() -> Result<()> {
    let device = strict("cpu");
    _ = device.disable_kernel(KERNEL, DType::ALL);
    let (features, inner) = (4100, 4096);
    let weight = Tensor::ones(&device, &[features, inner], DType::BF16)?;
    let input = Tensor::full(&device, &[1, inner], 1.0 / inner as f64, DType::BF16)?;
    let bias = counting(&device, &[features]).to_dtype(DType::BF16)?;
    device.synchronize()?;
    let before = device.counters().bytes_in_use;
    let output = input.linear(&weight, Some(&bias))?;
    assert_eq!(read(&output), read(&bias.add(1)?));
    assert!(device.counters().peak_bytes_in_use - before < 40 << 20);
    Ok(())
}

#[test]
fn a_batch_of_weights_is_one_product() -> Result<()> {
    let device = strict("core");
    let (input, bias) = (counting(&device, &[1, 2]), counting(&device, &[1]).add(1)?);
    let weights = counting(&device, &[3, 1, 2]);
    device.synchronize()?;
    let before = device.counters().launches;
    let [outputs] = vmap([(&weights, 0)], [0], |[it]| Ok([input.linear(&it, Some(&bias))?]))?;
    device.synchronize()?;
    assert_eq!(device.counters().launches - before, 1);
    assert_eq!(read(&outputs), [2.0, 4.0, 6.0]);
    Ok(())
}

#[test]
fn operands_that_do_not_fit_are_refused() -> Result<()> {
    let device = strict("core");
    let (x, out) = (counting(&device, &[1, 2, 2]), counting(&device, &[1, 2, 2]));
    refused(matmul_add(&x, &x.narrow(1, 0, 1)?, None, &out), &["cannot multiply"]);
    refused(matmul_add(&x, &x, Some(&x.to_dtype(DType::F16)?), &out), &["addend", "f16"]);
    refused(matmul_add(&x, &x, None, &out.narrow(2, 0, 1)?), &["out", "[1, 2, 2]"]);
    refused(matmul_add(&x, &x, None, &out.narrow(2, 0, 1)?.expand(&[1, 2, 2])?), &["overlaps"]);
    Ok(())
}
