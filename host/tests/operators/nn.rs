//! The layers and losses of neural networks.

use opdock::{DType, Device, Result, Tensor, Value};

use crate::calls::{call, devices, values};
use crate::support::{close, counting, floats, read, refused, runtime, strict, tensor};

const INF: f64 = f64::INFINITY;
const NONE: Value = Value::None;
const ATTENTION: &str = "scaled_dot_product_attention";

/// The tensors that an operator returns. Its first argument is a tensor.
macro_rules! op {
    ($name:expr, $first:expr $(, $rest:expr)*) => {{
        let first: &Tensor = $first;
        call(first.device(), $name, values![first $(, $rest)*])
    }};
}

/// The CPU driver without its own convolution.
fn composite_cpu() -> Result<Device> {
    let device = strict("cpu");
    device.disable_kernel("convolution", DType::ALL).map(|()| device)
}

fn shaped(device: &Device, shape: &[i64], values: &[f64]) -> Tensor {
    floats(device, values).view(shape).unwrap()
}

fn longs(device: &Device, values: &[f64]) -> Tensor {
    tensor(device, DType::I64, values)
}

#[track_caller]
fn assert_near(got: &Tensor, expected: &[f64]) {
    assert!(close(&read(got), expected, 2e-4), "{got:?} holds {:?}", read(got));
}

#[test]
fn softmax_survives_large_and_masked_scores() -> Result<()> {
    for d in &devices() {
        let x = shaped(d, &[3, 2], &[1000.0, 1001.0, -INF, 5.0, -INF, -INF]);
        let rows = x.narrow(0, 0, 2)?;
        assert_near(&rows.softmax(1)?, &[0.268941, 0.731059, 0.0, 1.0]);
        assert_near(&rows.t()?.log_softmax(0)?, &[-1.313262, -INF, -0.313262, 0.0]);
        assert_eq!(read(&op!("_safe_softmax", &x, -1)?[0])[2..], [0.0, 1.0, 0.0, 0.0]);
        let (grad, y) = (floats(d, &[1.0, 3.0]), floats(d, &[0.25, 0.75]));
        assert_near(&op!("_softmax_backward_data", &grad, &y, 0, DType::F32)?[0], &[-0.375, 0.375]);
        let logs = y.log()?;
        let got = op!("_log_softmax_backward_data", &floats(d, &[4.0, 0.0]), logs, 0, DType::F32)?;
        assert_near(&got[0], &[3.0, -3.0]);
        refused(x.softmax(2), &["_softmax", "dim 2"]);
    }
    Ok(())
}

#[test]
fn a_variance_does_not_cancel_under_a_large_mean() -> Result<()> {
    for d in &devices() {
        let x = shaped(d, &[1, 4, 1], &[1.0, 3.0, 1.0, 3.0]).add(8e6)?;
        assert_near(&x.layer_norm(&[4, 1], None, None, 0.0)?, &[-1.0, 1.0, -1.0, 1.0]);
        let weight = floats(d, &[1.0, 2.0, 3.0, 4.0]);
        let got = op!("native_group_norm", &x, weight, NONE, 1, 4, 1, 2, 0.0)?;
        assert_near(&got[0], &[-1.0, 2.0, -3.0, 4.0]);
        assert_eq!((read(&got[1]), read(&got[2])), (vec![8_000_002.0; 2], vec![1.0; 2]));
        refused(x.layer_norm(&[4], None, None, 0.0), &["normalized_shape [4]", "input"]);
    }
    Ok(())
}

