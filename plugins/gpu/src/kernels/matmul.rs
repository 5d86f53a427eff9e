//! `core::matmul` and `core::matmul_add`: the backend's library if it has one, else our kernels.

use std::fmt;

use opdock_plugin::Result;
use opdock_plugin::abi::OPDOCK_STATUS_DECLINED;

use super::tiles::{self, FACTORS, TILES, Tiles};
use super::view::{View, parameters};
use super::{Call, STRIDED};
use crate::geometry::Geometry;
use crate::memory::Place;
use crate::source::{Source, divisor};
use crate::submission::Submission;
use crate::{Backend, Capabilities, Matrices};

const PRODUCT: &str = include_str!("product.c");

pub(super) struct Variant {
    /// The name of a library to try first.
    library: Option<String>,
    tiles: Tiles,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.library {
            Some(library) => f.write_str(library),
            None => self.tiles.fmt(f),
        }
    }
}

impl super::Variant for Variant {
    fn within(&self, threads: usize) -> Self {
        Self { library: self.library.clone(), tiles: self.tiles.within(threads) }
    }
}

pub(super) fn variants(device: &Capabilities) -> Vec<Variant> {
    let all = Tiles::candidates(device, 64, &[4, 1, 6]);
    let library = device.matmul_library.clone().map(|name| (Some(name), all[0]));
    let all = library.into_iter().chain(all.iter().map(|&tiles| (None, tiles)));
    all.map(|(library, tiles)| Variant { library, tiles }).collect()
}

pub(super) fn run<B: Backend>(
    submission: &Submission<'_, B>,
    call: &Call<'_, B>,
    variant: &Variant,
) -> Result<()> {
    let product = Product::new(call, None, View::of(call.outputs.tensor(0)?)?)?;
    let [left, right, out] = [product.left, product.right, product.out].map(matrices);
    let library = || submission.record(submission.backend().matmul(&left, &right, &out)?);
    product.enqueue(submission, variant, library)
}

pub(super) fn run_adding<'a, B: Backend>(
    submission: &Submission<'a, B>,
    call: &Call<'a, B>,
    variant: &Variant,
) -> Result<()> {
    let addend = call.arguments.optional_tensor(2)?.map(View::of).transpose()?;
    let product = Product::new(call, addend, View::of(call.arguments.tensor(3)?)?)?;
    product.enqueue(submission, variant, || product.in_library(submission, variant.tiles))
}

type Matrix<'a, B> = View<'a, <B as Backend>::Memory, 3>;

/// `out = left × right + addend`.
struct Product<'a, B: Backend> {
    left: Matrix<'a, B>,
    right: Matrix<'a, B>,
    addend: Option<Matrix<'a, B>>,
    out: Matrix<'a, B>,
}

impl<'a, B: Backend> Product<'a, B> {
    fn new(call: &Call<'a, B>, addend: Option<Matrix<'a, B>>, out: Matrix<'a, B>) -> Result<Self> {
        let [left, right] = [0, 1].map(|n| call.arguments.tensor(n).and_then(View::of));
        Ok(Self { left: left?, right: right?, addend, out })
    }

    fn transposed(&self) -> Self {
        Self {
            left: self.right.transposed(),
            right: self.left.transposed(),
            addend: self.addend.map(View::transposed),
            out: self.out.transposed(),
        }
    }

    fn enqueue(
        &self,
        submission: &Submission<'_, B>,
        variant: &Variant,
        library: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match variant.library.is_some().then(library) {
            Some(Err(error)) if error.status() == OPDOCK_STATUS_DECLINED => {}
            Some(queued) => return queued,
            None => {}
        }
        let geometry = geometry(submission, variant.tiles);
        // A CPU's one thread would cross a cache line with each term.
        let suits =
            |it: &Self| it.out.shape[1] == 1 && (it.is_contiguous() || !geometry.is_serial());
        match [self, &self.transposed()].into_iter().find(|it| suits(it)) {
            Some(product) => product.of_vector(submission, geometry),
            None => self.by_tiles(submission, variant.tiles),
        }
    }

    /// A library adds only to what `out` holds, and writes only dense rows. So it either finds the
    /// addend there, or leaves its sums in scratch memory for one more kernel.
    fn in_library(&self, submission: &Submission<'a, B>, tiles: Tiles) -> Result<()> {
        let multiply = |product: &Self, accumulates| {
            let [left, right, out] = [product.left, product.right, product.out].map(matrices);
            submission.record(submission.backend().matmul_add(&left, &right, &out, accumulates)?)
        };
        let transposed = self.transposed();
        let direct = [self, &transposed].into_iter().find(|it| has_dense_rows(&it.out));
        let fits = self.addend.is_none_or(|it| it.dtype.size() <= self.out.dtype.size());
        if let Some(product) = direct.filter(|_| fits) {
            if product.addend.is_some_and(|addend| !addend.is_same_as(&product.out)) {
                product.add(submission, tiles, None)?;
            }
            return multiply(product, product.addend.is_some());
        }
        let dtype = tiles::wide(self.left.dtype);
        let sums = submission.scratch(self.out.numel() * dtype.size())?;
        multiply(&Self { out: View::contiguous(sums, dtype, self.out.shape), ..*self }, false)?;
        self.add(submission, tiles, Some(sums))
    }

