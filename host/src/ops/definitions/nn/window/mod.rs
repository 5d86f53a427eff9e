//! A window that slides over the last dimensions of a tensor: what convolution and pooling share.

mod parts;
mod unfold;

use opdock_base::ensure;
use opdock_base::layout::Dims;

pub(super) use self::parts::Phase;
use super::blocks::Block;
use crate::{Result, Tensor};

/// The greatest stride, padding, dilation or kernel size, so that products of two cannot overflow.
const LARGEST_SETTING: i64 = i32::MAX as i64;

/// One dimension of a window. Output `o` has its tap `k` at `o * stride + k * dilation - padding`.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) input: i64,
    pub(super) output: i64,
    pub(super) kernel: i64,
    pub(super) stride: i64,
    pub(super) padding: i64,
    pub(super) dilation: i64,
}

impl Axis {
    /// From a window's first tap to its last.
    pub(super) fn span(&self) -> i64 {
        (self.kernel - 1) * self.dilation + 1
    }
}

/// A window's lists, as a caller gives them: one value for each dimension, or one for all.
pub(super) struct Settings<'a> {
    pub(super) kernel: &'a [i64],
    pub(super) stride: &'a [i64],
    pub(super) padding: &'a [i64],
    pub(super) dilation: &'a [i64],
}

/// One value of a setting for each of `rank` dimensions.
pub(super) fn setting(values: &[i64], name: &str, rank: usize, least: i64) -> Result<Dims> {
    ensure!([1, rank].contains(&values.len()), "{name} {values:?} must have 1 or {rank} values");
    ensure!(
        values.iter().all(|value| (least..=LARGEST_SETTING).contains(value)),
        "{name} {values:?} must be from {least} to {LARGEST_SETTING}"
    );
    Ok(values.iter().copied().cycle().take(rank).collect())
}

impl Settings<'_> {
    /// The window over an input with those extents, whose outputs are yet to be counted.
    pub(super) fn over(&self, input: &[i64]) -> Result<Window> {
        let rank = input.len();
        let kernel = setting(self.kernel, "kernel_size", rank, 1)?;
        let stride = setting(self.stride, "stride", rank, 1)?;
        let padding = setting(self.padding, "padding", rank, 0)?;
        let dilation = setting(self.dilation, "dilation", rank, 1)?;
        let axis = |dim: usize| Axis {
            input: input[dim],
            output: 0,
            kernel: kernel[dim],
            stride: stride[dim],
            padding: padding[dim],
            dilation: dilation[dim],
        };
        Ok(Window((0..rank).map(axis).collect()))
    }

    /// The window that slides as far as it fits. With `ceil_mode` the last may hang over the end,
    /// if it starts before the input ends.
    pub(super) fn slide(&self, input: &[i64], ceil_mode: bool) -> Result<Window> {
        let mut window = self.over(input)?;
        for axis in &mut window.0 {
            let overhang = if ceil_mode { axis.stride - 1 } else { 0 };
            let padded = axis.input + 2 * axis.padding;
            let steps = (padded + overhang - axis.span()).div_euclid(axis.stride);
            let starts_outside = ceil_mode && steps * axis.stride >= axis.input + axis.padding;
            axis.output = steps + 1 - i64::from(starts_outside);
            ensure!(
                axis.output > 0,
                "a kernel that spans {} does not fit the extents {input:?} with padding {:?}",
                axis.span(),
                self.padding
            );
        }
        Ok(window)
    }
}

/// Its dimensions, outermost first.
#[derive(Clone)]
pub(super) struct Window(pub(super) Vec<Axis>);

impl Window {
    pub(super) fn rank(&self) -> usize {
        self.0.len()
    }

    /// `leading`, followed by an extent for each axis.
    pub(super) fn shape(&self, leading: &[i64], extent: impl Fn(&Axis) -> i64) -> Dims {
        leading.iter().copied().chain(self.0.iter().map(extent)).collect()
    }

    /// `[leading..., taps..., outputs...]`.
    pub(super) fn unfolded_shape(&self, leading: &[i64]) -> Dims {
        self.shape(&self.shape(leading, |axis| axis.kernel), |axis| axis.output)
    }

    /// The dimensions of a tensor before those that the window slides over.
    pub(super) fn leading<'t>(&self, tensor: &'t Tensor) -> &'t [i64] {
        &tensor.shape()[..tensor.rank() - self.rank()]
    }

    /// The dimensions of [`unfold`](Self::unfold)'s result that count taps, from its end.
    pub(super) fn tap_dims(&self) -> Dims {
        (-2 * self.rank() as i64..-(self.rank() as i64)).collect()
    }

    /// `[..., outputs...]` as a view that broadcasts to `[..., taps..., outputs...]`.
    pub(super) fn for_every_tap(&self, outputs: &Tensor) -> Result<Tensor> {
        let leading = self.leading(outputs);
        outputs.view(&[&self.shape(leading, |_| 1), &outputs.shape()[leading.len()..]].concat())
    }

    /// The part of `tensor` that a block covers, with its ranges along the last dimensions.
    pub(super) fn crop(&self, tensor: &Tensor, block: &Block) -> Result<Tensor> {
        block.of(tensor, -(self.rank() as i64)..)
    }

    /// Whether each output has one tap, on the input in its own place.
    pub(super) fn is_pointwise(&self) -> bool {
        let is_identity = |axis: &Axis| (axis.kernel, axis.stride, axis.padding) == (1, 1, 0);
        self.0.iter().all(|axis| is_identity(axis) && axis.input == axis.output)
    }
}