#[test]
fn batch_norm_updates_its_running_statistics_in_training_alone() -> Result<()> {
    for d in &devices() {
        let x = shaped(d, &[2, 2], &[1.0, 10.0, 3.0, 18.0]);
        let (mean, variance) = (floats(d, &[0.0, 2.0]), floats(d, &[6.0, 0.0]));
        let norm = |variance: &Tensor, training: bool| {
            op!("native_batch_norm", &x, NONE, NONE, &mean, variance, training, 0.5, 0.0)
        };
        refused(norm(&mean, true), &["running_mean", "overlaps"]);
        assert_near(&norm(&variance, true)?[0], &[-1.0, -1.0, 1.0, 1.0]);
        let evaluated = norm(&variance, false)?;
        assert_near(&evaluated[0], &[0.0, 0.5, 1.0, 2.5]);
        assert_eq!(evaluated[1].shape(), [0]);
        assert_eq!((read(&mean), read(&variance)), (vec![1.0, 8.0], vec![4.0, 16.0]));
    }
    Ok(())
}

#[test]
fn the_gradient_of_a_norm_loses_its_mean_and_its_slope() -> Result<()> {
    for d in &devices() {
        let (x, grad) = (floats(d, &[0.0, 4.0, 0.0, 4.0]), floats(d, &[8.0, 0.0, 0.0, 0.0]));
        let (mean, rstd, ones) = (floats(d, &[2.0]), floats(d, &[0.5]), floats(d, &[1.0; 4]));
        let got =
            op!("native_layer_norm_backward", &grad, x, [4], mean, rstd, &ones, &ones, [true; 3])?;
        let expected = [[2.0, 0.0, -2.0, 0.0], [-8.0, 0.0, 0.0, 0.0], [8.0, 0.0, 0.0, 0.0]];
        assert_eq!(got.iter().map(read).collect::<Vec<_>>(), expected);
    }
    Ok(())
}

#[test]
fn convolution_strides_dilates_groups_and_transposes() -> Result<()> {
    for d in &devices() {
        let (x, w) = (counting(d, &[1, 2, 4]), shaped(d, &[2, 1, 2], &[1.0, 10.0, 2.0, -1.0]));
        let bias = floats(d, &[0.5, 0.0]);
        let got = op!("convolution", &x, &w, bias, [2], [1], [2], false, [0], 2)?;
        assert_eq!(read(&got[0]), [10.5, 31.5, -5.0, 3.0]);
        let got = op!("convolution", &x, &w, NONE, [2], [1], [1], true, [1], 1)?;
        assert_eq!(read(&got[0]), [-4.0, 11.0, 5.0, 14.0, 14.0, 17.0, 23.0]);
        refused(op!("convolution", &x, &w, NONE, [1], [0], [4], false, [0], 2), &["spans 5"]);
        refused(op!("convolution", &x, &w, NONE, [0], [0], [1], false, [0], 2), &["stride [0]"]);
        refused(op!("convolution", &x, &w, NONE, [1], [0], [1], false, [0], 1), &["1 channels"]);
    }
    Ok(())
}

#[test]
fn a_large_convolution_needs_little_scratch_and_joins_its_blocks() -> Result<()> {
    let d = &composite_cpu()?;
    let (image, weight) =
        (counting(d, &[1, 1, 1000, 1000]), Tensor::zeros(d, &[2, 49], DType::F32)?);
    weight.select(1, 0)?.fill_(1)?;
    let moved = image.conv2d(&weight.view(&[2, 1, 7, 7])?, None, [1, 1], [3, 3], [1, 1], 1)?;
    // The image and the result take 12 MB. All the windows side by side would take 196 MB.
    assert!(d.counters().peak_bytes_in_use < 40_000_000, "{:?}", d.counters());
    let expected = image.narrow(2, 0, 997)?.narrow(3, 0, 997)?;
    let error = moved.narrow(2, 3, 997)?.narrow(3, 3, 997)?.sub(&expected)?;
    assert_eq!(read(&error.abs()?.amax(&[], false)?), [0.0]);
    Ok(())
}

