//! `_attention` and `_attention_backward`, on tiles of scores that stay in the cache.
//!
//! A thread takes a *band* of queries through their keys, one *tile* at a time. A band has a row for
//! each position and each of the heads that share the keys, so those are read once for all of them.
//! Everything is computed in f32.

mod backward;
mod dropout;
mod forward;
mod workers;

use std::ops::Range;

use opdock_plugin::{DType, Result};

pub(super) use backward::run as backward;
pub(super) use forward::run as forward;

use super::grid::Grid;
use super::{Call, Tensor};
use crate::gemm::{Gemm, Matrix, Product};
use crate::pool::Work;
use dropout::Dropout;
use workers::{LANES, Sheet};

/// About the most rows in a band. Each tile's keys are packed once for all of them.
const ROWS: usize = 192;
/// The keys in a tile on a causal diagonal, where half of each square is wasted.
const DIAGONAL: usize = 64;
/// The most keys in a tile, however few rows it has.
const WIDEST: usize = 1024;

/// A tensor `[batch, heads, rows, columns]`.
#[derive(Clone, Copy)]
struct Heads {
    first: Matrix,
    strides: [usize; 2],
}

enum Mask {
    Flags(Grid<u8, 4>),
    Terms(Heads),
}

/// The arguments that both passes begin with.
struct Attention {
    query: Heads,
    key: Heads,
    value: Heads,
    mask: Option<Mask>,
    dropout: Option<Dropout>,
    causal: bool,
    scale: f32,
    batch: usize,
    /// The heads of keys, and the query heads that share each.
    groups: usize,
    sharers: usize,
    queries: usize,
    keys: usize,
    /// The features of a key, and of a value.
    depth: usize,
    width: usize,
}

struct Band {
    batch: usize,
    group: usize,
    positions: Range<usize>,
}

struct Tile {
    /// Those of the band that see any of the keys.
    positions: Range<usize>,
    /// Their rows in the band.
    rows: Range<usize>,
    keys: Range<usize>,
}

/// One query of one head.
#[derive(Clone, Copy)]
struct Query {
    batch: usize,
    head: usize,
    position: usize,
}

