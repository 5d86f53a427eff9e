//! The operators that PyTorch's modules call and it does not decompose, against its own results.

use opdock::{DType, Device, Tensor, Value};

use crate::calls::{call, each_device, ints, values};
use crate::support::{close, counting, floats, read, refused, tensor};

const NAN: f64 = f64::NAN;
const NONE: Value = Value::None;

/// Asserts the elements of each result.
#[track_caller]
fn gives(device: &Device, name: &str, arguments: &[Value], expected: &[&[f64]]) {
    let got: Vec<_> = call(device, name, arguments).unwrap().iter().map(read).collect();
    let same = |(got, expected): (&Vec<f64>, &&[f64])| close(got, expected, 2e-4);
    assert!(got.len() == expected.len() && got.iter().zip(expected).all(same), "{name}: {got:?}");
}

fn sines(device: &Device, shape: &[i64]) -> Tensor {
    counting(device, shape).sin().unwrap()
}

#[test]
fn pointwise_operators_mind_nan_and_the_sign_of_zero() {
    each_device(|d| {
        let (a, b) = (floats(d, &[NAN, 1.0, 2.0]), floats(d, &[3.0, NAN, -1.0]));
        gives(d, "fmax", values![&a, &b], &[&[3.0, 1.0, 2.0]]);
        gives(d, "fmin", values![&a, &b], &[&[3.0, 1.0, -1.0]]);
        for dtype in [DType::F16, DType::F32, DType::F64] {
            let x = tensor(d, dtype, &[-0.0, 0.0, -2.0, 3.0]);
            gives(d, "signbit", values![&x], &[&[1.0, 0.0, 1.0, 0.0]]);
            gives(d, "hardshrink_backward", values![&x, &x, 2], &[&[0.0, 0.0, 0.0, 3.0]]);
        }
        gives(d, "exp2", values![ints(d, &[-1, 10])], &[&[0.5, 1024.0]]);
        Ok(())
    });
}

#[test]
fn products_and_rolls() {
    each_device(|d| {
        let c = |shape: &[i64]| counting(d, shape);
        gives(d, "addmv", values![c(&[2]), c(&[2, 3]), c(&[3]), 2, 3], &[&[15.0, 44.0]]);
        let sums = [182.0, 207.0, 272.0, 315.0];
        gives(d, "addbmm", values![c(&[2]), c(&[2, 2, 3]), c(&[2, 3, 2])], &[&sums]);
        gives(d, "roll", values![c(&[2, 3]), 1], &[&[5.0, 0.0, 1.0, 2.0, 3.0, 4.0]]);
        gives(d, "roll", values![c(&[2, 3]), [1, -4], [0, 1]], &[&[4.0, 5.0, 3.0, 1.0, 2.0, 0.0]]);
        refused(call(d, "addmv", values![c(&[3]), c(&[2, 3]), c(&[3])]), &["addmv", "self"]);
        refused(call(d, "roll", values![c(&[2, 3]), [1, 2]]), &["roll", "shifts"]);
        Ok(())
    });
}

#[test]
fn order_statistics_and_buckets() {
    each_device(|d| {
        let keys = floats(d, &[4.0, 1.0, 3.0, 2.0]);
        gives(d, "kthvalue", values![&keys, 3], &[&[3.0], &[2.0]]);
        gives(d, "median", values![&keys], &[&[2.0]]);
        assert!(read(&call(d, "median", values![floats(d, &[NAN, 1.0, 2.0])])?[0])[0].is_nan());
        let edges = ints(d, &[1, 3, 5]);
        gives(d, "bucketize.Tensor", values![&keys, &edges, false, true], &[&[2.0, 1.0, 2.0, 1.0]]);
        gives(d, "bucketize.Scalar", values![3, &edges], &[&[1.0]]);
        gives(d, "searchsorted.Scalar", values![&edges, 3.5], &[&[2.0]]);
        refused(call(d, "kthvalue", values![&keys, 5]), &["kthvalue", "k is 5"]);
        Ok(())
    });
}