#[test]
fn max_pooling_takes_the_first_maximum_or_the_last_nan_and_never_the_padding() -> Result<()> {
    for d in &devices() {
        let x = shaped(d, &[1, 1, 7], &[-INF, 7.0, 7.0, f64::NAN, f64::NAN, 1.0, 2.0]);
        let got = op!("max_pool2d_with_indices", &x, [1, 2], [1, 2], [0, 1])?;
        assert_eq!(format!("{:?}", read(&got[0])), "[-inf, 7.0, NaN, 2.0]");
        assert_eq!(read(&got[1]), [0.0, 1.0, 4.0, 6.0]);
        let backward = |indices: &Tensor| {
            let (name, grad) =
                ("max_pool2d_with_indices_backward", counting(d, &[1, 1, 4]).add(1)?);
            op!(name, &grad, &x, [1, 2], [1, 2], [0, 1], 1, false, indices)
        };
        assert_eq!(read(&backward(&got[1])?[0]), [1.0, 2.0, 0.0, 0.0, 3.0, 0.0, 4.0]);
        refused(backward(&got[1].add(1)?), &["indices holds 7"]);
    }
    Ok(())
}

#[test]
fn averages_count_the_padding_but_not_the_overhang() -> Result<()> {
    for d in &devices() {
        let x = shaped(d, &[1, 1, 4], &[3.0, 9.0, 6.0, 12.0]);
        let pool = |padding: bool| op!("avg_pool2d", &x, [1, 3], [1, 2], [0, 1], true, padding);
        assert_eq!(read(&pool(true)?[0]), [4.0, 9.0, 6.0]);
        assert_eq!(read(&pool(false)?[0]), [6.0, 9.0, 12.0]);
        let grad = x.narrow(2, 0, 3)?;
        let got = op!("avg_pool2d_backward", &grad, &x, [1, 3], [1, 2], [0, 1], true, true, NONE)?;
        assert_eq!(read(&got[0]), [1.0, 4.0, 3.0, 6.0]);
        assert_eq!(read(&op!("_adaptive_avg_pool2d", &x, [1, 3])?[0]), [6.0, 7.5, 9.0]);
        assert_eq!(
            read(&op!("_adaptive_avg_pool2d_backward", &grad, &x)?[0]),
            [1.5, 6.0, 7.5, 3.0]
        );
        let columns = counting(d, &[2, 3]);
        assert_eq!(
            read(&op!("col2im", &columns, [1, 4], [1, 2], 1, 0, 1)?[0]),
            [0.0, 4.0, 6.0, 5.0]
        );
        refused(op!("avg_pool2d", &x, 1, 1, 1), &["avg_pool2d", "padding", "half"]);
    }
    Ok(())
}

#[test]
fn resampling_follows_its_corners_and_padding() -> Result<()> {
    for d in &devices() {
        let x = shaped(d, &[1, 1, 1, 2], &[4.0, 16.0]);
        assert_eq!(read(&op!("upsample_nearest2d", &x, [1, 5])?[0]), [4.0, 4.0, 4.0, 16.0, 16.0]);
        assert_near(&op!("upsample_bilinear2d", &x, [1, 4], false)?[0], &[4.0, 7.0, 13.0, 16.0]);
        assert_near(&op!("upsample_bilinear2d", &x, [1, 4], true)?[0], &[4.0, 8.0, 12.0, 16.0]);
        // A quarter of the way between the pixels, and half a pixel past the last.
        let grid = shaped(d, &[1, 1, 2, 2], &[-0.5, 0.0, 2.0, 0.0]);
        let cases =
            [(0, 0, [7.0, 8.0]), (0, 1, [7.0, 16.0]), (0, 2, [7.0, 10.0]), (1, 0, [4.0, 0.0])];
        for (interpolation, padding, expected) in
            cases.into_iter().chain([(2, 0, [7.703125, 9.125])])
        {
            assert_near(
                &op!("grid_sampler_2d", &x, &grid, interpolation, padding, true)?[0],
                &expected,
            );
        }
    }
    Ok(())
}

