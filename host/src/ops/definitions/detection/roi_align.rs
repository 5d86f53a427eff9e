//! torchvision's `roi_align`: each bin of a region is the mean of bilinear samples on a grid.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use super::unstack;
use crate::ops::definitions::core::wide;
use crate::ops::definitions::indexing::lines::{add_slices, flat, take};
use crate::ops::definitions::indices::check_range;
use crate::ops::definitions::nn::blocks::{Block, blocks};
use crate::ops::program::{Builder, Expr, Reduction, Type};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Scalar, Tensor, Value};

/// The most samples along one side of a bin, which bounds the launches of a call.
const MOST_SAMPLES: f64 = 4096.0;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
            plan,
            sample,
            Bound::Sums,
        )
        .means(
            "Cuts each region (image, x1, y1, x2, y2) into bins, and gives the mean of each bin's \
             bilinear samples: sampling_ratio along a side, or unless that is positive one a pixel.",
        );
    table
        .define(
            "_roi_align_backward(Tensor grad, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, SymInt batch_size, SymInt channels, SymInt height, SymInt width, int sampling_ratio, bool aligned) -> Tensor",
            plan_backward,
            sample_backward,
            Bound::Sums,
        )
        .means("Sums the gradient of each bin of roi_align into the pixels that it was made from, by their weights.");
}

#[derive(Clone, Copy)]
struct Pooling<'a> {
    rois: &'a Tensor,
    scale: f64,
    /// The shape of the images.
    images: [i64; 4],
    /// Down and across, as are all pairs here.
    bins: [i64; 2],
    sampling_ratio: i64,
    aligned: bool,
}

/// One side of each region, in pixels.
struct Side<'p> {
    start: Expr<'p>,
    bin: Expr<'p>,
    samples: Expr<'p>,
}

