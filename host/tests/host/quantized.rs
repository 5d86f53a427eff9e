//! Weights of 8 and 4 bits, on every route.

use opdock::quantized::QuantizedWeight;
use opdock::{DType, Result, Route, Tensor};

use crate::support::{counting, device, devices, floats, read, refused};

fn largest(tensor: Result<Tensor>) -> f64 {
    read(&tensor.unwrap()).into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap()
}

#[test]
fn the_packing_is_atens() -> Result<()> {
    for device in devices() {
        let codes = Tensor::full(&device, &[1, 16], 0x9F, DType::U8)?;
        let packed = device.call("_convert_weight_to_int4pack", &[codes.into(), 2.into()])?;
        let affine = floats(&device, &[2.0, 0.5]).view(&[1, 1, 2])?;
        let inputs = floats(&device, &[1.0, 100.0]).pad(&[0, 30], 0)?.unsqueeze(0)?;
        let arguments = [inputs.into(), packed[0].clone(), 32.into(), affine.into()];
        let product = device.call("_weight_int4pack_mm", &arguments)?;
        assert_eq!(read(product[0].as_tensor().unwrap()), [2.5 + 1450.0], "{device}");
    }
    Ok(())
}

#[test]
fn rounding_loses_at_most_half_a_step_and_keeps_flat_rows() -> Result<()> {
    let random = (Tensor::rand(&device("cpu"), &[4, 128], DType::F32)? * 2)?.sub(1)?;
    let weight = Tensor::cat(&[random.clone(), (&random * 0)?, (&random * 0)?.add(0.5)?], 0)?;
    for (rounded, step) in [
        (QuantizedWeight::int8(&weight)?, 1.0 / 127.0),
        (QuantizedWeight::int4(&weight, 64)?, 2.0 / 15.0),
    ] {
        let error = (rounded.dequantize() - &weight)?;
        assert!((step / 4.0..step / 2.0 + 1e-6).contains(&largest(error.i(..4))));
        assert!(largest(error.i(4..)) < 1e-7);
    }
    Ok(())
}

#[test]
fn the_steps_of_int4_reach_a_group_that_lies_far_from_zero() -> Result<()> {
    for device in devices() {
        let weight = (counting(&device, &[1, 32]) / 310)?.add(100.2)?;
        assert!(largest(QuantizedWeight::int4(&weight, 32)?.dequantize() - &weight) < 0.025);
        let flat = Tensor::full(&device, &[1, 32], 0.1, DType::F32)?;
        assert!(largest(QuantizedWeight::int4(&flat, 32)?.dequantize() - &flat) < 1e-6);
    }
    Ok(())
}

#[test]
fn a_very_deep_product_takes_many_inputs() -> Result<()> {
    let both = Tensor::ones(&device("cpu"), &[7, 140_000], DType::F32)?;
    let product = QuantizedWeight::int8(&(both.i(..2)? * 127)?)?.linear(&both.i(2..)?)?;
    assert!(largest(product.div(127)?.sub(140_000)) < 1.0);
    Ok(())
}

#[test]
fn a_product_is_that_of_the_decoded_weight() -> Result<()> {
    // Few inputs and many, with ragged blocks of outputs, and for int8 a ragged depth.
    let shapes = [
        [1, 203, 96],
        [3, 7, 160],
        [4, 97, 64],
        [70, 301, 160],
        [530, 9, 32],
        [2, 5, 37],
        [9, 5, 7],
        [0, 5, 32],
    ];
    for (name, route) in
        [("cpu", Route::Native), ("core", Route::Composite), ("minimal", Route::Host)]
    {
        for ([rows, outputs, depth], dtype) in
            shapes.into_iter().flat_map(|it| [(it, DType::F32), (it, DType::BF16)])
        {
            let draw = |shape: &[i64]| Tensor::randn(&device("cpu"), shape, dtype);
            let weight = draw(&[outputs, depth])?.to_device(&device(name))?;
            // Whole numbers that reach 127 in every run, which rounding to 8 bits leaves as they are.
            let input = (draw(&[1, rows, depth])? * 40)?.round()?.clamp(-127, 127)?;
            input.slice(2, 3, depth, 32)?.fill_(-127)?;
            let input = input.to_device(weight.device())?;
            let int4 = (depth % 32 == 0).then(|| QuantizedWeight::int4(&weight, 32));
            for rounded in int4.into_iter().chain([QuantizedWeight::int8(&weight)]) {
                let rounded = rounded?;
                let (product, taken) = Route::of(|| rounded.linear(&input).unwrap());
                assert_eq!(product.shape(), [1, rows, outputs]);
                if rows > 0 {
                    let expected = input.linear(&rounded.dequantize()?, None)?;
                    let tolerance = if dtype == DType::F32 { 1e-5 } else { 2e-2 };
                    assert!(largest(&product - &expected) < tolerance * largest(Ok(expected)));
                    assert_eq!(taken, route, "{name}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn w4a8_rounds_each_run_of_its_input_by_its_own_step() -> Result<()> {
    for device in devices() {
        // Each weight is (15 - 8) * 0.25 - 0.75, or 1.
        let codes = Tensor::full(&device, &[1, 32], 0xFF, DType::U8)?;
        let affine = floats(&device, &[0.25, -0.75]).view(&[1, 1, 2])?;
        for (first, second, expected) in [
            ([127.0, 2.5, 0.4], [-254.0, 7.0, 2.2], 129.0 - 244.0),
            ([0.0; 3], [127.0, 1.5, 0.0], 129.0),
            ([1.0, f64::INFINITY, 0.0], [0.0; 3], f64::NAN),
            ([0.0; 3], [1.0, f64::NAN, 0.0], f64::NAN),
        ] {
            let runs =
                floats(&device, &[first, second].concat()).view(&[2, 3])?.pad(&[0, 29], 0)?;
            for dtype in [DType::F32, DType::BF16] {
                let (inputs, affine) = (runs.view(&[1, 64])?, affine.to_dtype(dtype)?);
                let arguments = [inputs.into(), codes.clone().into(), 64.into(), affine.into()];
                let product = read(device.call("w4a8_mm", &arguments)?[0].as_tensor().unwrap())[0];
                assert_eq!(product.to_string(), expected.to_string(), "{device}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_misfit_is_refused_in_the_callers_terms() -> Result<()> {
    let weight = Tensor::ones(&device("cpu"), &[2, 96], DType::F32)?;
    refused(QuantizedWeight::int4(&weight, 64), &["group size is 64", "96"]);
    refused(QuantizedWeight::int4(&weight, 0), &["group size is 0"]);
    refused(QuantizedWeight::int8(&weight.i(0)?), &["matrix"]);
    refused(QuantizedWeight::int8(&weight)?.linear(&weight.t()?), &["last extent of 96"]);
    Ok(())
}
