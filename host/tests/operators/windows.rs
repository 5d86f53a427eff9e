//! Convolution and pooling, by every method that the host and the CPU driver choose among.
//!
//! The elements are small integers, so every sum is exact in any order.

use fastrand::Rng;
use opdock::{DType, Device, Result, Tensor, Value};

use crate::calls::{call, values};
use crate::support::{read, strict};

/// The CPU driver, left to the host's definitions.
fn composite_cpu() -> Device {
    let device = strict("cpu");
    for kernel in ["convolution", "convolution_backward", "max_pool2d_with_indices"] {
        device.disable_kernel(kernel, DType::ALL).unwrap();
    }
    device
}

/// A tensor's shape and elements, on no device.
#[derive(Clone)]
struct Data {
    shape: Vec<i64>,
    elements: Vec<f32>,
}

impl Data {
    fn drawn(random: &mut Rng, shape: &[i64]) -> Self {
        let elements = (0..shape.iter().product()).map(|_: i64| random.i8(-2..=2).into());
        Self { shape: shape.into(), elements: elements.collect() }
    }

    fn on(&self, device: &Device, channels_last: bool) -> Result<Tensor> {
        let tensor = Tensor::from_slice(device, &self.elements, &self.shape)?;
        let swapped = || tensor.transpose(1, -1)?.contiguous()?.transpose(1, -1);
        match self.shape.len() {
            _ if !channels_last => Ok(tensor),
            4 => tensor.permute(&[0, 2, 3, 1])?.contiguous()?.permute(&[0, 3, 1, 2]),
            5 => tensor.permute(&[0, 2, 3, 4, 1])?.contiguous()?.permute(&[0, 4, 1, 2, 3]),
            _ => swapped(),
        }
    }
}

/// A plain convolution. An axis is its extent, kernel size, stride, padding and dilation.
#[derive(Debug)]
struct Layer {
    /// The images, the groups, and a group's channels and filters.
    counts: [i64; 4],
    axes: Vec<[i64; 5]>,
}

fn travel([extent, kernel, _, padding, dilation]: [i64; 5]) -> i64 {
    extent + 2 * padding - (kernel - 1) * dilation - 1
}

impl Layer {
    fn square(counts: [i64; 4], axis: [i64; 5]) -> Self {
        Self { counts, axes: vec![axis; 2] }
    }

    fn drawn(random: &mut Rng) -> Self {
        let rank = random.usize(1..=3);
        let axes = std::iter::repeat_with(|| {
            [[40, 9, 4][rank - 1], 4, 3, 5, 3].map(|most| random.i64(1..=most))
        });
        let axes = axes.map(|[extent, kernel, stride, padding, dilation]| {
            [extent, kernel, stride, (padding - 2).max(0), (dilation - 1).max(1)]
        });
        let axes = axes.filter(|&axis| travel(axis) >= 0).take(rank).collect();
        let counts = [[1, 2, 3], [1, 1, 3], [1, 2, 3], [1, 3, 9]].map(|it| it[random.usize(..3)]);
        Self { counts, axes }
    }

    fn each(&self, setting: impl Fn([i64; 5]) -> i64) -> Vec<i64> {
        self.axes.iter().copied().map(setting).collect()
    }

    /// The input, the weight and the output.
    fn operands(&self, random: &mut Rng) -> [Data; 3] {
        let [images, groups, channels, filters] = self.counts;
        [
            [vec![images, groups * channels], self.each(|axis| axis[0])],
            [vec![groups * filters, channels], self.each(|axis| axis[1])],
            [vec![images, groups * filters], self.each(|axis| travel(axis) / axis[2] + 1)],
        ]
        .map(|shape| Data::drawn(random, &shape.concat()))
    }

    /// Each operand from the other two, term by term.
    fn by_definition(&self, operands: &[Data; 3]) -> [Vec<f64>; 3] {
        let [images, groups, channels, filters] = self.counts;
        let mut meetings = Vec::new();
        for output in 0..images * groups * filters {
            let (input, filter) = (output / filters * channels, output % (groups * filters));
            meetings
                .extend((0..channels).map(|own| [input + own, filter * channels + own, output]));
        }
        for &axis @ [extent, kernel, stride, padding, dilation] in &self.axes {
            let outputs = travel(axis) / stride + 1;
            for [x, w, y] in std::mem::take(&mut meetings) {
                for (output, tap) in (0..outputs * kernel).map(|at| (at / kernel, at % kernel)) {
                    let input = output * stride + tap * dilation - padding;
                    let meeting = [x * extent + input, w * kernel + tap, y * outputs + output];
                    meetings.extend((0..extent).contains(&input).then_some(meeting));
                }
            }
        }
        [0, 1, 2].map(|own| {
            let mut sums = vec![0.0; operands[own].elements.len()];
            for at in &meetings {
                let factor = |other: usize| operands[other % 3].elements[at[other % 3] as usize];
                sums[at[own] as usize] += f64::from(factor(own + 1) * factor(own + 2));
            }
            sums
        })
    }