impl Pooling<'_> {
    /// The shape of the result.
    fn check(self, dtype: DType) -> Result<[i64; 4]> {
        let Self { rois, images, bins, .. } = self;
        let (&[count, 5], true) = (rois.shape(), rois.dtype() == dtype) else {
            return Err(invalid!("rois ({rois:?}) must be {dtype} [K, 5]"));
        };
        ensure!(bins[0] > 0 && bins[1] > 0, "the pooled extents {bins:?} must be positive");
        ensure!(images[2] > 0 && images[3] > 0, "images of shape {images:?} have no pixels");
        Ok([count, images[1], bins[0], bins[1]])
    }

    fn check_images(self) -> Result<()> {
        check_range(&self.rois.select(1, 0)?, "the first column of rois", 0..self.images[0], None)
    }

    /// The image of each of `rois [..., 5]`, and its sides.
    fn regions<'p>(self, p: &'p Builder, rois: &Tensor) -> Result<(Expr<'p>, [Side<'p>; 2])> {
        let [image, x1, y1, x2, y2] = unstack(p, rois, -1)?;
        let sides = [(y1, y2, self.bins[0]), (x1, x2, self.bins[1])].map(|(start, end, bins)| {
            let shift = if self.aligned { 0.5 } else { 0.0 };
            let (start, end) = (start * self.scale - shift, end * self.scale - shift);
            let bin = if self.aligned { end - start } else { (end - start).max(1) } / bins;
            let samples =
                if self.sampling_ratio > 0 { bin.like(self.sampling_ratio) } else { bin.ceil() };
            Side { start, bin, samples }
        });
        Ok((image.cast(Type::I64), sides))
    }

    /// The samples along each side of each region's bins. They are read if the regions decide them.
    fn samples(self) -> Result<Vec<[i64; 2]>> {
        let (p, count) = (Builder::new(self.rois.device()), self.rois.size(0)?);
        let counts = if self.sampling_ratio > 0 || count == 0 {
            vec![self.sampling_ratio.into(); 2 * count as usize]
        } else {
            let (_, [down, across]) = self.regions(&p, &self.rois.unsqueeze(1)?)?;
            let counts = p.index(&[2]).select(across.samples, down.samples);
            p.map(counts, wide(self.rois.dtype()))?.peek()?
        };
        let checked = |count: Scalar| {
            ensure!(
                count.to_f64() <= MOST_SAMPLES,
                "a bin needs {count} samples along a side, but can have at most {MOST_SAMPLES}"
            );
            Ok(count.to_i64().max(0))
        };
        counts.chunks(2).map(|pair| Ok([checked(pair[0])?, checked(pair[1])?])).collect()
    }

    /// Visits blocks of `[regions, bins down, bins across, samples down, samples across]`. With each
    /// come the 2 × 2 pixels around its samples, as places among all pixels or -1, and their weights.
    fn for_each_block(
        self,
        visit: &mut dyn FnMut(&Block, [Tensor; 2]) -> Result<()>,
    ) -> Result<()> {
        let (device, samples) = (self.rois.device(), self.samples()?);
        let most =
            |of: &[[i64; 2]]| [0, 1].map(|side| of.iter().map(|it| it[side]).max().unwrap_or(0));
        let cost = self.images[1].saturating_add(3).saturating_mul(4);
        let largest = self.bins.into_iter().chain(most(&samples)).fold(cost, i64::saturating_mul);
        for Block(regions) in blocks(device, &[samples.len() as i64], largest) {
            // A run of small regions does not pay for the largest of all.
            let (first, end) = (regions[0].start, regions[0].end);
            let [down, across] = most(&samples[first as usize..end as usize]);
            for mut block in
                blocks(device, &[end - first, self.bins[0], self.bins[1], down, across], cost)
            {
                block.0[0] = first + block.0[0].start..first + block.0[0].end;
                visit(&block, self.taps(&block)?)?;
            }
        }
        Ok(())
    }

    fn taps(self, block: &Block) -> Result<[Tensor; 2]> {
        let (p, shape) = (Builder::new(self.rois.device()), [&block.shape()[..], &[2, 2]].concat());
        let rois = block.of(self.rois, [0])?.view(&[-1, 1, 1, 1, 1, 1, 1, 5])?;
        let (image, sides) = self.regions(&p, &rois)?;
        let [(y, y_weight), (x, x_weight)] = [0, 1].map(|side| {
            let (Side { start, bin, samples }, extent) = (&sides[side], self.images[2 + side]);
            let along = |dim: usize| p.coordinate(&shape, dim as i64) + block.0[dim].start;
            let (sample, is_second) =
                (along(3 + side).cast(bin.ty()), p.coordinate(&shape, 5 + side as i64));
            let position = *start + along(1 + side) * *bin + (sample + 0.5) * *bin / *samples;
            let counts = sample.lt(*samples) & position.ge(-1) & position.le(extent);
            let held = position.max(0).min(extent - 1);
            let (pixel, fraction) = (held.cast(Type::I64) + is_second, held - held.floor());
            let weight = is_second.select(fraction, 1.0 - fraction) / *samples;
            (counts.select(pixel.min(extent - 1), -1), counts.select(weight, 0))
        });
        let index = y.min(x).lt(0).select(-1, (image * self.images[2] + y) * self.images[3] + x);
        p.map_many([(index, DType::I64), (y_weight * x_weight, wide(self.rois.dtype()))])
    }
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, rois, scale, down, across, sampling_ratio, aligned): (&Tensor, _, _, _, _, _, _) =
        args.unpack()?;
    DTypes::FLOATS.check(input.dtype(), "input")?;
    let images =
        input.shape().try_into().map_err(|_| invalid!("input ({input:?}) must have rank 4"))?;
    let pooling = Pooling { rois, scale, images, bins: [down, across], sampling_ratio, aligned };
    let shape @ [count, channels, ..] = pooling.check(input.dtype())?;
    let plan = Plan::new([OutputMeta::new(&shape, input.dtype())?], move || {
        // With the channels last, one index fetches a run of memory.
        let pixels = input.permute(&[0, 2, 3, 1])?.contiguous()?.view(&[-1, channels])?;
        let sums =
            Tensor::zeros(args.device, &[count, down, across, channels], wide(input.dtype()))?;
        pooling.for_each_block(&mut |block, [index, weights]| {
            let (p, bins) = (Builder::new(args.device), &block.shape()[..3]);
            let taken =
                take(&pixels, 0, &flat(&index)?)?.view(&[bins, &[-1, channels]].concat())?;
            let terms = p.load(&taken) * p.load(&weights.reshape(&[bins, &[-1, 1]].concat())?);
            block.of(&sums, 0..3)?.add_(&p.reduce(
                Reduction::Sum,
                terms,
                &[3],
                false,
                sums.dtype(),
            )?)
        })?;
        sums.permute(&[0, 3, 1, 2])
    });
    Ok(plan.checking(move || pooling.check_images()))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, rois, scale, down, across): (&Tensor, _, _, _, _) = args.unpack()?;
    let (batch, channels, height, width, sampling_ratio, aligned) = args.skip(5).unpack()?;
    DTypes::FLOATS.check(grad.dtype(), "grad")?;
    let images = [batch, channels, height, width];
    let pooling = Pooling { rois, scale, images, bins: [down, across], sampling_ratio, aligned };
    let shape = pooling.check(grad.dtype())?;
    ensure!(grad.shape() == shape, "grad ({grad:?}) must have shape {shape:?}");
    let plan = Plan::new([OutputMeta::new(&images, grad.dtype())?], move || {
        let sums =
            Tensor::zeros(args.device, &[batch * height * width, channels], wide(grad.dtype()))?;
        let grad = grad.permute(&[0, 2, 3, 1])?.contiguous()?;
        pooling.for_each_block(&mut |block, [index, weights]| {
            let (p, bins) = (Builder::new(args.device), &block.shape()[..3]);
            let weights = p.load(&weights.reshape(&[bins, &[-1, 1]].concat())?);
            let terms =
                p.map(p.load(&block.of(&grad, 0..3)?.unsqueeze(3)?) * weights, sums.dtype())?;
            add_slices(&sums, 0, &flat(&index)?, &terms.reshape(&[-1, channels])?)
        })?;
        sums.view(&[batch, height, width, channels])?.permute(&[0, 3, 1, 2])
    });
    Ok(plan.checking(move || pooling.check_images()))
}

