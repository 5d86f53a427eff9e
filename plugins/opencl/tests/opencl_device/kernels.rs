use opdock::DType::*;
use opdock::program::Reduction;
use opdock::{Device, Tensor};

use crate::{call, drawn, each_variant, small};

/// Indices into an extent, and some on either side of it.
fn indices(device: &Device, shape: &[i64], extent: i64) -> Tensor {
    drawn(device, shape, I64, &(-1..=extent).chain([1 << 32]).collect::<Vec<_>>())
}

#[test]
#[ignore = "needs OpenCL"]
fn matmul_covers_the_edges_of_its_tiles() {
    let cases = [
        (F32, [1, 1, 1, 1], false),
        (F32, [1, 97, 3, 2], false),
        (F32, [2, 2, 33, 65], true),
        (F16, [1, 3, 5, 2], true),
        (I64, [1, 3, 9, 2], false),
        (BF16, [2, 1, 40, 5], true),
        (F32, [1, 1, 70, 33], false),
        (F32, [2, 3, 1100, 1], false),
    ];
    each_variant("core::matmul", |pair| {
        for case @ (dtype, [batch, rows, inner, columns], transposed) in cases {
            pair.check(case, |device| {
                let matrices = |rows, columns| match transposed {
                    true => small(device, &[batch, columns, rows], dtype).transpose(1, 2),
                    false => Ok(small(device, &[batch, rows, columns], dtype)),
                };
                call(
                    device,
                    "core::matmul",
                    &[matrices(rows, inner)?.into(), matrices(inner, columns)?.into()],
                )
            });
        }
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn a_product_is_added_to_a_bias_or_to_its_own_output() {
    each_variant("core::matmul_add", |pair| {
        for case @ (rows, dtype, accumulates) in
            [(17, BF16, false), (17, F32, true), (1, F32, false)]
        {
            pair.check(case, |device| {
                let out = small(device, &[2, 6, rows], dtype).narrow(1, 1, 5)?.transpose(1, 2)?;
                let bias = small(device, &[5], BF16).expand(out.shape())?;
                let [left, right] = [[2, rows, 9], [2, 9, 5]].map(|it| small(device, &it, BF16));
                let addend = if accumulates { out.clone() } else { bias };
                call(
                    device,
                    "core::matmul_add",
                    &[left, right, addend, out.clone()].map(Into::into),
                )?;
                Ok(vec![out])
            });
        }
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn gather_gives_zero_out_of_range() {
    each_variant("core::gather", |pair| {
        for case @ (dtype, [outer, middle, inner]) in [(I8, [1, 300, 1]), (F64, [3, 20, 7])] {
            pair.check(case, |device| {
                let source = small(device, &[inner, 5, outer], dtype).transpose(0, 2)?;
                let index =
                    indices(device, &[outer, middle, 1], 5).expand(&[outer, middle, inner])?;
                call(device, "core::gather", &[source.into(), index.into()])
            });
        }
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn scatter_loses_no_duplicate() {
    let cases = [
        (F32, Reduction::Sum, [1, 1000, 1]),
        (F32, Reduction::Sum, [2, 9, 65]),
        (I32, Reduction::Min, [2, 9, 3]),
        (I64, Reduction::Product, [1, 300, 1]),
    ];
    each_variant("core::scatter", |pair| {
        for case @ (dtype, reduction, shape @ [outer, _, inner]) in cases {
            pair.check(case, |device| {
                let target = small(device, &[outer, 4, inner], dtype);
                let (index, source) = (indices(device, &shape, 4), small(device, &shape, dtype));
                let arguments = [(&target).into(), index.into(), source.into(), reduction.into()];
                call(device, "core::scatter", &arguments).map(|_| vec![target])
            });
        }
        pair.check("replacing", |device| {
            let target = small(device, &[1, 4, 1], I16);
            let index = Tensor::from_slice(device, &[3_i64, -1, 0, 4], &[1, 4, 1])?;
            let source = Tensor::from_slice(device, &[10_i16, 11, 12, 13], &[1, 4, 1])?;
            let arguments = [(&target).into(), index.into(), source.into(), 0.into()];
            call(device, "core::scatter", &arguments).map(|_| vec![target])
        });
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn scan_carries_across_threads_and_blocks() {
    each_variant("core::scan", |pair| {
        for shape in [[1, 1, 1], [70, 9, 1], [1, 2049, 1], [2, 8193, 1], [2, 7, 35], [1, 4100, 3]] {
            pair.check(shape, |device| {
                call(
                    device,
                    "core::scan",
                    &[small(device, &shape, I32).into(), Reduction::Sum.into()],
                )
            });
        }
        pair.check("a NaN stays", |device| {
            let source = Tensor::from_slice(device, &[-5.0, -7.0, f64::NAN, 9.0], &[1, 4, 1])?;
            call(device, "core::scan", &[source.into(), Reduction::Max.into()])
        });
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn sort_is_stable_and_keeps_the_keys_themselves() {
    let floats =
        [f64::NAN, -f64::NAN, f64::INFINITY, -f64::INFINITY, 0.0, -0.0, 0.1, 0.100001, -3.0];
    each_variant("core::sort", |pair| {
        for case @ (shape, descending) in
            [([3, 1], false), ([5, 40], true), ([2, 513], true), ([1, 4097], false)]
        {
            pair.check(case, |device| {
                call(
                    device,
                    "core::sort",
                    &[drawn(device, &shape, F32, &floats).into(), descending.into()],
                )
            });
        }
        pair.check(I64, |device| {
            let keys = drawn(device, &[1, 600], I64, &[i64::MIN, -1, 0, 1, 256, 1 << 40, i64::MAX]);
            call(device, "core::sort", &[keys.into(), false.into()])
        });
    });
}

#[test]
#[ignore = "needs OpenCL"]
fn nms_follows_a_chain_of_overlaps_across_words_and_stripes() {
    // Each box overlaps only its neighbours, and the scores rise, so every other box stays.
    each_variant("nms", |pair| {
        for count in [1_i16, 34, 1027] {
            let corners: Vec<f32> =
                (0..count).flat_map(|x| [x, 0, x + 2, 1]).map(f32::from).collect();
            let boxes = Tensor::from_slice(&pair.opencl, &corners, &[count.into(), 4]).unwrap();
            let scores = boxes.select(1, 0).unwrap();
            let kept =
                call(&pair.opencl, "nms", &[boxes.into(), scores.into(), 0.25.into()]).unwrap();
            let expected: Vec<i64> = (0..count.into()).rev().step_by(2).collect();
            assert_eq!(kept[0].to_vec::<i64>().unwrap(), expected);
        }
    });
}