    /// The same by the operators, with a bias that is taken off again. The transposed convolution
    /// goes from the output to the input.
    fn by_operators(&self, [x, w, y]: &[Tensor; 3], transposed: bool) -> Result<[Vec<f64>; 3]> {
        let (from, to, d) = if transposed { (y, x, x.device()) } else { (x, y, x.device()) };
        let [stride, padding, dilation] = [2, 3, 4].map(|setting| self.each(|axis| axis[setting]));
        let extra = self.each(|axis| if transposed { travel(axis) % axis[2] } else { 0 });
        let settings = values![stride, padding, dilation, transposed, extra, self.counts[1]];
        let others: Vec<i64> = (0..to.rank() as i64).filter(|&dim| dim != 1).collect();
        let bias = to.sum(&others, true)?;
        let arguments = [&values![from, w, bias.view(&[-1])?][..], settings].concat();
        let result = call(d, "convolution", &arguments)?[0].sub(&bias)?;
        let arguments =
            [&values![to, from, w, Value::None][..], settings, values![[true; 3]]].concat();
        let grads = call(d, "convolution_backward", &arguments)?;
        assert_eq!(read(&grads[2]), read(&bias), "{self:?}");
        Ok(if transposed {
            [&result, &grads[1], &grads[0]]
        } else {
            [&grads[0], &grads[1], &result]
        }
        .map(read))
    }

    /// Asserts what the operators give on a device, both ways round.
    fn check(
        &self,
        operands: &[Data; 3],
        d: &Device,
        channels_last: bool,
        expected: &[Vec<f64>; 3],
    ) -> Result<()> {
        let [x, w, y] = operands.each_ref().map(|data| data.on(d, channels_last));
        let tensors = [x?, w?, y?];
        for transposed in [false, true] {
            let got = self.by_operators(&tensors, transposed)?;
            let agree = [0, 1, 2].map(|own| got[own] == expected[own]);
            assert_eq!(agree, [true; 3], "{self:?} on {d}, {transposed} and {channels_last}");
        }
        Ok(())
    }
}

#[test]
fn convolutions_and_their_gradients_are_sums_of_their_terms() -> Result<()> {
    let (devices, random) = ([strict("cpu"), composite_cpu()], &mut Rng::with_seed(1));
    for _ in 0..300 {
        let layer = Layer::drawn(random);
        let operands = layer.operands(random);
        let expected = layer.by_definition(&operands);
        devices.iter().try_for_each(|d| layer.check(&operands, d, random.bool(), &expected))?;
    }
    Ok(())
}

#[test]
fn the_cpu_kernels_and_the_definitions_agree_at_the_sizes_of_models() -> Result<()> {
    let (native, composite, random) = (strict("cpu"), composite_cpu(), &mut Rng::with_seed(2));
    let layers = [
        // Several blocks, of images and within one.
        Layer::square([5, 1, 16, 12], [80, 3, 1, 1, 1]),
        Layer::square([1, 2, 8, 3], [200, 3, 1, 2, 2]),
        // A first layer, small images with many channels, and strides.
        Layer::square([2, 1, 3, 16], [75, 7, 2, 3, 1]),
        Layer::square([6, 1, 130, 70], [7, 3, 1, 1, 1]),
        Layer::square([3, 1, 40, 40], [29, 3, 2, 1, 1]),
        // No unfolding.
        Layer::square([3, 1, 24, 40], [30, 1, 1, 0, 1]),
        Layer::square([9, 1, 300, 260], [7, 1, 1, 0, 1]),
        Layer::square([2, 1, 20, 50], [28, 1, 2, 0, 1]),
        // Depthwise, in pieces without padding.
        Layer::square([2, 19, 1, 1], [100, 3, 1, 1, 1]),
        Layer::square([1, 7, 1, 1], [300, 3, 2, 1, 1]),
    ];
    for layer in layers {
        let operands = layer.operands(random);
        let [x, w, y] = operands.each_ref().map(|data| data.on(&native, false));
        let expected = layer.by_operators(&[x?, w?, y?], false)?;
        [false, true]
            .into_iter()
            .try_for_each(|it| layer.check(&operands, &composite, it, &expected))?;
    }
    Ok(())
}

#[test]
fn a_pointwise_convolution_is_one_launch_in_either_format() -> Result<()> {
    let (d, layer) = (&strict("core"), Layer::square([3, 1, 4, 5], [6, 1, 1, 0, 1]));
    for channels_last in [false, true] {
        let [x, w, _] =
            layer.operands(&mut Rng::with_seed(3)).map(|data| data.on(d, channels_last));
        let (x, w, bias) = (x?, w?, Tensor::ones(d, &[5], DType::F32)?);
        let before = d.counters().launches;
        let _output = x.conv2d(&w, Some(&bias), [1, 1], [0, 0], [1, 1], 1)?;
        assert_eq!(d.counters().launches - before, 1);
    }
    Ok(())
}

