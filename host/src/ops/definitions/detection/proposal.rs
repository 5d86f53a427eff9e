//! Faster R-CNN's proposal layer. Its boxes include both ends, so one is `x2 - x1 + 1` wide.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid, layout};
use opdock_plugin::DType;

use super::{check_companion, check_positive, extents_table, stack, unstack};
use crate::ops::definitions::core;
use crate::ops::definitions::indexing::lines::take;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "proposal(Tensor cls_prob, Tensor bbox_pred, Tensor im_info, float[] scales, float[] ratios, \
             int feature_stride, float threshold, int rpn_pre_nms_top_n, int rpn_post_nms_top_n, \
             int rpn_min_size) -> Tensor",
            plan_proposal,
            sample_proposal,
            Bound::Sums,
        )
        .means(
            "Turns a region proposal network's scores and offsets from anchors into the best \
             boxes, and suppresses those that overlap.",
        );
}

/// The arguments that are the same for every image.
struct Layer {
    scales: Vec<f64>,
    ratios: Vec<f64>,
    stride: i64,
    threshold: f64,
    most_candidates: i64,
    proposals: i64,
    min_size: i64,
}

fn plan_proposal(args: Args<'_>) -> Result<Plan<'_>> {
    let (probabilities, deltas, info): (&Tensor, &Tensor, &Tensor) = args.unpack()?;
    let (scales, ratios, stride, threshold, most_candidates, proposals, min_size) =
        args.skip(3).unpack()?;
    let layer = Layer { scales, ratios, stride, threshold, most_candidates, proposals, min_size };
    check_positive(&layer.scales, "scales")?;
    check_positive(&layer.ratios, "ratios")?;
    ensure!(stride > 0, "feature_stride must be positive, not {stride}");
    ensure!(proposals >= 0, "rpn_post_nms_top_n must not be negative, as {proposals} is");
    ensure!(min_size >= 0, "rpn_min_size must not be negative, as {min_size} is");
    let (anchors, dtype) =
        ((layer.scales.len() * layer.ratios.len()) as i64, probabilities.dtype());
    DTypes::FLOATS.check(dtype, "cls_prob")?;
    let (images, height, width) = match *probabilities.shape() {
        [images, channels, height, width] if channels == 2 * anchors && height * width > 0 => {
            (images, height, width)
        }
        _ => {
            return Err(invalid!(
                "cls_prob ({probabilities:?}) must be [B, 2 x {anchors} anchors, H, W], with at least one cell"
            ));
        }
    };
    check_companion(deltas, "bbox_pred", &[images, 4 * anchors, height, width], dtype)?;
    check_companion(info, "im_info", &[images, 3], dtype)?;
    let shape = [layout::count(&[images, proposals])?, 5];
    Ok(Plan::new([OutputMeta::new(&shape, dtype)?], move || {
        let extents = extents_table(args.device, &layer.anchor_extents(), core::wide(dtype))?;
        let result = Tensor::empty(args.device, &[images, proposals, 5], dtype)?;
        for image in 0..images {
            // Anchors are innermost, and equal scores keep that order.
            let scores =
                probabilities.select(0, image)?.narrow(0, anchors, anchors)?.permute(&[1, 2, 0])?;
            let deltas = deltas
                .select(0, image)?
                .view(&[anchors, 4, height, width])?
                .permute(&[2, 3, 0, 1])?;
            let rows = layer.decode(&extents, &scores, &deltas, &info.select(0, image)?)?;
            let proposed = result.select(0, image)?;
            proposed.select(1, 0)?.fill_(image)?;
            proposed.narrow(1, 1, 4)?.copy_(&layer.choose(&rows)?.narrow(1, 0, 4)?)?;
        }
        result.view(&shape)
    }))
}

impl Layer {
    /// Each anchor's width and height. They are rounded from f32, as the layer's trained models expect.
    fn anchor_extents(&self) -> Vec<[f32; 2]> {
        let area = (self.stride as f32).powi(2);
        let scaled = |&ratio: &f64| {
            let width = (area / ratio as f32).floor().sqrt().round();
            let height = (width * ratio as f32).round();
            self.scales.iter().map(move |&scale| [width * scale as f32, height * scale as f32])
        };
        self.ratios.iter().flat_map(scaled).collect()
    }

    /// Rows of a box and its score, from one image's `scores [H, W, A]` and `deltas [H, W, A, 4]`.
    fn decode(
        &self,
        extents: &Tensor,
        scores: &Tensor,
        deltas: &Tensor,
        info: &Tensor,
    ) -> Result<Tensor> {
        let (program, grid) = (Builder::new(scores.device()), scores.shape());
        let (extent, delta): ([_; 2], [_; 4]) =
            (unstack(&program, extents, 1)?, unstack(&program, deltas, 3)?);
        let [image_height, image_width, scale] = unstack(&program, info, 0)?;
        let [(x1, x2), (y1, y2)] = [(0, image_width), (1, image_height)].map(|(axis, limit)| {
            let (cell, stride) = (program.coordinate(grid, 1 - axis as i64), self.stride as f64);
            let centre = delta[axis] * extent[axis]
                + (cell.cast(scale.ty()) * stride + (stride - 1.0) / 2.0);
            let half = (delta[axis + 2].exp() * extent[axis] - 1.0) * 0.5;
            [centre - half, centre + half].map(|at| at.min(limit - 1.0).max(0.0)).into()
        });
        let least = scale * self.min_size;
        let small = (x2 - x1 + 1.0).lt(least) | (y2 - y1 + 1.0).lt(least);
        let (margin, score) =
            (small.select(least * 0.5, 0.0), small.select(-1.0, program.load(scores)));
        let rows = Tensor::empty(scores.device(), &[grid, &[5]].concat(), extents.dtype())?;
        stack(&program, &[x1 - margin, y1 - margin, x2 + margin, y2 + margin, score], &rows)?;
        rows.view(&[-1, 5])
    }

    /// The best rows that survive suppression, repeated in turn if they are too few.
    fn choose(&self, rows: &Tensor) -> Result<Tensor> {
        let (program, all) = (Builder::new(rows.device()), rows.shape()[0]);
        let candidates = if self.most_candidates > 0 { self.most_candidates.min(all) } else { all };
        let order = core::sort(&rows.narrow(1, 4, 1)?.t()?, true)?.1.select(0, 0)?;
        let best = take(rows, 0, &order.narrow(0, 0, candidates)?)?;
        // For `nms`, a box ends where the next pixel starts.
        let ends = program.index(&[4]).ge(2);
        let boxes = program.map(program.load(&best.narrow(1, 0, 4)?) + ends, rows.dtype())?;

        // No box suppresses a better one, so the best few are enough if enough of them survive.
        let few_or_all = |few: i64| if few <= candidates / 4 { few } else { candidates };
        let mut tried = few_or_all(2 * self.proposals);
        let kept = loop {
            let (boxes, scores) =
                (boxes.narrow(0, 0, tried)?, best.narrow(0, 0, tried)?.select(1, 4)?);
            let kept: Tensor = call!("nms", &boxes, scores, self.threshold)?;
            if kept.numel() >= self.proposals || tried == candidates {
                break kept;
            }
            tried = few_or_all(4 * tried);
        };
        let turns = program.map(program.index(&[self.proposals]) % kept.numel(), DType::I64)?;
        take(&best, 0, &take(&kept, 0, &turns)?)
    }
}

fn sample_proposal(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    // With few boxes, hardly any pair is within a rounding error of the threshold.
    let (images, side) = (s.int(1..=2), (s.size / 24).isqrt().clamp(1, 6));
    let (height, width, scales, ratios) =
        (s.int(1..=side), s.int(1..=side), s.int(1..=2), s.int(1..=3));
    let probabilities = s.tensor_in(&[images, 2 * scales * ratios, height, width], 0.0..1.0)?;
    let deltas = s.tensor_in(&[images, 4 * scales * ratios, height, width], -0.5..0.5)?;
    let info = [(16 * height).into(), (16 * width).into(), s.pick(&[1.0, 1.5]).into()]
        .repeat(images as usize);
    let info = Tensor::from_scalars(s.device, &info, &[images, 3], s.dtype)?;
    let (scales, ratios) = (&[1.0, 2.0][..scales as usize], &[0.5, 1.0, 2.0][..ratios as usize]);
    let (threshold, candidates, proposals) = (s.pick(&[0.45, 0.7]), s.int(1..=100), s.int(1..=30));
    Ok(values![
        probabilities,
        deltas,
        info,
        scales,
        ratios,
        16,
        threshold,
        candidates,
        proposals,
        s.pick(&[0, 9])
    ])
}
