//! The backward pass. A job sums the gradients of one head's keys and values over its bands.

use std::iter::zip;

use opdock_plugin::{Error, Result};

use super::workers::{Sheet, Workers, length, scratch};
use super::{Attention, Band, Heads, ROWS, Tile};
use crate::device::Cpu;
use crate::gemm::{Gemm, Product};
use crate::kernels::Call;
use crate::kernels::grid::Grid;
use crate::math::exp;
use crate::number::fold;
use crate::simd::{Level, with_level};

/// The scores in a tile. It is half as wide as the forward pass's, since there are two matrices.
const SCORES: usize = ROWS * 128;
/// Heads are cut into parts, which sum on their own, until there are this many jobs for a thread.
const JOBS_PER_THREAD: usize = 2;

struct Backward {
    attention: Attention,
    output: Heads,
    logsumexp: Grid<f32>,
    grad_output: Heads,
    grad_query: Option<Heads>,
    /// Those of the key and the value.
    grads_by_key: [Option<Heads>; 2],
}

/// The working memory of a job.
struct Sheets<'s, 'a> {
    /// A band's queries times the scale.
    scaled: &'s mut Sheet<'a>,
    output: &'s mut Sheet<'a>,
    grad_output: &'s mut Sheet<'a>,
    grad_query: &'s mut Sheet<'a>,
    /// For each row, the mean of its weights' gradients under those weights.
    means: &'s mut Sheet<'a>,
    /// A tile's scores, and then its weights after dropout.
    scores: &'s mut Sheet<'a>,
    /// The gradients of those weights, and then of the scores.
    grad_scores: &'s mut Sheet<'a>,
    /// One row of dropout's factors.
    factors: &'s mut Sheet<'a>,
    /// The gradients of all the head's keys, and of its values.
    sums: &'s mut [Sheet<'a>; 2],
}

pub(in crate::kernels) fn run(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    if call.outputs.optional_tensor(3)?.is_some() {
        return Err(Error::declined("the mask's gradient is wanted"));
    }
    let wanted = |index| call.outputs.optional_tensor(index)?.map(Heads::new).transpose();
    let pass = Backward {
        attention: Attention::new(call)?,
        output: Heads::new(call.arguments.tensor(9)?)?,
        logsumexp: Grid::new(call.arguments.tensor(10)?)?,
        grad_output: Heads::new(call.arguments.tensor(11)?)?,
        grad_query: wanted(0)?,
        grads_by_key: [wanted(1)?, wanted(2)?],
    };
    let attention @ &Attention { depth, width, keys, .. } = &pass.attention;
    let (tile @ [rows, columns], work) = (attention.tile_shape(SCORES), attention.work(5));
    let (by_query, by_output) = ([rows, depth], [rows, width]);
    let shapes = [
        by_query,
        by_output,
        by_output,
        by_query,
        [1, rows],
        tile,
        tile,
        [1, columns],
        [keys, depth],
        [keys, width],
    ];
    let (heads, bands) = (attention.batch * attention.groups, attention.bands());
    let parts = cpu.pool.large_tasks(work, JOBS_PER_THREAD).div_ceil(heads).min(bands);
    let mut workers = Workers::new(cpu, call, (work, heads * parts), shapes)?;
    let (of_keys, each) = (length(&[[keys, depth]]), length(&[[keys, depth], [keys, width]]));
    let partial = (parts > 1).then(|| scratch(call, heads * parts * each)).transpose()?;
    let stretches =
        |job: usize| [job * each..job * each + of_keys, job * each + of_keys..(job + 1) * each];

    workers.run(heads * parts, |job, gemm, sheets| {
        let (head, mut sheets) = (job / parts, Sheets::new(sheets));
        sheets.sums.iter_mut().for_each(|sums| sums.elements.fill(0.0));
        for band in (job % parts..bands).step_by(parts).map(|index| attention.band(head, index)) {
            with_level!(cpu.simd(), |level| level.compile(
                #[inline(always)]
                // SAFETY: the sheets have the shapes above, and each job has its own bands.
                || unsafe { pass.add_band(level, gemm, &band, columns, &mut sheets) }
            ));
        }
        // SAFETY: the job has either its own stretch of the scratch, or the whole head.
        unsafe {
            let Some(partial) = partial else { return pass.finish(gemm, head, sheets.sums) };
            for (sums, kept) in zip(sheets.sums, stretches(job)) {
                partial.slice_mut(kept).copy_from_slice(sums.elements);
            }
        }
    });
    let Some(partial) = partial else { return Ok(()) };
    workers.run(heads, |head, gemm, sheets| {
        let sums = Sheets::new(sheets).sums;
        sums.iter_mut().for_each(|sums| sums.elements.fill(0.0));
        // SAFETY: all the parts have been written, and each job has its own head.
        unsafe {
            for job in head * parts..(head + 1) * parts {
                for (sums, kept) in zip(&mut *sums, stretches(job)) {
                    zip(&mut *sums.elements, partial.slice(kept)).for_each(|(sum, x)| *sum += x);
                }
            }
            pass.finish(gemm, head, sums);
        }
    });
    Ok(())
}

