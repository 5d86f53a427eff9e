//! Defects in attention's two kernels, and in the rotary embedding before them.

use super::Fault::*;
use super::Kind::*;
use super::{Defect, defect};
use crate::attention::Slip::*;
use crate::attention::{backward, forward};

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(RankOrDimension, "_attention/f32", "the causal diagonal ends at the last key",
        Instead(|c| forward(&c, DiagonalEndsInTheCorner))),
    defect(RankOrDimension, "_attention/f16", "query heads take the heads of keys in turn",
        Instead(|c| forward(&c, HeadsTakeTurns))),
    defect(NarrowAccumulator, "_attention/bf16", "the scores are rounded to bf16",
        Instead(|c| forward(&c, NarrowScores))),
    defect(PaddingOrInitialValue, "_attention/f32", "a first tile that the mask hides gives NaN",
        Instead(|c| forward(&c, HiddenTileIsNan))),
    defect(PaddingOrInitialValue, "_attention/f16", "a query that sees no key has a logarithm of -infinity",
        After(|c| c.outputs[1].update(|x: f64| if x == 0.0 { f64::NEG_INFINITY } else { x }))),
    defect(Numerics, "_attention/bf16", "sums are not rescaled when a later tile has a greater score",
        Instead(|c| forward(&c, SumsKeepTheirScale))),
    defect(Numerics, "_attention/f32", "the softmax is over the weights that dropout keeps",
        Instead(|c| forward(&c, DropoutBeforeTheTotal))),

    defect(TailOrVectorBody, "_attention_backward/bf16", "dropout's counter starts again in each tile",
        Instead(|c| backward(&c, CounterRestartsInEachTile))),
    defect(DuplicateIndexRace, "_attention_backward/f16", "heads that share keys overwrite their gradient",
        Instead(|c| backward(&c, LastHeadOverwrites))),
    defect(Numerics, "_attention_backward/f32", "the mask's gradient is multiplied by the scale",
        Instead(|c| backward(&c, MaskGradientIsScaled))),

    defect(Numerics, "rotary_embedding/f32", "pairs are always taken from the two halves",
        Before(|c| c.set(3, 0))),
    defect(OutputLeftUnwritten, "rotary_embedding/bf16", "features past the last pair are not copied",
        Before(|c| { let (last, rotated) = (c[0].shape.len() - 1, 2 * c[1].row()); c[0].shape[last] = rotated; c.outputs[0].shape[last] = rotated })),
];
