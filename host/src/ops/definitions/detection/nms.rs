//! Greedy non-maximum suppression.
//!
//! The boxes go by falling score, a block at a time. A block settles which of its own boxes stay,
//! and those strike out the later boxes that they overlap. Settling takes a fixed number of
//! launches however long a chain of overlaps is, so only the numbers of survivors are read back.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction, Type};

use super::unstack;
use crate::ops::definitions::core;
use crate::ops::definitions::indexing::draw;
use crate::ops::definitions::indexing::lines::{flat, take};
use crate::ops::definitions::indexing::masks::marked_positions;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Scalar, Tensor, Value};

/// The boxes that are compared with each other at once.
const BLOCK: i64 = 512;
/// The boxes whose flags share an integer, and which one launch settles in order.
const WORD: i64 = 32;
/// A bit above a word's own, which stands for any kept box of an earlier word.
const EARLIER: i64 = 1 << WORD;

pub(super) fn define(table: &mut Table) {
    let nms = "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor";
    table.define(nms, plan_nms, sample_nms, Bound::Exact).means(
        "Suppresses each box that overlaps a kept box of higher score by more than \
             iou_threshold, and gives the indices of the rest.",
    );
}

fn plan_nms(args: Args<'_>) -> Result<Plan<'_>> {
    let (boxes, scores, threshold): (&Tensor, &Tensor, f64) = args.unpack()?;
    ensure!(matches!(boxes.shape(), [_, 4]), "dets ({boxes:?}) must have shape [N, 4]");
    DTypes::FLOATS.check(boxes.dtype(), "dets")?;
    ensure!(
        (scores.dtype(), scores.shape()) == (boxes.dtype(), &boxes.shape()[..1]),
        "scores ({scores:?}) must hold one {} for each of dets ({boxes:?})",
        boxes.dtype()
    );
    Ok(Plan::new([OutputMeta::Dynamic { dtype: DType::I64, rank: 1 }], move || {
        let order = flat(&core::sort(&scores.unsqueeze(0)?, true)?.1)?;
        Boxes::new(boxes, threshold)?.suppress(order)
    }))
}

struct Boxes {
    /// `[5, N]`: the four coordinates and the area.
    planes: Tensor,
    threshold: f64,
}

impl Boxes {
    fn new(boxes: &Tensor, threshold: f64) -> Result<Self> {
        let (device, dtype) = (boxes.device(), core::wide(boxes.dtype()));
        let (program, planes) =
            (Builder::new(device), Tensor::empty(device, &[5, boxes.shape()[0]], dtype)?);
        planes.narrow(0, 0, 4)?.copy_(&boxes.t()?)?;
        let [x1, y1, x2, y2] = unstack(&program, &planes, 0)?;
        program.store(&[((x2 - x1) * (y2 - y1), &planes.select(0, 4)?)])?;
        // An f32 exceeds the threshold just when it exceeds the greatest f32 that does not.
        let nearest = threshold as f32;
        let floor = if f64::from(nearest) > threshold { nearest.next_down() } else { nearest };
        Ok(Self { planes, threshold: if dtype == DType::F32 { floor.into() } else { threshold } })
    }

    /// Those of `candidates` that no earlier one, itself kept, overlaps.
    fn suppress(&self, mut candidates: Tensor) -> Result<Tensor> {
        let (kept, mut count) =
            (Tensor::empty(candidates.device(), candidates.shape(), DType::I64)?, 0);
        while candidates.numel() > 0 {
            let block = candidates.slice(0, 0, BLOCK, 1)?;
            let winners = take(&block, 0, &marked_positions(&self.settle(&block)?)?)?;
            kept.narrow(0, count, winners.numel())?.copy_(&winners)?;
            count += winners.numel();
            candidates = candidates.slice(0, BLOCK, i64::MAX, 1)?;
            if candidates.numel() > 0 {
                let program = Builder::new(candidates.device());
                let later = take(&self.planes, 1, &candidates)?.unsqueeze(2)?;
                let overlap = self.overlap(&program, &take(&self.planes, 1, &winners)?, &later)?;
                let clear = program.reduce(Reduction::Min, !overlap, &[1], false, DType::Bool)?;
                candidates = take(&candidates, 0, &marked_positions(&clear)?)?;
            }
        }
        kept.narrow(0, 0, count)
    }

    /// For each box of a block, whether it stays.
    fn settle(&self, block: &Tensor) -> Result<Tensor> {
        let (device, size) = (block.device(), block.numel());
        let words = (size + WORD - 1) / WORD;
        // The padding comes last, so it suppresses nothing that matters.
        let padded = Tensor::zeros(device, &[words * WORD], DType::I64)?;
        padded.narrow(0, 0, size)?.copy_(block)?;
        let planes = take(&self.planes, 1, &padded)?;

        // Bit `b` of `overlaps[i, w]` tells whether box `i` overlaps box `w * WORD + b`.
        let program = Builder::new(device);
        let (others, own) = (planes.view(&[5, words, WORD])?, planes.view(&[5, -1, 1, 1])?);
        let bit = self.overlap(&program, &others, &own)?.cast(Type::I64) << program.index(&[WORD]);
        let overlaps = program.reduce(Reduction::Sum, bit, &[2], false, DType::I64)?;

        let kept = Tensor::full(device, &[words], -1, DType::I64)?;
        for word in 0..words {
            let rows = overlaps.narrow(0, word * WORD, WORD)?.narrow(1, 0, word + 1)?;
            settle_word(&rows, &kept.narrow(0, 0, word + 1)?)?;
        }
        let stays = (program.load(&kept.unsqueeze(1)?) >> program.index(&[WORD])) & 1;
        flat(&program.map(stays, DType::Bool)?)?.narrow(0, 0, size)
    }

    /// Whether each pair of two broadcast sets of planes overlaps by more than the threshold. The
    /// arithmetic is in torchvision's order, since a last bit can decide.
    fn overlap<'g>(&self, program: &'g Builder, a: &Tensor, b: &Tensor) -> Result<Expr<'g>> {
        let (a, b): ([_; 5], [_; 5]) = (unstack(program, a, 0)?, unstack(program, b, 0)?);
        let [width, height] =
            [0, 1].map(|axis| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0));
        let both = width * height;
        Ok((both / (a[4] + b[4] - both)).gt(self.threshold))
    }
}

