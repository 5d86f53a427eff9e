//! SSD's detection layer: from class scores and offsets to the boxes that survive suppression.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction};

use super::{check_companion, stack, unstack};
use crate::ops::definitions::core;
use crate::ops::definitions::indexing::lines::{flat, histogram, repeated, single, take};
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "multibox_detection(Tensor cls_prob, Tensor loc_pred, Tensor anchors, bool clip=True, \
             float threshold=0.01, float nms_threshold=0.5, bool force_suppress=False, \
             float[] variances=[0.1, 0.1, 0.2, 0.2]) -> Tensor",
            plan_detection,
            sample_detection,
            Bound::Sums,
        )
        .means(
            "Turns an SSD detector's class probabilities and offsets from anchors into boxes, and \
             suppresses those that overlap.",
        );
}

fn plan_detection(args: Args<'_>) -> Result<Plan<'_>> {
    let (probabilities, offsets, anchors, clip): (&Tensor, &Tensor, &Tensor, bool) =
        args.unpack()?;
    let (threshold, nms_threshold, across_classes, variances): (f64, f64, bool, Vec<f64>) =
        args.skip(4).unpack()?;
    let &[images, classes @ 2..=i64::MAX, count] = probabilities.shape() else {
        return Err(invalid!(
            "cls_prob ({probabilities:?}) must be [B, classes, N], with a class beside the background"
        ));
    };
    let dtype = probabilities.dtype();
    DTypes::FLOATS.check(dtype, "cls_prob")?;
    check_companion(offsets, "loc_pred", &[images, 4 * count], dtype)?;
    check_companion(anchors, "anchors", &[1, count, 4], dtype)?;
    ensure!(variances.len() == 4, "variances must be 4 numbers, not {variances:?}");
    Ok(Plan::new([OutputMeta::new(&[images, count, 6], dtype)?], move || {
        let rows = Tensor::empty(args.device, &[images, count, 6], core::wide(dtype))?;
        classify(&probabilities.narrow(1, 1, classes - 1)?, &rows)?;
        decode(
            anchors,
            &offsets.view(&[images, count, 4])?,
            &variances,
            clip,
            &rows.narrow(2, 2, 4)?,
        )?;

        // Boxes compete within a group. Those that score too low are in none: they sort last.
        let program = Builder::new(args.device);
        let [class, score] = unstack(&program, &rows, 2)?;
        let image = program.coordinate(&[images, count], 0);
        let (group, groups) = match across_classes {
            true => (image, images),
            false => (image * (classes - 1) + class.cast(image.ty()), images * (classes - 1)),
        };
        let group = program.map(score.ge(threshold).select(group, groups), DType::I64)?;
        let kept = suppress_groups(&rows.view(&[-1, 6])?, &group, groups, nms_threshold)?;
        best_first(&rows, &kept.view(&[images, count])?)
    }))
}

/// Stores each anchor's best class and its score in the first two columns of `rows`.
fn classify(probabilities: &Tensor, rows: &Tensor) -> Result<()> {
    let (program, dtype) = (Builder::new(rows.device()), rows.dtype());
    let score = program.load(probabilities);
    let score = score.is_nan().select(f64::NEG_INFINITY, score);
    let best = program.reduce(Reduction::Max, score, &[1], true, dtype)?;
    let class = program.coordinate(probabilities.shape(), 1);
    let class = score.eq(program.load(&best)).select(class, i64::MAX);
    let class = program.reduce(Reduction::Min, class, &[1], false, DType::I64)?;
    stack(&program, &[program.load(&class), program.load(&best.select(1, 0)?)], rows)
}

/// Stores the anchors, moved and stretched by their offsets.
fn decode(
    anchors: &Tensor,
    offsets: &Tensor,
    variances: &[f64],
    clip: bool,
    boxes: &Tensor,
) -> Result<()> {
    let program = Builder::new(boxes.device());
    let (anchor, offset): ([_; 4], [_; 4]) =
        (unstack(&program, anchors, 2)?, unstack(&program, offsets, 2)?);
    let [(x1, x2), (y1, y2)] = [0, 1].map(|axis| {
        let (extent, centre) =
            (anchor[axis + 2] - anchor[axis], (anchor[axis] + anchor[axis + 2]) * 0.5);
        let centre = offset[axis] * variances[axis] * extent + centre;
        let half = (offset[axis + 2] * variances[axis + 2]).exp() * extent * 0.5;
        (centre - half, centre + half)
    });
    stack(&program, &[x1, y1, x2, y2].map(|at| if clip { at.max(0.0).min(1.0) } else { at }), boxes)
}

/// For each of `rows`, whether it is in one of the groups and survives there.
fn suppress_groups(rows: &Tensor, group: &Tensor, groups: i64, threshold: f64) -> Result<Tensor> {
    // `nms` suppresses above its threshold, and this layer at its own too.
    let just_below = match rows.dtype() {
        DType::F64 => threshold.next_down(),
        _ => (threshold as f32).next_down().into(),
    };
    let by_group = flat(&core::sort(&group.reshape(&[1, -1])?, false)?.1)?;
    let (kept, mut start) = (Tensor::zeros(rows.device(), by_group.shape(), DType::Bool)?, 0);
    for size in histogram(group, groups)?.peek()?.into_iter().map(|size| size.to_i64()) {
        let mut members = by_group.narrow(0, start, size)?;
        start += size;
        if size > 1 {
            let rivals = take(rows, 0, &members)?;
            let winners: Tensor =
                call!("nms", &rivals.narrow(1, 2, 4)?, rivals.select(1, 1)?, just_below)?;
            members = take(&members, 0, &winners)?;
        }
        if size > 0 {
            let members = single(&members)?;
            core::scatter(
                &single(&kept)?,
                &members,
                &repeated(true, &members, DType::Bool)?,
                None,
            )?;
        }
    }
    Ok(kept)
}

/// Each image's kept rows by falling score, and then rows of -1.
fn best_first(rows: &Tensor, kept: &Tensor) -> Result<Tensor> {
    let program = Builder::new(rows.device());
    let key = program.load(kept).select(-program.load(&rows.select(2, 1)?), f64::NAN);
    let (keys, order) = core::sort(&program.map(key, rows.dtype())?, false)?;
    let ordered = core::gather(rows, &order.unsqueeze(2)?.expand(rows.shape())?)?;
    let dropped = program.load(&keys.unsqueeze(2)?).is_nan();
    program.map(dropped.select(-1.0, program.load(&ordered)), rows.dtype())
}

fn sample_detection(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    // With few boxes, hardly any pair is within a rounding error of the threshold.
    let (images, classes, count) =
        (s.int(1..=2), s.int(2..=4), s.int(1..=(s.size / 8).clamp(1, 100)));
    let mut corner = 0;
    let anchors = s.filled(&[1, count, 4], s.dtype, |s| {
        corner += 1;
        s.real(if (corner - 1) % 4 < 2 { 0.0..0.45 } else { 0.55..1.0 }).into()
    })?;
    let probabilities = s.tensor_in(&[images, classes, count], 0.0..1.0)?;
    let offsets = s.tensor_in(&[images, 4 * count], -2.0..2.0)?;
    Ok(values![
        probabilities,
        offsets,
        anchors,
        s.flag(),
        s.pick(&[0.01, 0.5]),
        s.pick(&[0.3, 0.6]),
        s.flag()
    ])
}
