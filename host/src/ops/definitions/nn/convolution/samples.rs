//! Sample convolutions.

use opdock_base::layout::Dims;

use crate::ops::Sampler;
use crate::ops::sample::values;
use crate::{Result, Tensor, Value};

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
    let (groups, depth, filters) = match s.int(0..=3) {
        0 => (shape[1].min(64), 1, s.pick(&[1, 1, 2])),
        _ => (s.pick(&[1, 1, 2, 3]), shape[1].min(64), s.pick(&[1, 2, 5, 17])),
    };
    let (batch, transposed) =
        ((shape[0] / (groups.min(3) * filters)).max(s.int(1..=3).min(shape[0])), s.int(0..=2) == 0);
    // Libraries have kernels of their own for the windows that models use.
    let usual = s.pick(&[None, None, None, Some((1, 1)), Some((1, 2)), Some((3, 1)), Some((3, 2))]);
    let mut input = Dims::from_slice(&[batch, depth * groups]);
    let mut weight = Dims::from_slice(&[filters * groups, depth]);
    let mut output = Dims::from_slice(&[batch, filters * groups]);
    let mut lists: [Vec<i64>; 4] = Default::default();
    for &extent in &shape[2..] {
        let (kernel, stride, padding, dilation) = match usual {
            Some((kernel, stride)) => (kernel, stride, kernel / 2, 1),
            None => (s.int(1..=4), s.pick(&[1, 1, 2, 3]), s.int(0..=2), s.pick(&[1, 1, 2])),
        };
        let kernel = kernel.min((extent + 2 * padding - 1) / dilation + 1);
        let travel = extent + 2 * padding - (kernel - 1) * dilation - 1;
        // A transposed convolution may also pad its output by less than the dilation.
        let beyond = if transposed { s.int(0..=(dilation - stride).max(0)) } else { 0 };
        input.push(extent + beyond);
        weight.push(kernel);
        output.push(travel / stride + 1);
        let extra = if transposed { travel % stride + beyond } else { 0 };
        lists.iter_mut().zip([stride, padding, dilation, extra]).for_each(|(list, n)| list.push(n));
    }
    if transposed {
        std::mem::swap(&mut input, &mut output);
    }
    let [stride, padding, dilation, extra] = lists;
    let settings = values![stride, padding, dilation, transposed, extra, groups];
    Drawn { input, weight, output, settings }
}

/// Libraries differ in whether they multiply the padding by an infinity.
fn finite(s: &mut Sampler<'_>, shape: &[i64]) -> Result<Tensor> {
    s.tensor_in(shape, -2.0..2.0)
}

pub(super) fn forward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let Drawn { input, weight, output, settings } = draw(s);
    let weight = finite(s, &weight)?;
    let tensors = values![s.tensor(&input)?, weight, s.maybe(|s| s.tensor(&output[1..2]))?];
    Ok([tensors, settings].concat())
}

pub(super) fn backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let Drawn { input, weight, output, settings } = draw(s);
    // The conformance suite, which supplies elements of its own, allows for infinite images.
    let mut images =
        |shape: &[i64]| if s.elements.is_some() { s.tensor(shape) } else { finite(s, shape) };
    let tensors = values![images(&output)?, images(&input)?, finite(s, &weight)?, &output[1..2]];
    Ok([tensors, settings, values![[(); 3].map(|()| s.int(0..=3) > 0)]].concat())
}