#[test]
fn counts() {
    each_device(|d| {
        let (bins, negative) = (ints(d, &[2, 0, 2]), ints(d, &[1, -1]));
        gives(d, "bincount", values![&bins, NONE, 4], &[&[1.0, 0.0, 2.0, 0.0]]);
        gives(d, "bincount", values![&bins, floats(d, &[0.5, 1.0, 2.0])], &[&[1.0, 0.0, 2.5]]);
        gives(
            d,
            "histc",
            values![floats(d, &[1.0, 2.0, 2.0, 4.5, 5.0]), 4],
            &[&[1.0, 2.0, 0.0, 2.0]],
        );
        gives(d, "histc", values![floats(d, &[2.0, 2.0]), 3], &[&[0.0, 2.0, 0.0]]);
        gives(
            d,
            "histc",
            values![ints(d, &[0, 3, 3, 1, 4, -1]), 4, 0, 3],
            &[&[1.0, 1.0, 0.0, 2.0]],
        );
        gives(d, "repeat_interleave.Tensor", values![&bins], &[&[0.0, 0.0, 2.0, 2.0]]);
        refused(call(d, "bincount", values![&negative]), &["bincount", "-1"]);
        refused(call(d, "histc", values![floats(d, &[1.0, NAN])]), &["histc", "range"]);
        refused(call(d, "repeat_interleave.Tensor", values![&negative]), &["repeats", "-1"]);
        refused(call(d, "repeat_interleave.Tensor", values![&bins, 3]), &["output_size", "4"]);
        Ok(())
    });
}

#[test]
fn loss_scaling() {
    const UNSCALE: &str = "_amp_foreach_non_finite_check_and_unscale_";
    each_device(|d| {
        let (found, half) = (floats(d, &[0.0]), floats(d, &[0.5]));
        let (scale, tracker) = (floats(d, &[8.0]), tensor(d, DType::I32, &[0.0]));
        let steps = [(1.0, [0.0, 8.0, 1.0]), (1.0, [0.0, 16.0, 0.0]), (NAN, [1.0, 8.0, 0.0])];
        for (last, expected) in steps {
            let grads = [floats(d, &[2.0, -6.0]), floats(d, &[]), tensor(d, DType::F16, &[last])];
            d.call(UNSCALE, values![&grads[..], &found, &half])?;
            d.call("_amp_update_scale_", values![&scale, &tracker, &found, 2.0, 0.5, 2])?;
            assert_eq!(read(&grads[0]), [1.0, -3.0]);
            assert_eq!([&found, &scale, &tracker].map(|it| read(it)[0]), expected);
        }
        refused(d.call(UNSCALE, values![[&half, &tracker], &found, &scale]), &["entry 1"]);
        assert_eq!(read(&half), [0.5]);
        Ok(())
    });
}

#[test]
fn resizing_sends_each_gradient_to_its_taps() {
    each_device(|d| {
        let (line, row) = (counting(d, &[1, 1, 5]), counting(d, &[1, 1, 1, 5]));
        let nearest = values![&line, 5, [1, 1, 3]];
        gives(d, "upsample_nearest1d_backward", nearest, &[&[1.0, 5.0, 4.0]]);
        gives(d, "_upsample_nearest_exact1d_backward", nearest, &[&[1.0, 2.0, 7.0]]);
        for (align, linear, cubic) in [
            (false, [0.6, 3.6, 5.8], [0.396, 3.456, 6.148]),
            (true, [0.5, 4.0, 5.5], [0.21875, 4.375, 5.40625]),
        ] {
            gives(d, "upsample_linear1d_backward", values![&line, 5, [1, 1, 3], align], &[&linear]);
            let arguments = values![&row, [1, 5], [1, 1, 1, 3], align];
            gives(d, "upsample_bicubic2d_backward", arguments, &[&cubic]);
        }
        let arguments = values![counting(d, &[1, 1, 3, 2]), [3, 2], [1, 1, 2, 3], false];
        let expected = [0.75, 0.875, 1.875, 3.75, 2.875, 4.875];
        gives(d, "upsample_bilinear2d_backward", arguments, &[&expected]);
        let wrong = call(d, "upsample_nearest1d_backward", values![&line, 4, [1, 1, 3]]);
        refused(wrong, &["upsample_nearest1d_backward", "grad_output"]);
        Ok(())
    });
}

