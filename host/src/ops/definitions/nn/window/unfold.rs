//! A tensor's windows as a strided view, and the sum that reverses it.

use std::ops::Range;

use opdock_base::layout::{Dims, Layout};

use super::{Axis, Window};
use crate::ops::definitions::dense::fill_slots;
use crate::ops::definitions::nn::blocks::{Block, divide_up};
use crate::ops::program::Builder;
use crate::{Result, Scalar, Tensor};

impl Axis {
    /// From the first window's first tap to the last one's last.
    fn reach(&self) -> i64 {
        (self.output - 1) * self.stride + self.span()
    }

    /// The inputs within reach.
    fn covered(&self) -> Range<i64> {
        let clamped = |position: i64| position.clamp(0, self.input);
        clamped(-self.padding)..clamped(self.reach() - self.padding)
    }

    /// Where those inputs lie among all that is within reach.
    fn interior(&self) -> Range<i64> {
        let (covered, start) = (self.covered(), self.padding.clamp(0, self.reach()));
        start..start + covered.end - covered.start
    }

    /// How many successive taps, of all the windows, never fall on the same input.
    fn disjoint_taps(&self) -> i64 {
        if self.output == 1 { self.kernel } else { divide_up(self.stride, self.dilation) }
    }

    /// How many such sets of taps there are, each of which is a launch of [`Window::fold`].
    pub(super) fn passes(&self) -> i64 {
        divide_up(self.kernel, self.disjoint_taps())
    }
}

impl Window {
    /// `[..., inputs...]` as `[..., taps..., outputs...]`. It is a view of `input`, or else of a
    /// copy that is padded with `fill`.
    pub(in super::super) fn unfold(
        &self,
        input: &Tensor,
        fill: impl Into<Scalar>,
    ) -> Result<Tensor> {
        let covered = self.within(input, Axis::covered)?;
        let Some(padded) = self.padded(input)? else { return self.taps(&covered) };
        let fill = Tensor::full(input.device(), &[], fill, input.dtype())?;
        // The borders are peeled off one axis at a time, so each element is written once.
        let (mut slots, mut rest) = (Vec::new(), padded.clone());
        for (axis, dim) in self.0.iter().zip(-(self.rank() as i64)..) {
            let Range { start, end } = axis.interior();
            slots.push((&fill, rest.narrow(dim, 0, start)?));
            slots.push((&fill, rest.narrow(dim, end, axis.reach() - end)?));
            rest = rest.narrow(dim, start, end - start)?;
        }
        slots.push((&covered, rest));
        fill_slots(&slots)?;
        self.taps(&padded)
    }

    /// The reverse of [`unfold`](Self::unfold): adds the product of `factors`, each of which
    /// broadcasts to `[..., taps..., outputs...]`, to the elements of `target` under the taps.
    pub(in super::super) fn fold(&self, target: &Tensor, factors: &[&Tensor]) -> Result<()> {
        let (covered, padded) = (self.within(target, Axis::covered)?, self.padded(target)?);
        padded.iter().try_for_each(Tensor::zero_)?;
        let sums = self.taps(padded.as_ref().unwrap_or(&covered))?;
        // Each pass writes no element twice, so the sums need no atomics and have a fixed order.
        let passes = self.shape(&[], Axis::passes);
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
        padded.map_or(Ok(()), |padded| covered.add_(&self.within(&padded, Axis::interior)?))
    }

    fn within(&self, tensor: &Tensor, range: fn(&Axis) -> Range<i64>) -> Result<Tensor> {
        self.crop(tensor, &Block(self.0.iter().map(range).collect()))
    }

    /// If some tap lies outside the input: a new tensor like it, as large as the taps reach.
    fn padded(&self, input: &Tensor) -> Result<Option<Tensor>> {
        if self.0.iter().all(|axis| axis.interior() == (0..axis.reach())) {
            return Ok(None);
        }
        let shape = self.shape(self.leading(input), Axis::reach);
        let layout = Layout::in_format(&shape, input.layout().suggested_format())?;
        Tensor::for_result(input.device(), layout, input.dtype()).map(Some)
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