/// The shape of images, regions in them, and the bins of each. All positions are exact, so none
/// falls on either side of an edge by a rounding.
fn sample_regions(s: &mut Sampler<'_>) -> Result<(Vec<i64>, Tensor, [i64; 2])> {
    let (shape, count) = (s.shape(4..=4), s.int(1..=3));
    let mut numbers = Vec::new();
    for _ in 0..count {
        let [y, x] = [2, 3].map(|dim| s.int(-2..=shape[dim].min(200)));
        let corners = [x, y, x + s.pick(&[1, 2, 4, 8]), y + s.pick(&[1, 2, 4, 8])];
        numbers.extend(
            [s.int(0..=shape[0].min(200) - 1)].into_iter().chain(corners).map(Scalar::from),
        );
    }
    let rois = Tensor::from_scalars(s.device, &numbers, &[count, 5], s.dtype)?;
    Ok((shape.to_vec(), rois, [s.pick(&[1, 2, 4]), s.pick(&[1, 2])]))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, rois, [down, across]) = sample_regions(s)?;
    let input = s.tensor_in(&shape, -8.0..8.0)?;
    Ok(values![input, rois, s.pick(&[0.5, 1.0]), down, across, s.int(0..=2), s.flag()])
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, rois, [down, across]) = sample_regions(s)?;
    let grad = s.tensor_in(&[rois.size(0)?, shape[1], down, across], -8.0..8.0)?;
    let mut values = values![grad, rois, s.pick(&[0.5, 1.0]), down, across];
    values.extend(shape.into_iter().map(Value::from).chain(values![s.int(0..=2), s.flag()]));
    Ok(values)
}
