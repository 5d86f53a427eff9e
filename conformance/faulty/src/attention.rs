//! Attention as a GPU's kernel does it: by tiles of keys, with an online softmax, and with the
//! weights rounded to the operands' dtype before they are normalized.

use std::iter::zip;

use half::{bf16, f16};
use opdock_plugin::{DType, Result};

use crate::call::{Call, output_mask};

const TILE: usize = 32;
const HIDDEN: f64 = f64::NEG_INFINITY;

/// A mistake inside the algorithm.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Slip {
    None,
    DiagonalEndsInTheCorner,
    HeadsTakeTurns,
    NarrowScores,
    HiddenTileIsNan,
    SumsKeepTheirScale,
    DropoutBeforeTheTotal,
    CounterRestartsInEachTile,
    LastHeadOverwrites,
    MaskGradientIsScaled,
}

/// The leading arguments of a call, in row-major order.
struct Attention<'a> {
    call: &'a Call,
    slip: Slip,
    query: Vec<f64>,
    key: Vec<f64>,
    value: Vec<f64>,
    /// One term for each score.
    mask: Option<Vec<f64>>,
    /// The batch, the heads, the queries and the keys.
    scores: [usize; 4],
    sharers: usize,
    depth: usize,
    width: usize,
    scale: f64,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    zip(a, b).map(|(a, b)| a * b).sum()
}

fn add(sums: &mut [f64], weight: f64, row: &[f64]) {
    zip(sums, row).for_each(|(sum, element)| *sum += weight * element);
}

/// The first word of Philox4x32-10.
fn random_word(index: u64, call: u64, seed: u64) -> u32 {
    let halves = |number: u64| (number as u32, (number >> 32) as u32);
    let ((mut a, mut b), (mut c, mut d), mut key) = (halves(index), halves(call), halves(seed));
    for _ in 0..10 {
        let (of_a, of_c) = (halves(0xD251_1F53 * u64::from(a)), halves(0xCD9E_8D57 * u64::from(c)));
        (a, b, c, d) = (of_c.1 ^ b ^ key.0, of_c.0, of_a.1 ^ d ^ key.1, of_a.0);
        key = (key.0.wrapping_add(0x9E37_79B9), key.1.wrapping_add(0xBB67_AE85));
    }
    a
}

impl<'a> Attention<'a> {
    fn new(call: &'a Call, slip: Slip) -> Self {
        let scores = [&call[0].shape[..3], &call[1].shape[2..3]].concat();
        let mask = call.arguments[3].view().map(|mask| {
            let term = |x: f64| if mask.dtype == DType::Bool { x.ln() } else { x };
            mask.expanded(&scores).read().into_iter().map(term).collect()
        });
        Self {
            call,
            slip,
            query: call[0].read(),
            key: call[1].read(),
            value: call[2].read(),
            mask,
            scores: std::array::from_fn(|axis| scores[axis] as usize),
            sharers: (call[0].shape[1] / call[1].shape[1]) as usize,
            depth: call[0].row() as usize,
            width: call[2].row() as usize,
            scale: call.arguments[6].real(),
        }
    }

    fn rounded(&self, number: f64) -> f64 {
        match self.call[0].dtype {
            DType::F16 => f16::from_f64(number).into(),
            DType::BF16 => bf16::from_f64(number).into(),
            _ => number,
        }
    }

    /// The row of `key` and `value` that is key `column` to the query in that row.
    fn key_row(&self, row: usize, column: usize) -> usize {
        let [_, heads, queries, keys] = self.scores;
        let (head, groups) = (row / queries, heads / self.sharers);
        let group = match self.slip {
            Slip::HeadsTakeTurns => head / heads * groups + head % groups,
            _ => head / self.sharers,
        };
        group * keys + column
    }

    fn query(&self, row: usize) -> &[f64] {
        &self.query[row * self.depth..][..self.depth]
    }

    fn key(&self, row: usize, column: usize) -> &[f64] {
        &self.key[self.key_row(row, column) * self.depth..][..self.depth]
    }

    fn value(&self, row: usize, column: usize) -> &[f64] {
        &self.value[self.key_row(row, column) * self.width..][..self.width]
    }

    fn score(&self, row: usize, column: usize) -> f64 {
        let [.., queries, keys] = self.scores;
        let lead = if self.slip == Slip::DiagonalEndsInTheCorner { keys } else { queries };
        if self.call.integer(5) != 0 && column + queries > row % queries + lead {
            return HIDDEN;
        }
        let product = dot(self.query(row), self.key(row, column));
        let product = if self.slip == Slip::NarrowScores { self.rounded(product) } else { product };
        self.scale * product + self.mask.as_ref().map_or(0.0, |mask| mask[row * keys + column])
    }