#[test]
fn embeddings_look_up_sum_back_and_check_their_indices() -> Result<()> {
    for d in &devices() {
        let (table, indices) = (counting(d, &[3, 2]), longs(d, &[2.0, 0.0, 2.0]));
        assert_eq!(read(&table.embedding(&indices)?), [4.0, 5.0, 0.0, 1.0, 4.0, 5.0]);
        let got = op!("embedding_dense_backward", &table, &indices, 3, 0, true)?;
        assert_eq!(read(&got[0]), [0.0, 0.0, 0.0, 0.0, 2.0, 3.0]);
        refused(table.embedding(&indices.sub(1)?), &["embedding", "indices holds -1"]);

        let table = shaped(d, &[3, 2], &[1.0, 8.0, 0.0, 0.0, 3.0, -2.0]);
        let bag = |offsets: &[f64], mode: i64| {
            op!("_embedding_bag", &table, &indices, longs(d, offsets), false, mode)
        };
        for (mode, first) in [(0, [4.0, 6.0]), (1, [2.0, 3.0]), (2, [3.0, 8.0])] {
            let bags = read(&bag(&[0.0, 2.0, 2.0], mode)?[0]);
            assert_eq!(bags, [first, [0.0, 0.0], [3.0, -2.0]].concat());
        }
        let rest: Vec<_> = bag(&[0.0, 2.0], 2)?[1..].iter().map(read).collect();
        assert_eq!(rest, [&[0.0, 0.0, 1.0][..], &[2.0, 1.0], &[2.0, 0.0, 2.0, 2.0]]);
        for offsets in [&[1.0][..], &[0.0, 4.0], &[0.0, 2.0, 1.0]] {
            refused(bag(offsets, 0), &["_embedding_bag", "offsets"]);
        }
    }
    Ok(())
}

#[test]
fn losses_weigh_and_ignore_their_samples() -> Result<()> {
    for d in &devices() {
        let logs = shaped(d, &[3, 2], &[-1.0, -2.0, -INF, -INF, -6.0, -3.0]);
        let (target, weight) = (longs(d, &[1.0, -100.0, 0.0]), floats(d, &[1.0, 3.0]));
        let got = op!("nll_loss_forward", &logs, &target, &weight, 1, -100)?;
        assert_eq!((read(&got[0]), read(&got[1])), (vec![3.0], vec![4.0]));
        let grad = op!("nll_loss_backward", &got[0], &logs, &target, &weight, 1, -100, &got[1])?;
        assert_eq!(read(&grad[0]), [0.0, -2.25, 0.0, 0.0, -0.75, 0.0]);
        refused(op!("nll_loss_forward", &logs, &target, NONE, 1, 0), &["target holds -100"]);
        let loss = &op!("mse_loss", &weight, weight.neg()?)?[0];
        assert_eq!(read(loss), [20.0]);
        assert_eq!(
            read(&op!("mse_loss_backward", loss, &weight, weight.neg()?, 1)?[0]),
            [40.0, 120.0]
        );
    }
    Ok(())
}