impl<'s, 'a> Sheets<'s, 'a> {
    fn new(sheets: &'s mut [Sheet<'a>; 10]) -> Self {
        let [
            scaled,
            output,
            grad_output,
            grad_query,
            means,
            scores,
            grad_scores,
            factors,
            sums @ ..,
        ] = sheets;
        Self { scaled, output, grad_output, grad_query, means, scores, grad_scores, factors, sums }
    }
}

impl Backward {
    /// Writes the gradients of a band's queries, and adds its share to the sums.
    ///
    /// # Safety
    /// The sheets suit the band and tiles of that many keys, and no other thread has the band.
    #[inline(always)]
    unsafe fn add_band<L: Level>(
        &self,
        level: L,
        gemm: &mut Gemm<'_, f32>,
        band: &Band,
        keys: usize,
        sheets: &mut Sheets<'_, '_>,
    ) {
        let attention = &self.attention;
        let rows = 0..band.positions.len() * attention.sharers;
        // SAFETY: the caller's promise.
        unsafe {
            attention.load(gemm, band, sheets.scaled, &attention.query);
            attention.load(gemm, band, sheets.output, &self.output);
            attention.load(gemm, band, sheets.grad_output, &self.grad_output);
        }
        sheets.scaled.scale(&rows, attention.scale);
        let pairs = zip(sheets.output.rows(&rows), sheets.grad_output.rows(&rows));
        for (mean, (output, grad)) in zip(&mut *sheets.means.elements, pairs) {
            let terms = &mut output[..attention.width];
            zip(&mut *terms, grad).for_each(|(term, grad)| *term *= *grad);
            *mean = fold(terms, |a, b| a + b);
        }

        for tile in attention.tiles(band, keys) {
            let own = |sheet: &mut Sheet<'_>| sheet.matrix(&tile.rows).columns(0..tile.keys.len());
            let (a, b) =
                (sheets.grad_output.matrix(&tile.rows), attention.value.of_keys(band, &tile));
            // SAFETY: the caller's promise, and the sheets lie apart.
            unsafe {
                gemm.multiply(Product { a, b: b.t(), addend: None, out: own(sheets.grad_scores) });
                attention.score(gemm, (band, &tile), sheets.scaled, sheets.scores);
            }
            self.differentiate(level, band, &tile, sheets);
            let grad_scores = own(sheets.grad_scores);
            if self.grad_query.is_some() {
                let (b, out) =
                    (attention.key.of_keys(band, &tile), sheets.grad_query.matrix(&tile.rows));
                let addend = (tile.keys.start > 0).then_some(out);
                // SAFETY: as above.
                unsafe { gemm.multiply(Product { a: grad_scores, b, addend, out }) };
            }
            let factors = [
                (grad_scores, sheets.scaled.matrix(&tile.rows)),
                (own(sheets.scores), sheets.grad_output.matrix(&tile.rows)),
            ];
            for (((a, b), sums), grad) in zip(zip(factors, &mut *sheets.sums), &self.grads_by_key) {
                if grad.is_some() {
                    let out = sums.matrix(&tile.keys);
                    // SAFETY: as above.
                    unsafe { gemm.multiply(Product { a: a.t(), b, addend: Some(out), out }) };
                }
            }
        }

        if let Some(grad_query) = &self.grad_query {
            sheets.grad_query.scale(&rows, attention.scale);
            // SAFETY: the caller's promise.
            unsafe { attention.store(gemm, band, sheets.grad_query, grad_query) };
        }
    }

    /// Turns a tile's scores into weights, and the weights' gradients into the scores'.
    #[inline(always)]
    fn differentiate<L: Level>(&self, _: L, band: &Band, tile: &Tile, sheets: &mut Sheets<'_, '_>) {
        let attention = &self.attention;
        let rows = zip(sheets.scores.rows(&tile.rows), sheets.grad_scores.rows(&tile.rows));
        let queries = zip(tile.rows.clone(), attention.queries(band, &tile.positions));
        for ((scores, grads), (row, query)) in zip(rows, queries) {
            let (scores, mean) =
                (attention.visible(scores, query, tile), sheets.means.elements[row]);
            // SAFETY: the argument has an element for each query.
            let logarithm =
                unsafe { *self.logsumexp.at([query.batch, query.head, query.position]) };
            let update = |score: &mut f32, grad: &mut f32, factor: f32| {
                let weight = exp::<L>(*score - logarithm);
                (*score, *grad) = (weight * factor, weight * (*grad * factor - mean));
            };
            if let Some(dropout) = &attention.dropout {
                let factors = &mut sheets.factors.elements[..scores.len()];
                dropout.factors(attention.index(query, tile), factors);
                for ((score, grad), factor) in zip(zip(scores, grads), factors) {
                    update(score, grad, *factor);
                }
            } else {
                for (score, grad) in zip(scores, grads) {
                    update(score, grad, 1.0);
                }
            }
        }
    }

    /// Rounds the sums of a head into the outputs.
    ///
    /// # Safety
    /// They have a row for each key, and no other thread has the head.
    unsafe fn finish(&self, gemm: &Gemm<'_, f32>, head: usize, sums: &mut [Sheet<'_>; 2]) {
        let Attention { groups, keys, .. } = self.attention;
        for (sums, grad) in zip(sums, &self.grads_by_key) {
            if let Some(grad) = grad {
                // SAFETY: the caller's promise.
                unsafe {
                    gemm.copy(grad.at(head / groups, head % groups), sums.matrix(&(0..keys)))
                };
            }
        }
    }
}
