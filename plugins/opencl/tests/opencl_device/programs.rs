use opdock::DType::{self, *};
use opdock::program::{Builder, Reduction, Type};
use opdock::{Tensor, Value, foreach};

use crate::{call, drawn, each_variant, printed, small};

const PROGRAMS: &str = "program";

#[test]
#[ignore = "needs OpenCL"]
fn a_map_writes_its_view_and_nothing_else() {
    // The shape, the offset and strides of the target, and the strides of the source.
    type Case = (&'static [i64], i64, &'static [i64], &'static [i64]);
    let cases: [Case; 10] = [
        (&[1], 3, &[1], &[1]),
        (&[257], 0, &[1], &[1]),
        (&[1024], 0, &[1], &[1]),
        (&[4099], 4, &[1], &[1]),
        (&[1027], 1, &[1], &[1]),
        (&[30, 37], 0, &[40, 1], &[0, 1]),
        (&[30, 37], 0, &[40, 1], &[1, 0]),
        (&[30, 37], 0, &[37, 1], &[1, 30]),
        (&[33, 2, 17], 1, &[40, 20, 1], &[1, 33, 70]),
        (&[2, 3, 2, 3, 5], 7, &[400, 100, 40, 11, 2], &[1, 2, 0, 6, 18]),
    ];
    each_variant(PROGRAMS, |pair| {
        for case @ (shape, offset, strides, source_strides) in cases {
            pair.check(case, |device| {
                let storage = small(device, &[4200], F32);
                let target = storage.as_strided(shape, strides, offset)?;
                let source = small(device, &[4199], F16).as_strided(shape, source_strides, 0)?;
                let program = Builder::new(device);
                let value = program.load(&target) * 2.5 + program.load(&source);
                program.store(&[(value - program.index(shape), &target)])?;
                Ok(vec![storage])
            });
        }
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn each_entry_of_a_list_has_its_own_length_and_scalar() {
    each_variant(PROGRAMS, |pair| {
        pair.check("a list", |device| {
            let lengths = [1, 1500, 3, 16, 17, 255, 1, 1025];
            let tensors = lengths.map(|length| small(device, &[length], BF16));
            foreach::mul_(&tensors, &lengths.map(|length| length as f64 + 0.5)[..])?;
            Ok(tensors.into())
        });
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn reductions_take_every_element_once() {
    let cases: [(&[i64], &[i64]); 8] = [
        (&[1], &[0]),
        (&[300], &[0]),
        (&[33_001], &[0]),
        (&[300, 3], &[1]),
        (&[9, 132], &[1]),
        (&[300, 33], &[0]),
        (&[5, 7, 36], &[0, 2]),
        (&[3, 50, 5], &[1]),
    ];
    each_variant(PROGRAMS, |pair| {
        for case @ (shape, dims) in cases {
            pair.check(case, |device| {
                let program = Builder::new(device);
                let x = program.load(&small(device, shape, F32));
                let totals =
                    [(Reduction::Sum, x, F32), (Reduction::Max, -program.index(shape), I64)];
                Ok(program.reduce_many(totals, dims, false)?.into())
            });
        }
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn rows_are_held_or_read_again() {
    // Short, in packs, too long to hold, and across the other dimensions.
    let cases: [(&[i64], i64); 5] =
        [(&[3, 5], 1), (&[9, 132], 1), (&[1, 4101], 1), (&[70, 17], 0), (&[2, 30, 19], 1)];
    each_variant(PROGRAMS, |pair| {
        for case @ (shape, dim) in cases {
            pair.check_close(case, |device| Ok(vec![small(device, shape, F32).softmax(dim)?]));
        }
        pair.check_close("layer norm", |device| {
            let [rows, weight] = [&[9, 132][..], &[132]].map(|shape| small(device, shape, F32));
            let arguments = [rows.into(), [132].into(), weight.into(), Value::None, 1e-5.into()];
            call(device, "native_layer_norm", &arguments)
        });
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn integers_have_a_result_where_c_has_none() {
    each_variant(PROGRAMS, |pair| {
        for (dtype, least, greatest) in
            [(I32, i32::MIN.into(), i32::MAX.into()), (I64, i64::MIN, i64::MAX)]
        {
            pair.check(dtype, |device| {
                let values = Tensor::from_slice(
                    device,
                    &[least, -7, -1, 0, 1, 2, 31, 32, 64, greatest],
                    &[10],
                )?;
                let values = values.to_dtype(dtype)?;
                let program = Builder::new(device);
                let (a, b) = (program.load(&values.unsqueeze(1)?), program.load(&values));
                let unsigned = if dtype == I32 { Type::U32 } else { Type::U64 };
                let (c, d) = (a.cast(unsigned), b.cast(unsigned));
                let results = [
                    a * b + a,
                    a / b,
                    a % b,
                    a << b,
                    a >> b,
                    a.pow(b),
                    a.abs() - b,
                    a.round_to(I8),
                    c / d,
                    c % d,
                    c >> d,
                    c.mul_high(d),
                ];
                Ok(program.map_many(results.map(|result| (result, dtype)))?.into())
            });
        }
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn floats_keep_nan_and_round_ties_to_even() {
    let values =
        [f64::NAN, f64::INFINITY, -2.5, 0.1, 1.00390625, 1.01171875, 2049.0, 65520.0, 6e-8];
    each_variant(PROGRAMS, |pair| {
        pair.check("special values", |device| {
            let values = Tensor::from_slice(device, &values.map(|value| value as f32), &[9])?;
            let program = Builder::new(device);
            let (a, b) = (program.load(&values.unsqueeze(1)?), program.load(&values));
            let results =
                [(a.min(b), F16), (a.max(b), BF16), (a / b, F32), (a % b, F32), (a.round(), F64)];
            Ok(program.map_many(results)?.into())
        });
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn compiling_a_program_changes_no_bit_of_its_results() {
    let mut results = Vec::new();
    each_variant(PROGRAMS, |pair| {
        let program = Builder::new(&pair.opencl);
        let x = program.load(&drawn(&pair.opencl, &[2, 2052], F32, &[0.1, -0.7, 1e3, 3.3]));
        let value = x * x + x / 3.0;
        let sums = program.reduce(Reduction::Sum, value, &[1], false, F32).unwrap();
        let rows = program.map(value, F32).unwrap();
        results.push(printed(&[rows.softmax(1).unwrap(), rows, sums]));
    });
    // The third variant is compiled for the interpreter's size of block.
    assert!(results[1] == results[2]);
}

#[test]
#[ignore = "needs OpenCL with buffers of 4 GiB"]
fn vast_strides_do_not_wrap() {
    const STRIDE: i64 = (1 << 32) + 1;
    each_variant(PROGRAMS, |pair| {
        let storage = Tensor::empty(&pair.opencl, &[STRIDE + 1], DType::U8).unwrap();
        let ends = storage.as_strided(&[2], &[STRIDE], 0).unwrap();
        let program = Builder::new(&pair.opencl);
        program.store(&[(program.index(&[2]) + 5, &ends)]).unwrap();
        assert_eq!(storage.narrow(0, STRIDE, 1).unwrap().to_vec::<u8>().unwrap(), [6]);
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn log1p_keeps_the_least_numbers() {
    each_variant(PROGRAMS, |pair| {
        pair.check("log1p", |device| {
            Ok(vec![Tensor::from_slice(device, &[-1e-45_f32, 1e-45, -0.0], &[3])?.log1p()?])
        });
    });
}