/// The extents, and the strides with 0 where a tensor broadcasts.
fn dimensions(tensor: &Tensor<'_>) -> Result<[[usize; 4]; 2]> {
    let shape = <[i64; 4]>::try_from(tensor.shape)?.map(|extent| extent as usize);
    let stride = |axis: usize| if shape[axis] == 1 { 0 } else { tensor.strides[axis] as usize };
    Ok([shape, std::array::from_fn(stride)])
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

impl Heads {
    fn new(tensor: Tensor<'_>) -> Result<Self> {
        let [[.., rows, columns], [batch, head, row, column]] = dimensions(&tensor)?;
        let first = Matrix::of(&tensor, 0, [rows, columns], [row, column]);
        Ok(Self { first, strides: [batch, head] })
    }

    fn at(&self, batch: usize, head: usize) -> Matrix {
        self.first.shifted(batch * self.strides[0] + head * self.strides[1])
    }

    /// The rows of a tile's keys.
    fn of_keys(&self, band: &Band, tile: &Tile) -> Matrix {
        self.at(band.batch, band.group).rows(tile.keys.clone())
    }
}

impl Mask {
    fn new(tensor: Tensor<'_>) -> Result<Self> {
        if tensor.dtype != DType::Bool {
            return Heads::new(tensor).map(Self::Terms);
        }
        let [_, strides] = dimensions(&tensor)?;
        Ok(Self::Flags(Grid { strides, ..Grid::new(tensor)? }))
    }
}

impl Attention {
    fn new(call: &Call<'_>) -> Result<Self> {
        let arguments = &call.arguments;
        let (query, key, value) =
            (arguments.tensor(0)?, arguments.tensor(1)?, arguments.tensor(2)?);
        let [[batch, heads, queries, depth], _] = dimensions(&query)?;
        let [[_, groups, keys, width], _] = dimensions(&value)?;
        Ok(Self {
            query: Heads::new(query)?,
            key: Heads::new(key)?,
            value: Heads::new(value)?,
            mask: arguments.optional_tensor(3)?.map(Mask::new).transpose()?,
            dropout: Dropout::new(arguments.real(4)?, arguments.integer(7)?, arguments.integer(8)?),
            causal: arguments.flag(5)?,
            scale: arguments.real(6)? as f32,
            batch,
            groups,
            sharers: heads / groups,
            queries,
            keys,
            depth,
            width,
        })
    }

    /// The forward pass takes two products, and the backward pass five.
    fn work(&self, products: usize) -> Work {
        let (rows, features) = (self.sharers * self.queries, self.depth + self.width);
        // In decoding, the time goes into fetching the keys and values.
        let each =
            rows.saturating_mul(10 * products * features + 500).saturating_add(600 * features);
        Work::picoseconds(self.batch * self.groups * self.keys, each)
    }

    /// The positions in a band.
    fn step(&self) -> usize {
        (ROWS / self.sharers).clamp(1, self.queries)
    }

    /// The bands for each head of keys.
    fn bands(&self) -> usize {
        self.queries.div_ceil(self.step())
    }

    /// `head` counts the heads of keys in the whole batch. The last queries come first, since they
    /// may see the most keys.
    fn band(&self, head: usize, index: usize) -> Band {
        let start = (self.bands() - 1 - index) * self.step();
        let positions = start..self.queries.min(start + self.step());
        Band { batch: head / self.groups, group: head % self.groups, positions }
    }

    /// The shape of the largest tile that has about that many scores at most.
    fn tile_shape(&self, scores: usize) -> [usize; 2] {
        let rows = self.step() * self.sharers;
        let keys = (scores / rows / DIAGONAL * DIAGONAL).clamp(DIAGONAL, WIDEST);
        [rows, keys.min(self.keys)]
    }

    /// The tiles of up to `width` keys that causality leaves. The first has all the band's rows.
    fn tiles(&self, band: &Band, width: usize) -> impl Iterator<Item = Tile> {
        let Range { start, end } = band.positions;
        let seen = if self.causal { self.keys.min(end) } else { self.keys };
        let is_whole = !self.causal || seen <= start + 1;
        let diagonal = if is_whole { seen } else { start / DIAGONAL * DIAGONAL };
        pieces(0..diagonal, width).chain(pieces(diagonal..seen, DIAGONAL)).map(move |keys| {
            let first = if self.causal { start.max(keys.start) } else { start };
            let rows = (first - start) * self.sharers..(end - start) * self.sharers;
            Tile { positions: first..end, rows, keys }
        })
    }

    /// In the order of their rows.
    #[inline(always)]
    fn queries(&self, band: &Band, positions: &Range<usize>) -> impl Iterator<Item = Query> {
        let (batch, heads) = (band.batch, self.heads(band));
        positions.clone().flat_map(move |position| {
            heads.clone().map(move |head| Query { batch, head, position })
        })
    }

    #[inline(always)]
    fn heads(&self, band: &Band) -> Range<usize> {
        band.group * self.sharers..(band.group + 1) * self.sharers
    }

    /// For each head of a band, its rows in a sheet and in a tensor.
    fn by_head(
        &self,
        band: &Band,
        sheet: &mut Sheet<'_>,
        tensor: &Heads,
    ) -> impl Iterator<Item = (Matrix, Matrix)> {
        let (own, positions) =
            (sheet.interleaved(self.sharers, band.positions.len()), &band.positions);
        own.zip(self.heads(band).map(|head| tensor.at(band.batch, head).rows(positions.clone())))
    }

    /// Copies a band's rows of a tensor to a sheet.
    ///
    /// # Safety
    /// The tensor has a row for each query, and the sheet is as wide and has the band's rows.
    unsafe fn load(&self, gemm: &Gemm<'_, f32>, band: &Band, sheet: &mut Sheet<'_>, from: &Heads) {
        // SAFETY: the caller's promise.
        self.by_head(band, sheet, from).for_each(|(own, rows)| unsafe { gemm.copy(own, rows) });
    }

    /// Rounds a sheet into a band's rows of an output.
    ///
    /// # Safety
    /// As for [`load`](Self::load), and no other thread has this band.
    unsafe fn store(&self, gemm: &Gemm<'_, f32>, band: &Band, sheet: &mut Sheet<'_>, to: &Heads) {
        // SAFETY: the caller's promise.
        self.by_head(band, sheet, to).for_each(|(own, rows)| unsafe { gemm.copy(rows, own) });
    }

    /// Writes a tile's scores, the mask's terms included, to the first columns of its rows.
    ///
    /// # Safety
    /// `scaled` holds the band's queries times the scale, and `scores` is as large as the tile.
    unsafe fn score(
        &self,
        gemm: &mut Gemm<'_, f32>,
        (band, tile): (&Band, &Tile),
        scaled: &mut Sheet<'_>,
        scores: &mut Sheet<'_>,
    ) {
        let count = tile.keys.len();
        match &self.mask {
            Some(Mask::Terms(terms)) => {
                for (own, rows) in self.by_head(band, scores, terms) {
                    // SAFETY: the mask broadcasts to the scores, and its strides are 0 there.
                    unsafe { gemm.copy(own.columns(0..count), rows.columns(tile.keys.clone())) };
                }
            }
            Some(Mask::Flags(flags)) => {
                for (row, query) in scores.rows(&tile.rows).zip(self.queries(band, &tile.positions))
                {
                    let first =
                        flags.at([query.batch, query.head, query.position, tile.keys.start]);
                    // SAFETY: as above.
                    unsafe { spell_out(&mut row[..count], first, flags.strides[3]) };
                }
            }
            None => {}
        }
        let (a, b) = (scaled.matrix(&tile.rows), self.key.of_keys(band, tile).t());
        let out = scores.matrix(&tile.rows).columns(0..count);
        // SAFETY: the caller's promise, and the two sheets lie apart.
        unsafe { gemm.multiply(Product { a, b, addend: self.mask.as_ref().map(|_| out), out }) };
    }

    /// A query's scores in a tile, filled up to whole vectors, with -infinity for all it cannot see.
    #[inline(always)]
    fn visible<'s>(&self, row: &'s mut [f32], query: Query, tile: &Tile) -> &'s mut [f32] {
        let Range { start, end } = tile.keys;
        let seen = if self.causal { end.min(query.position + 1) } else { end } - start;
        let row = &mut row[..tile.keys.len().next_multiple_of(LANES)];
        row[seen..].fill(f32::NEG_INFINITY);
        row
    }

    /// The row-major index of a query's first weight in a tile.
    #[inline(always)]
    fn index(&self, Query { batch, head, position }: Query, tile: &Tile) -> u64 {
        let row = (batch * self.groups * self.sharers + head) * self.queries + position;
        row as u64 * self.keys as u64 + tile.keys.start as u64
    }
}

/// Writes the term that each flag stands for.
///
/// # Safety
/// There is a flag for each term, `stride` apart.
unsafe fn spell_out(terms: &mut [f32], flags: *const u8, stride: usize) {
    let mut along = |stride: usize| {
        for (at, term) in terms.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *term = if unsafe { *flags.add(at * stride) } == 0 { f32::NEG_INFINITY } else { 0.0 };
        }
    };
    // Only a constant stride vectorizes.
    if stride == 1 { along(1) } else { along(stride) }
}