#[test]
fn padding_pooling_and_weight_norm() {
    each_device(|d| {
        let padded = values![counting(d, &[1, 3, 4]), counting(d, &[1, 2, 3]), [2, -1, 0, 1]];
        gives(d, "replication_pad2d_backward", padded, &[&[3.0, 3.0, 0.0, 42.0, 18.0, 0.0]]);

        let (images, chosen) = (sines(d, &[1, 3, 5]), [1.0, 8.0, 8.0, 6.0, 8.0, 14.0]);
        gives(
            d,
            "adaptive_max_pool2d",
            values![&images, [2, 3]],
            &[&chosen.map(f64::sin), &chosen],
        );
        let indices = tensor(d, DType::I64, &chosen).view(&[1, 2, 3])?;
        let mut sums = [0.0; 15];
        (sums[6], sums[8], sums[14]) = (3.0, 7.0, 5.0);
        let arguments = values![counting(d, &[1, 2, 3]), &images, indices];
        gives(d, "adaptive_max_pool2d_backward", arguments, &[&sums]);

        let rows = |numbers: &[f64]| floats(d, numbers).view(&[2, -1]);
        let (v, g, norms) = (rows(&[3.0, 4.0, 0.0, 2.0])?, rows(&[10.0, 1.0])?, rows(&[5.0, 2.0])?);
        let arguments = values![counting(d, &[2, 2]), v, g, norms, 0];
        gives(
            d,
            "_weight_norm_interface_backward",
            arguments,
            &[&[-0.96, 0.72, 1.0, 0.0], &[0.8, 3.0]],
        );
        Ok(())
    });
}

#[test]
fn a_bags_gradient_skips_padding_and_empty_bags() {
    each_device(|d| {
        let (indices, offsets) = (ints(d, &[1, 2, 0, 2]), ints(d, &[0, 3, 3]));
        let (table, grad) = (sines(d, &[3, 2]), counting(d, &[3, 2]).add(1)?);
        let modes = [[1.0, 2.0, 6.0, 8.0], [0.5, 1.0, 5.5, 7.0], [1.0, 2.0, 5.0, 6.0]];
        for (mode, rows) in (0..).zip(modes) {
            let forward = values![&table, &indices, &offsets, false, mode, false, NONE, false, 0];
            let saved = d.call("_embedding_bag", forward)?;
            let options = values![3, false, mode, false, NONE, 0];
            let arguments = [values![&grad, &indices, &offsets], &saved[1..], options].concat();
            gives(d, "_embedding_bag_backward", &arguments, &[&[&[0.0; 2], &rows[..]].concat()]);
        }
        let arguments = values![grad, counting(d, &[3, 2]), indices, offsets, ints(d, &[]), 0, 0];
        gives(
            d,
            "_embedding_bag_per_sample_weights_backward",
            arguments,
            &[&[8.0, 14.0, 0.0, 50.0]],
        );
        Ok(())
    });
}

#[test]
fn whole_transformer_layers() {
    each_device(|d| {
        let weights = |shapes: &[&[i64]]| -> Vec<Value> {
            shapes
                .iter()
                .flat_map(|shape| [shape, &shape[..1]])
                .map(|it| sines(d, it).into())
                .collect()
        };
        let (x, projections) = (sines(d, &[1, 2, 4]), weights(&[&[12, 4], &[4, 4]]));
        let attention = |heads: i64| [values![&x, &x, &x, 4, heads], &projections[..]].concat();
        let output = [0.49309, -1.58675, 3.5906, -0.93588, -1.17587, -1.26319, 4.83656, -2.88829];
        let averages = [0.06184, 0.93816, 0.73211, 0.26789];
        gives(d, "_native_multi_head_attention", &attention(2), &[&output, &averages]);
        refused(call(d, "_native_multi_head_attention", &attention(3)), &["3 heads"]);

        let rest = weights(&[&[4], &[4], &[3, 4], &[4, 3]]);
        let encodes = |options: &[Value], mask: &[Value], expected: &[f64]| {
            let arguments = [values![&x, 4, 2], &projections[..], options, &rest, mask].concat();
            gives(d, "_transformer_encoder_layer_fwd", &arguments, &[expected]);
        };
        let expected = [0.0, 1.03344, 2.08728, 0.13869, 0.0, 1.13046, 1.99019, 0.14658];
        encodes(values![true, false, 1e-5], &[], &expected);
        let padding = tensor(d, DType::Bool, &[0.0, 1.0]).unsqueeze(0)?;
        let expected = [-1.94452, 2.2249, 4.85986, -1.58486, -2.81317, 0.52542, 3.58319, -0.99576];
        encodes(values![false, true, 1e-5], values![padding, 1], &expected);
        Ok(())
    });
}