    fn factor(&self, row: usize, column: usize) -> f64 {
        let column =
            if self.slip == Slip::CounterRestartsInEachTile { column % TILE } else { column };
        let (p, index) = (self.call.arguments[4].real(), row * self.scores[3] + column);
        let word =
            random_word(index as u64, self.call.integer(8) as u64, self.call.integer(7) as u64);
        if f64::from(word) < (p * 32_f64.exp2()).floor() { 0.0 } else { (1.0 - p).recip() }
    }
}

pub(crate) fn forward(call: &Call, slip: Slip) -> Result<()> {
    let attention @ Attention { scores: [.., keys], width, .. } = &Attention::new(call, slip);
    let mut output = vec![0.0; call.outputs[0].numel() as usize];
    let mut logsumexp = Vec::new();
    for (row, sums) in output.chunks_mut(*width).enumerate() {
        let scores: Vec<f64> = (0..*keys).map(|column| attention.score(row, column)).collect();
        let (mut greatest, mut shift, mut total) = (HIDDEN, 0.0, 0.0);
        for (first, tile) in zip((0..).step_by(TILE), scores.chunks(TILE)) {
            let earlier = greatest;
            greatest = tile.iter().copied().fold(earlier, f64::max);
            if greatest > HIDDEN || (slip == Slip::HiddenTileIsNan && first + TILE < *keys) {
                shift = greatest;
            }
            let shrinkage = (earlier - shift).exp();
            total *= shrinkage;
            if slip != Slip::SumsKeepTheirScale {
                sums.iter_mut().for_each(|sum| *sum *= shrinkage);
            }
            for (column, score) in zip(first.., tile) {
                let (power, factor) = ((score - shift).exp(), attention.factor(row, column));
                total += if slip == Slip::DropoutBeforeTheTotal { power * factor } else { power };
                add(sums, attention.rounded(power) * factor, attention.value(row, column));
            }
        }
        let total = if total == 0.0 { 1.0 } else { total };
        sums.iter_mut().for_each(|sum| *sum /= total);
        logsumexp.push(shift + total.ln());
    }
    zip(&call.outputs, [output, logsumexp]).for_each(|(view, elements)| view.write(&elements));
    Ok(())
}

pub(crate) fn backward(call: &Call, slip: Slip) -> Result<()> {
    let attention @ &Attention { scores: [.., queries, keys], depth, width, scale, .. } =
        &Attention::new(call, slip);
    let [output, logsumexp, grad] = [9, 10, 11].map(|index| call[index].read::<f64>());
    let [mut grad_query, mut grad_key, mut grad_value] =
        [0, 1, 2].map(|index| vec![0.0; call[index].numel() as usize]);
    let mut grad_scores = Vec::new();
    for (row, (output, grad)) in zip(output.chunks(width), grad.chunks(width)).enumerate() {
        for column in 0..keys {
            let (at, factor) = (attention.key_row(row, column), attention.factor(row, column));
            let (of_key, of_value) =
                (&mut grad_key[at * depth..][..depth], &mut grad_value[at * width..]);
            if slip == Slip::LastHeadOverwrites && row % queries == 0 {
                of_key.fill(0.0);
            }
            let weight = (attention.score(row, column) - logsumexp[row]).exp();
            let grad_weight = factor * dot(grad, attention.value(row, column));
            let grad_score = weight * (grad_weight - dot(grad, output));
            let scaled = attention.rounded(grad_score) * scale;
            add(&mut grad_query[row * depth..], scaled, attention.key(row, column));
            add(of_key, scaled, attention.query(row));
            add(of_value, attention.rounded(weight) * factor, grad);
            grad_scores.push(if slip == Slip::MaskGradientIsScaled { scaled } else { grad_score });
        }
    }
    let grads = [grad_query, grad_key, grad_value, summed_for_mask(attention, &grad_scores)];
    let wanted = output_mask(&call.arguments).expect("it is the last argument");
    let grads = zip(grads, wanted).filter(|&(_, is_wanted)| is_wanted);
    zip(&call.outputs, grads).for_each(|(view, (elements, _))| view.write(&elements));
    Ok(())
}

/// For each element of the mask, the sum over the scores that it is added to.
fn summed_for_mask(attention: &Attention<'_>, by_score: &[f64]) -> Vec<f64> {
    let Some(mask) = attention.call.arguments[3].view() else { return Vec::new() };
    let places = mask.like(DType::I64);
    places.write(&Vec::from_iter(0..mask.numel()));
    let mut sums = vec![0.0; mask.numel() as usize];
    let places = places.expanded(&attention.scores.map(|extent| extent as i64)).read::<i64>();
    zip(places, by_score).for_each(|(place, term)| sums[place as usize] += term);
    sums
}