#[test]
fn attention_masks_scales_and_shares_heads() -> Result<()> {
    for d in &devices() {
        let (query, key) =
            (shaped(d, &[2, 1], &[1.0, 1.0]), shaped(d, &[2, 1], &[0.0, 3_f64.ln()]));
        let value = shaped(d, &[2, 1], &[4.0, 8.0]);
        assert_near(&op!(ATTENTION, &query, &key, &value)?[0], &[7.0, 7.0]);
        assert_near(&op!(ATTENTION, &query, &key, &value, NONE, 0.0, true)?[0], &[4.0, 7.0]);
        assert_near(&op!(ATTENTION, &query, &key, &value, NONE, 0.0, false, 2.0)?[0], &[7.6, 7.6]);
        assert_near(&op!(ATTENTION, &query, &key, &value, key.t()?.neg()?)?[0], &[6.0, 6.0]);
        let mask = shaped(d, &[2, 2], &[0.0, 0.0, 0.0, 1.0]).to_dtype(DType::Bool)?;
        assert_near(&op!(ATTENTION, &query, &key, &value, &mask)?[0], &[0.0, 8.0]);
        refused(
            op!(ATTENTION, &query, &key, &value, &mask, 0.0, true),
            &["attn_mask", "is_causal"],
        );
        let (queries, shared) = (counting(d, &[4, 1, 1]), value.unsqueeze(2)?);
        let grouped =
            |on: bool| op!(ATTENTION, &queries, &shared, &shared, NONE, 0.0, false, NONE, on);
        assert_near(&grouped(true)?[0], &[4.0, 4.0, 8.0, 8.0]);
        refused(grouped(false), &["broadcast"]);
    }
    Ok(())
}

#[test]
fn attention_never_holds_all_the_scores_of_a_long_sequence() -> Result<()> {
    let d = &strict("cpu");
    let (zeros, value) = (Tensor::zeros(d, &[6000, 1], DType::F32)?, counting(d, &[6000, 1]));
    let means = &op!(ATTENTION, &zeros, &zeros, &value, NONE, 0.0, true)?[0];
    // They would take 144 MB.
    assert!(d.counters().peak_bytes_in_use < 24_000_000, "{:?}", d.counters());
    assert_near(means, &read(&value.div(2)?));
    Ok(())
}

/// On `minimal` the call starts again on the host. At 2,100 it takes two blocks.
#[test]
fn attention_drops_the_weights_that_dropout_would() -> Result<()> {
    for (name, length) in [("reference", 9), ("minimal", 9), ("cpu", 2100)] {
        let runtime = runtime();
        let d = &runtime.device(name)?;
        let (zeros, value) =
            (Tensor::zeros(d, &[length, 1], DType::F32)?, counting(d, &[length, 1]));
        runtime.set_seed(7);
        let weights = Tensor::full(d, &[length, length], 1.0 / length as f64, DType::F32)?;
        let expected = weights.dropout(0.25)?.0.matmul(&value)?;
        runtime.set_seed(7);
        // Without dropout it draws nothing.
        op!(ATTENTION, &zeros, &zeros, &value)?;
        assert_near(&op!(ATTENTION, &zeros, &zeros, &value, NONE, 0.25)?[0], &read(&expected));
    }
    Ok(())
}

#[test]
fn a_rotary_embedding_turns_halves_or_neighbours_and_keeps_the_rest() -> Result<()> {
    for d in &devices() {
        let x = shaped(d, &[2, 5], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0]);
        // A quarter turn, and the angle of a 3-4-5 triangle.
        let (cos, sin) = (floats(d, &[0.0, 0.8]), floats(d, &[1.0, 0.6]));
        let halves = [-3.0, -0.8, 1.0, 4.4, 5.0, -8.0, 0.2, 6.0, 11.4, 10.0];
        assert_near(&x.rotary_embedding(&cos, &sin, false)?, &halves);
        let neighbours = [-2.0, 1.0, 0.0, 5.0, 5.0, -7.0, 6.0, 1.0, 12.0, 10.0];
        assert_near(&x.rotary_embedding(&cos, &sin, true)?, &neighbours);
        let turned = x.to_dtype(DType::BF16)?.rotary_embedding(&cos, &sin, false)?;
        assert_eq!((turned.dtype(), read(&turned)[3]), (DType::BF16, 4.40625));

        let three = floats(d, &[1.0; 3]);
        refused(x.rotary_embedding(&three, &three, false), &["more angles"]);
        let column = three.view(&[3, 1])?;
        refused(x.rotary_embedding(&column, &column, false), &["does not broadcast"]);
        refused(x.rotary_embedding(&cos, &three, false), &["sin"]);
    }
    Ok(())
}
