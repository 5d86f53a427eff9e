//! The forward pass, by the online softmax: a row's sums are relative to its greatest score so far,
//! and are rescaled when that grows.

use std::iter::zip;

use opdock_plugin::Result;

use super::workers::{Sheet, Workers};
use super::{Attention, Band, Heads, ROWS, Tile};
use crate::device::Cpu;
use crate::gemm::{Gemm, Product};
use crate::kernels::Call;
use crate::kernels::grid::Grid;
use crate::math::exp_of_negative;
use crate::number::fold;
use crate::simd::{Level, with_level};

/// The scores in a tile, which leave room for the other sheets in the second-level cache.
const SCORES: usize = ROWS * 256;

struct Forward {
    attention: Attention,
    output: Heads,
    logsumexp: Grid<f32>,
}

/// The scaled queries, a tile's scores, the outputs' sums, each row's greatest score and the total
/// of its weights, and one row of dropout's factors.
type Sheets<'a> = [Sheet<'a>; 6];

pub(in crate::kernels) fn run(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let pass = Forward {
        attention: Attention::new(call)?,
        output: Heads::new(call.outputs.tensor(0)?)?,
        logsumexp: Grid::new(call.outputs.tensor(1)?)?,
    };
    let attention @ Attention { depth, width, .. } = &pass.attention;
    let ([rows, keys], bands) = (attention.tile_shape(SCORES), attention.bands());
    let shapes = [[rows, *depth], [rows, keys], [rows, *width], [1, rows], [1, rows], [1, keys]];
    let jobs = attention.batch * attention.groups * bands;
    Workers::new(cpu, call, (attention.work(2), jobs), shapes)?.run(jobs, |job, gemm, sheets| {
        let band = attention.band(job / bands, job % bands);
        with_level!(cpu.simd(), |level| level.compile(
            #[inline(always)]
            // SAFETY: the sheets have the shapes above, and each job has its own band.
            || unsafe { pass.attend(level, gemm, &band, keys, sheets) }
        ));
    });
    Ok(())
}

impl Forward {
    /// # Safety
    /// The sheets suit the band and tiles of that many keys, and no other thread has the band.
    #[inline(always)]
    unsafe fn attend<L: Level>(
        &self,
        level: L,
        gemm: &mut Gemm<'_, f32>,
        band: &Band,
        keys: usize,
        sheets: &mut Sheets<'_>,
    ) {
        let attention = &self.attention;
        let rows = 0..band.positions.len() * attention.sharers;
        let [scaled, _, _, greatest, totals, _] = sheets;
        // SAFETY: the caller's promise.
        unsafe { attention.load(gemm, band, scaled, &attention.query) };
        scaled.scale(&rows, attention.scale);
        greatest.elements.fill(f32::NEG_INFINITY);
        totals.elements.fill(0.0);

        for tile in attention.tiles(band, keys) {
            let [scaled, scores, ..] = sheets;
            // SAFETY: the caller's promise.
            unsafe { attention.score(gemm, (band, &tile), scaled, scores) };
            self.weigh(level, band, &tile, sheets);
            let [_, weights, sums, ..] = sheets;
            let a = weights.matrix(&tile.rows).columns(0..tile.keys.len());
            let (b, out) = (attention.value.of_keys(band, &tile), sums.matrix(&tile.rows));
            let addend = (tile.keys.start > 0).then_some(out);
            // SAFETY: the caller's promise, and the sheets lie apart.
            unsafe { gemm.multiply(Product { a, b, addend, out }) };
        }

        let [_, _, sums, greatest, totals, _] = sheets;
        for (row, query) in attention.queries(band, &band.positions).enumerate() {
            // A query that sees no key has sums of zero, and gets a logarithm of zero.
            let total = if totals.elements[row] == 0.0 { 1.0 } else { totals.elements[row] };
            sums.scale(&(row..row + 1), total.recip());
            let logarithm = shift(greatest.elements[row]) + total.ln();
            // SAFETY: the output has an element for each query, and this one is the band's.
            unsafe { *self.logsumexp.at([query.batch, query.head, query.position]) = logarithm };
        }
        // SAFETY: the caller's promise.
        unsafe { attention.store(gemm, band, sums, &self.output) };
    }

    /// Turns a tile's scores into weights, and brings the earlier sums to their scale.
    #[inline(always)]
    fn weigh<L: Level>(&self, _: L, band: &Band, tile: &Tile, sheets: &mut Sheets<'_>) {
        let (attention, [_, scores, sums, greatest, totals, factors]) = (&self.attention, sheets);
        let queries = zip(tile.rows.clone(), attention.queries(band, &tile.positions));
        for (scores, (row, query)) in scores.rows(&tile.rows).zip(queries) {
            let (scores, earlier) =
                (attention.visible(scores, query, tile), greatest.elements[row]);
            // It may pass over a NaN, which spoils the total in any case.
            let most = fold(scores, |a, b| if a > b { a } else { b });
            if most > earlier {
                greatest.elements[row] = most;
                if tile.keys.start > 0 {
                    let shrinkage = exp_of_negative::<L>(earlier - most);
                    totals.elements[row] *= shrinkage;
                    sums.scale(&(row..row + 1), shrinkage);
                }
            }
            let shift = shift(greatest.elements[row]);
            for score in scores.iter_mut() {
                *score = exp_of_negative::<L>(*score - shift);
            }
            totals.elements[row] += fold(scores, |a, b| a + b);
            if let Some(dropout) = &attention.dropout {
                let factors = &mut factors.elements[..scores.len()];
                dropout.factors(attention.index(query, tile), factors);
                zip(scores, factors).for_each(|(weight, factor)| *weight *= *factor);
            }
        }
    }
}

/// What is taken from the scores of a row with that greatest one.
#[inline(always)]
fn shift(greatest: f32) -> f32 {
    if greatest == f32::NEG_INFINITY { 0.0 } else { greatest }
}