    /// Stores the addend in `out`, plus the contiguous `sums` if there are any.
    fn add(
        &self,
        submission: &Submission<'_, B>,
        tiles: Tiles,
        sums: Option<Place<'a, B::Memory>>,
    ) -> Result<()> {
        let (geometry, [_, rows, columns]) = (geometry(submission, tiles), self.out.shape);
        let (count, files) =
            (self.out.numel(), &[STRIDED, FACTORS, PRODUCT, include_str!("addend.c")]);
        let (span, blocks) = geometry.spread(count);
        let words = [sums.is_some().into(), divisor(rows), divisor(columns), count, span];
        let left = View { place: sums.unwrap_or(self.left.place), ..self.left };
        let kernel = Source::new("opdock_addend", geometry.threads, files);
        Self { left, ..*self }.launch(submission, kernel, blocks, &words)
    }

    /// Whether the terms of a sum are neighbours in `right`, or at least nearer than its columns.
    fn is_contiguous(&self) -> bool {
        let [_, down, across] = self.right.strides;
        down <= across || across == 0
    }

    fn of_vector(&self, submission: &Submission<'_, B>, geometry: Geometry) -> Result<()> {
        let (left, right, size) = (self.left, self.right, self.left.dtype.size());
        let width = geometry.pack_width(size);
        let alignment = if geometry.is_serial() { 1 } else { width };
        let starts = [left.place.offset / size, right.place.offset / size];
        let starts = [starts[0], starts[1], left.strides[0], right.strides[0], right.strides[2]];
        let is_packed = [left.strides[2], right.strides[1]] == [1, 1]
            && starts.iter().all(|start| start % alignment == 0);
        let (width, alignment) = if is_packed { (width, alignment) } else { (1, 1) };
        let (results, contiguous) = (self.out.numel(), self.is_contiguous());
        let lanes = geometry.lanes(results, left.shape[2].div_ceil(4 * width), contiguous);
        let files = &[STRIDED, FACTORS, PRODUCT, include_str!("matvec.c")];
        let kernel = Source::new("opdock_matvec", geometry.threads, files)
            .define("WIDTH", width)
            .define("PACK_ALIGNMENT", alignment);
        let blocks = results.div_ceil(geometry.threads / lanes);
        self.launch(submission, kernel, blocks, &[results, lanes, contiguous.into()])
    }

    fn by_tiles(&self, submission: &Submission<'_, B>, tiles: Tiles) -> Result<()> {
        let [batch, rows, columns] = self.out.shape;
        let files = &[STRIDED, FACTORS, TILES, PRODUCT, include_str!("matmul.c")];
        let kernel =
            tiles.define(Source::new("opdock_matmul", tiles.threads(), files), self.left.dtype);
        let blocks = batch * rows.div_ceil(tiles.tile) * columns.div_ceil(tiles.tile);
        self.launch(submission, kernel, blocks, &[])
    }

    /// Queues a kernel that takes `PRODUCT_PARAMETERS`, and then `own` words.
    fn launch(
        &self,
        submission: &Submission<'_, B>,
        kernel: Source,
        blocks: usize,
        own: &[usize],
    ) -> Result<()> {
        let Self { left, right, addend, out } = *self;
        let kind = |view: Matrix<'_, B>| if view.dtype == left.dtype { 1 } else { 2 };
        let (index, places, mut words) = parameters(&[left, right, addend.unwrap_or(out), out]);
        words.extend([
            addend.map_or(0, kind),
            kind(out),
            out.shape[1],
            left.shape[2],
            out.shape[2],
        ]);
        words.extend(own);
        submission.launch(&tiles::factors(kernel.index(index), left.dtype), blocks, &places, &words)
    }
}

fn geometry<B: Backend>(submission: &Submission<'_, B>, tiles: Tiles) -> Geometry {
    Geometry::new(tiles.threads(), submission.capabilities())
}

fn has_dense_rows<M>(view: &View<'_, M, 3>) -> bool {
    let ([_, rows, columns], [_, down, across]) = (view.shape, view.strides);
    (columns == 1 || across == 1) && (rows == 1 || down >= columns)
}

/// A stride that is never taken is what it would be in a contiguous tensor.
fn matrices<M>(view: View<'_, M, 3>) -> Matrices<'_, M> {
    let View { place: Place { memory, offset }, dtype, shape, .. } = view;
    let dense = View::contiguous(view.place, dtype, shape).strides;
    let strides = [0, 1, 2].map(|d| if shape[d] == 1 { dense[d] } else { view.strides[d] } as i64);
    Matrices { memory, offset, dtype, shape: shape.map(|extent| extent as i64), strides }
}
