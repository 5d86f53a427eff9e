//! Sample convolutions.

use opdock_base::layout::Dims;

use crate::ops::Sampler;
use crate::ops::sample::values;
use crate::{Result, Value};

/// The shapes of one convolution, and its arguments from `stride` to `groups`.
struct Drawn {
    input: Dims,
    weight: Dims,
    output: Dims,
    settings: Vec<Value>,
}

fn draw(s: &mut Sampler<'_>) -> Drawn {
    // The batch, a group's channels, and the extents.
    let shape = s.shape(3..=5);
    let (groups, transposed, filters) = (s.pick(&[1, 1, 2, 3]), s.flag(), s.pick(&[1, 2, 5, 17]));
    let (depth, batch) = (shape[1].min(64), (shape[0] / (groups * filters)).max(1));
    let mut input = Dims::from_slice(&[batch, depth * groups]);
    let mut weight = Dims::from_slice(&[filters * groups, depth]);
    let mut output = Dims::from_slice(&[batch, filters * groups]);
    let mut lists: [Vec<i64>; 4] = Default::default();
    for &extent in &shape[2..] {
        let (stride, padding, dilation) = (s.pick(&[1, 1, 2, 3]), s.int(0..=2), s.pick(&[1, 1, 2]));
        let kernel = s.int(1..=4).min((extent + 2 * padding - 1) / dilation + 1);
        let travel = extent + 2 * padding - (kernel - 1) * dilation - 1;
        input.push(extent);
        weight.push(kernel);
        output.push(travel / stride + 1);
        let extra = if transposed { travel % stride } else { 0 };
        lists.iter_mut().zip([stride, padding, dilation, extra]).for_each(|(list, n)| list.push(n));
    }
    if transposed {
        std::mem::swap(&mut input, &mut output);
    }
    let [stride, padding, dilation, extra] = lists;
    let settings = values![stride, padding, dilation, transposed, extra, groups];
    Drawn { input, weight, output, settings }
}

pub(super) fn forward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let Drawn { input, weight, output, settings } = draw(s);
    // Libraries differ in whether they multiply the padding by an infinite weight.
    let weight = s.tensor_in(&weight, -2.0..2.0)?;
    let tensors = values![s.tensor(&input)?, weight, s.maybe(|s| s.tensor(&output[1..2]))?];
    Ok([tensors, settings].concat())
}

pub(super) fn backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let Drawn { input, weight, output, settings } = draw(s);
    let mut finite = |shape: &[i64]| s.tensor_in(shape, -2.0..2.0);
    let tensors = values![finite(&output)?, finite(&input)?, finite(&weight)?, &output[1..2]];
    Ok([tensors, settings, values![[s.flag(), s.flag(), s.flag()]]].concat())
}