#[test]
fn a_convolution_of_halves_rounds_once() -> Result<()> {
    let d = &strict("core");
    // A sum of 257 and a bias of 1. Rounded apart, they would give 256.
    for (groups, transposed) in [(1, false), (1, true), (3, false), (3, true)] {
        let halves = |values: &[f32], shape: &[i64]| {
            Tensor::from_slice(d, values, &[values.len() as i64])?
                .to_dtype(DType::BF16)?
                .expand(shape)
        };
        let x = halves(&[256.0, 1.0], &[1, 3, 2])?;
        let w = Tensor::zeros(d, &[3, 3 / groups, 2], DType::BF16)?;
        w.narrow(i64::from(!transposed || groups > 1), 0, 1)?.fill_(1)?;
        let (bias, padding) = (halves(&[1.0], &[3])?, i64::from(transposed));
        let got = call(
            d,
            "convolution",
            values![x, w, bias, [1], [padding], [1], transposed, [0], groups],
        )?;
        assert_eq!(read(&got[0]), [258.0; 3]);
    }
    Ok(())
}

/// A large batch is pooled in pieces without padding, and one plane of it from a padded copy.
#[test]
fn pooling_gives_a_plane_the_same_in_a_large_batch() -> Result<()> {
    let (native, composite, random) = (strict("cpu"), composite_cpu(), &mut Rng::with_seed(4));
    let mut images = Data::drawn(random, &[4, 30, 54, 57]);
    for special in [f32::NAN, f32::NEG_INFINITY] {
        (0..40_000).for_each(|_| images.elements[random.usize(..4 * 30 * 54 * 57)] = special);
    }
    let bits = |tensor: &Tensor| format!("{:?}", read(tensor));
    for (kernel, stride, padding, ceil_mode) in
        [(3, 2, 1, false), (3, 1, 1, false), (2, 3, 1, true)]
    {
        let pool = |x: &Tensor| -> Result<Vec<Tensor>> {
            let (d, window) = (x.device(), values![kernel, stride, padding]);
            let with = |first: &[Value], last: &[Value]| [first, window, last].concat();
            let mut results =
                call(d, "max_pool2d_with_indices", &with(values![x], values![1, ceil_mode]))?;
            let (grad, indices) = (results[1].to_dtype(DType::F32)?, results[1].clone());
            let arguments = with(values![&grad, x], values![1, ceil_mode, indices]);
            results.extend(call(d, "max_pool2d_with_indices_backward", &arguments)?);
            let averaging = values![ceil_mode, false, 4];
            results.extend(call(d, "avg_pool2d", &with(values![x], averaging))?);
            results.extend(call(d, "avg_pool2d_backward", &with(values![&grad, x], averaging))?);
            Ok(results)
        };
        let last = |tensor: &Tensor| tensor.narrow(0, 3, 1)?.narrow(1, 29, 1);
        let expected = pool(&last(&images.on(&composite, false)?)?)?;
        for (d, channels_last) in [(&native, false), (&composite, false), (&composite, true)] {
            for (got, expected) in pool(&images.on(d, channels_last)?)?.iter().zip(&expected) {
                assert_eq!(bits(&last(got)?), bits(expected), "{kernel} by {stride}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_transposed_convolution_of_one_tap_still_pads_its_output() -> Result<()> {
    for d in [&strict("cpu"), &composite_cpu()] {
        let x = Tensor::from_slice(d, &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[1, 2, 3])?;
        let identity = Tensor::from_slice(d, &[1.0_f32, 0.0, 0.0, 1.0], &[2, 2, 1])?;
        let arguments = values![&x, &identity, Value::None, [1], [0], [2], true, [1], 1];
        let y = &call(d, "convolution", arguments)?[0];
        assert_eq!(read(y), [1.0, 2.0, 3.0, 0.0, 4.0, 5.0, 6.0, 0.0]);
        let arguments =
            values![y, x, identity, Value::None, [1], [0], [2], true, [1], 1, [true; 3]];
        assert_eq!(read(&call(d, "convolution_backward", arguments)?[1]), [14.0, 32.0, 32.0, 77.0]);
    }
    Ok(())
}

#[test]
fn without_input_channels_the_bias_still_has_its_gradient() -> Result<()> {
    let d = &strict("cpu");
    let [grad, x, w] =
        [[2, 0, 3], [2, 0, 5], [3, 0, 3]].map(|it| Tensor::zeros(d, &it, DType::F32));
    let arguments = values![grad?, x?, w?, [3], [1], [0], [1], false, [0], 1, [true; 3]];
    assert_eq!(read(&call(d, "convolution_backward", arguments)?[2]), [0.0; 3]);
    Ok(())
}
