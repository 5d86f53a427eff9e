//! A window that slides over the last dimensions of a tensor: what convolution and pooling share.

use std::ops::Range;

use opdock_base::ensure;
use opdock_base::layout::Dims;

use super::blocks::{Block, divide_up};
use crate::ops::program::Builder;
use crate::{Result, Scalar, Tensor};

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

    /// From the first window's first tap to the last one's last.
    fn reach(&self) -> i64 {
        (self.output - 1) * self.stride + self.span()
    }

    /// The inputs within reach.
    fn covered(&self) -> Range<i64> {
        let clamped = |position: i64| position.clamp(0, self.input);
        clamped(-self.padding)..clamped(self.reach() - self.padding)
    }

    /// How many successive taps, of all the windows, never fall on the same input.
    fn disjoint_taps(&self) -> i64 {
        if self.output == 1 { self.kernel } else { divide_up(self.stride, self.dilation) }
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

    /// The window of just those outputs, over the same input.
    pub(super) fn part(&self, outputs: &[Range<i64>]) -> Self {
        let part = |(axis, range): (&Axis, &Range<i64>)| Axis {
            output: range.end - range.start,
            padding: axis.padding - range.start * axis.stride,
            ..*axis
        };
        Self(self.0.iter().zip(outputs).map(part).collect())
    }

    /// `[..., inputs...]` as `[..., taps..., outputs...]`. It is a view of `input`, or else of a
    /// copy that is padded with `fill`.
    pub(super) fn unfold(&self, input: &Tensor, fill: impl Into<Scalar>) -> Result<Tensor> {
        let covered = self.covered(input)?;
        let Some((padded, interior)) = self.padded(&covered, fill.into())? else {
            return self.taps(&covered);
        };
        interior.copy_(&covered)?;
        self.taps(&padded)
    }

    /// The reverse of [`unfold`](Self::unfold): adds the product of `factors`, each of which
    /// broadcasts to `[..., taps..., outputs...]`, to the elements of `target` under the taps.
    pub(super) fn fold(&self, target: &Tensor, factors: &[&Tensor]) -> Result<()> {
        let covered = self.covered(target)?;
        let padded = self.padded(&covered, 0.into())?;
        let sums = self.taps(padded.as_ref().map_or(&covered, |(padded, _)| padded))?;
        // Each pass writes no element twice, so the sums need no atomics and have a fixed order.
        let passes = self.shape(&[], |axis| divide_up(axis.kernel, axis.disjoint_taps()));
        for mut pass in 0..passes.iter().product() {
            let taps = self.0.iter().zip(&passes).map(|(axis, passes)| {
                let first = pass % passes * axis.disjoint_taps();
                pass /= passes;
                first..axis.kernel.min(first + axis.disjoint_taps())
            });
            let taps = Block(taps.collect());
            let part = |tensor: &Tensor| taps.of(&tensor.expand(sums.shape())?, self.tap_dims());
            let (p, sum) = (Builder::new(target.device()), part(&sums)?);
            let mut term = p.load(&part(factors[0])?);
            for factor in &factors[1..] {
                term = term * p.load(&part(factor)?);
            }
            p.store(&[(p.load(&sum) + term, &sum)])?;
        }
        padded.map_or(Ok(()), |(_, interior)| covered.add_(&interior))
    }

    fn covered(&self, input: &Tensor) -> Result<Tensor> {
        Block(self.0.iter().map(Axis::covered).collect()).of(input, -(self.rank() as i64)..)
    }

    /// If some tap lies outside the input: a tensor of `fill` as large as the taps reach, and the
    /// part of it that stands for `covered`.
    fn padded(&self, covered: &Tensor, fill: Scalar) -> Result<Option<(Tensor, Tensor)>> {
        let shape = self.shape(self.leading(covered), Axis::reach);
        if *shape == *covered.shape() {
            return Ok(None);
        }
        let padded = Tensor::full(covered.device(), &shape, fill, covered.dtype())?;
        let interior = self.0.iter().map(|axis| {
            let (covered, start) = (axis.covered(), axis.padding.clamp(0, axis.reach()));
            start..start + covered.end - covered.start
        });
        let interior = Block(interior.collect()).of(&padded, -(self.rank() as i64)..)?;
        Ok(Some((padded, interior)))
    }

    /// The windows of a tensor that is just as large as they reach.
    fn taps(&self, reached: &Tensor) -> Result<Tensor> {
        let leading = self.leading(reached);
        let shape = self.unfolded_shape(leading);
        let (outer, inner) = reached.strides().split_at(leading.len());
        let steps = |step: fn(&Axis) -> i64| {
            self.0
                .iter()
                .zip(inner)
                .map(move |(axis, stride)| step(axis).min(axis.reach()) * stride)
        };
        let steps = steps(|axis| axis.dilation).chain(steps(|axis| axis.stride));
        let strides: Dims = outer.iter().copied().chain(steps).collect();
        reached.as_strided(&shape, &strides, reached.offset())
    }
}