/// Settles the last word of `kept`, which is all ones so far, given the `overlaps` of its boxes.
fn settle_word(overlaps: &Tensor, kept: &Tensor) -> Result<()> {
    let (program, last) = (Builder::new(kept.device()), kept.numel() - 1);
    let hits = program.load(overlaps) & program.load(kept);
    let hits = (program.index(kept.shape()).lt(last) & hits.ne(0)).select(EARLIER, hits);
    let rivals = program.reduce(Reduction::Max, hits, &[1], false, DType::I64)?;

    // When a box's turn comes, the word has bits only for the kept boxes before it.
    let mut word = program.number(EARLIER, Type::I64);
    for bit in 0..WORD {
        word = (program.load(&rivals.select(0, bit)?) & word).select(word, word | (1 << bit));
    }
    program.store(&[(word, &kept.select(0, last)?)])
}

fn sample_nms(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    // The scores are distinct, and the coordinates small integers, so all arithmetic is exact.
    let most = if s.dtype.is_narrow() { 256 } else { 3 * BLOCK };
    let count = s.int(1..=(s.size / 4).clamp(1, most));
    let field = (4 * count.isqrt()).min(200);
    let corners: Vec<Scalar> = (0..count)
        .flat_map(|_| {
            let (x, y) = (s.int(0..=field), s.int(0..=field));
            [x, y, x + s.int(1..=20), y + s.int(1..=20)].map(Scalar::from)
        })
        .collect();
    let boxes = Tensor::from_scalars(s.device, &corners, &[count, 4], s.dtype)?;
    let scores = draw::distinct(s, &[count], 0, 0..count, s.dtype)?;
    Ok(values![boxes, scores, s.pick(&[0.0, 0.25, 0.3, 0.5, 0.7])])
}
