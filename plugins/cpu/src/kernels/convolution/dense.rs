//! A convolution as matrix products, with the windows unfolded a cache's worth at a time.
//!
//! The columns of each product are the outputs of all the images, so small images make wide
//! matrices too. On the way forward, windows are unfolded straight into the microkernel's panels.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use opdock_plugin::Result;

use super::matrix::{Arrangement, Band, Channels};
use super::{Convolution, Target, scratch};
use crate::gemm::{Gemm, Matrix, Product};
use crate::kernels::Call;
use crate::kernels::grid::lines;
use crate::kernels::window::{CHUNK, Window};
use crate::pool::{Work, share};

/// The elements of an unfolded block, which takes half of a small second-level cache.
const BLOCK: usize = 1 << 16;
/// The columns of a band. The narrower it is, the more often the weight is read.
const BAND: Range<usize> = 256..1024;
/// The rows of a block that is folded, which shares that cache with the panels.
const FOLDED_ROWS: usize = 96;
/// A task reads the whole weight, so it takes at least this many columns where it can.
const LEAST_COLUMNS: usize = 768;
/// From this many outputs on, each image of a 1x1 convolution is a product of its own.
const WIDE_PLANE: usize = 192;
/// Up to this many elements, each task may sum a weight's gradient of its own.
const SMALL_WEIGHT: usize = 1 << 16;

/// A range in equal parts of at most `most`, each of whole grains but for the last.
#[derive(Clone)]
struct Cuts {
    whole: Range<usize>,
    grain: usize,
    count: usize,
}

impl Cuts {
    fn at_most(whole: Range<usize>, most: usize, grain: usize) -> Self {
        let count = whole.len().div_ceil(grain).div_ceil((most / grain).max(1));
        Self { whole, grain, count }
    }

    /// Into that many parts, as far as there are grains.
    fn into(whole: Range<usize>, count: usize, grain: usize) -> Self {
        Self { count: count.clamp(1, whole.len().div_ceil(grain)), whole, grain }
    }

    fn part(&self, index: usize) -> Range<usize> {
        let grains = share(self.whole.len().div_ceil(self.grain), self.count, index);
        let place = |grains: usize| self.whole.end.min(self.whole.start + grains * self.grain);
        place(grains.start)..place(grains.end)
    }

    fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(|index| self.part(index))
    }

    /// The most in one part, with its last grain filled up.
    fn longest(&self) -> usize {
        self.part(0).len().next_multiple_of(self.grain)
    }
}

impl Convolution<'_> {
    fn threads(&self) -> usize {
        self.cpu.pool.large_tasks(self.work(), 1)
    }

    /// The columns that a band is a multiple of.
    fn grain(&self) -> usize {
        self.cpu.gemms.get::<f32>().width().max(CHUNK)
    }

    /// Runs each of `0..units` with a multiplier and two scratch arrays of those lengths.
    fn run(
        &self,
        call: &Call<'_>,
        units: usize,
        lengths: [usize; 2],
        unit: impl Fn(usize, &mut Gemm<'_, f32>, [&mut [f32]; 2]) + Sync,
    ) -> Result<()> {
        let [first, second] = lengths.map(|length| (length + 1).next_multiple_of(CHUNK));
        let (threads, next) = (self.threads().min(units), AtomicUsize::new(0));
        let scratch = scratch(call, threads * (first + second))?;
        self.cpu.pool.run(threads, &|task| {
            let start = task * (first + second);
            // SAFETY: each task has its own part of the scratch.
            let own = unsafe { scratch.slice_mut(start..start + first + second) };
            let ((first, second), mut gemm) = (own.split_at_mut(first), self.cpu.gemms.get());
            while let Some(index) =
                Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&it| it < units)
            {
                unit(index, &mut gemm, [first, second]);
            }
        });
        Ok(())
    }

    /// Some of a group's channels in the input.
    fn channels_of(&self, group: usize, own: Range<usize>) -> Channels {
        let first = group * self.channels;
        Channels { own: first + own.start..first + own.end, all: self.groups * self.channels }
    }

    /// A group's channels in the output.
    fn filters_of(&self, group: usize) -> Channels {
        Channels {
            own: group * self.filters..(group + 1) * self.filters,
            all: self.groups * self.filters,
        }
    }

    /// A group's `[filters, channels x taps]` in a weight.
    fn weight(&self, weight: *const f32, group: usize) -> Matrix {
        let depth = self.channels * self.window.taps();
        Matrix::new(
            weight.wrapping_add(group * self.filters * depth),
            [self.filters, depth],
            [depth, 1],
        )
    }

    /// The rows that some channels have in a matrix of windows.
    fn rows(&self, channels: &Range<usize>) -> Range<usize> {
        channels.start * self.window.taps()..channels.end * self.window.taps()
    }
}

/// Each image's part of some columns, as a matrix of those channels where they lie, and the columns
/// that it has among them.
fn in_place(
    images: *const f32,
    channels: &Channels,
    plane: usize,
    columns: &Range<usize>,
) -> impl Iterator<Item = (Matrix, Range<usize>)> {
    lines(columns.clone(), plane).map(move |(image, part)| {
        let start =
            images.wrapping_add((image * channels.all + channels.own.start) * plane + part.start);
        let first = image * plane + part.start - columns.start;
        (
            Matrix::new(start, [channels.own.len(), part.len()], [plane, 1]),
            first..first + part.len(),
        )
    })
}

/// That matrix, if the columns are all in one image.
fn in_one_image(
    images: *const f32,
    channels: &Channels,
    plane: usize,
    columns: &Range<usize>,
) -> Option<Matrix> {
    let (matrix, own) = in_place(images, channels, plane, columns).next()?;
    (own.len() == columns.len()).then_some(matrix)
}

/// A matrix in scratch, row by row.
fn by_rows(scratch: *const f32, shape: [usize; 2]) -> Matrix {
    Matrix::new(scratch, shape, [Arrangement::rows(shape[1]).pitch(), 1])
}

pub(super) fn apply(
    c: &Convolution<'_>,
    call: &Call<'_>,
    input: &[f32],
    weight: &[f32],
    bias: Option<&[f32]>,
    output: Target,
) -> Result<()> {
    multiply(c, call, input, |group| c.weight(weight.as_ptr(), group), bias, output)
}

/// As [`apply`], with a function that gives each group's weight.
fn multiply(
    c: &Convolution<'_>,
    call: &Call<'_>,
    input: &[f32],
    weight: impl Fn(usize) -> Matrix + Sync,
    bias: Option<&[f32]>,
    output: Target,
) -> Result<()> {
    let (outputs, taps) = (c.window.outputs(), c.window.taps());
    if c.window.is_pointwise() && outputs >= WIDE_PLANE {
        let product = |index: usize| {
            let (group, shape) = (index % c.groups, [c.filters, outputs]);
            let planes = |start: *const f32, count: usize| {
                let start = start.wrapping_add(index * count * outputs);
                Matrix::new(start, [count, outputs], [outputs, 1])
            };
            let addend =
                bias.map(|it| Matrix::new(it[group * c.filters..].as_ptr(), shape, [1, 0]));
            let (b, out) = (planes(input.as_ptr(), c.channels), planes(output.at(0), c.filters));
            Product { a: weight(group), b, addend, out }
        };
        // SAFETY: each matrix lies in its tensor, and each product has its own planes of the output.
        unsafe { c.cpu.gemms.multiply_batch::<f32>(&c.cpu.pool, c.images * c.groups, product) };
        return Ok(());
    }
    let width = (BLOCK / (c.channels * taps)).clamp(BAND.start, BAND.end);
    let bands = Cuts::at_most(0..c.images * outputs, width, c.grain());
    let blocks = Cuts::at_most(0..c.channels, BLOCK / bands.longest() / taps, 1);
    // Where the bands are too few to go round, the filters are shared out too.
    let (units, threads) = (c.groups * bands.count, c.threads());
    let is_even =
        |parts: &usize| (units * parts).next_multiple_of(threads) <= units * parts * 17 / 16;
    let parts = Cuts::into(0..c.filters, (1..threads).find(is_even).unwrap_or(threads), CHUNK);
    let pitch = Arrangement::rows(bands.longest()).pitch();
    let lengths =
        [blocks.longest() * taps * bands.longest(), parts.longest().min(c.filters) * pitch];
    c.run(call, units * parts.count, lengths, |unit, gemm, [panels, spare]| {
        let (part, unit) = (parts.part(unit % parts.count), unit / parts.count);
        let (group, columns) = (unit / bands.count, bands.part(unit % bands.count));
        let (first, shape) = (group * c.filters, [part.len(), columns.len()]);
        let filters = Channels { own: first + part.start..first + part.end, ..c.filters_of(group) };
        let direct = in_one_image(output.at(0), &filters, outputs, &columns);
        let out = direct.unwrap_or(by_rows(spare.as_mut_ptr(), shape));
        let mut addend =
            bias.map(|bias| Matrix::new(bias[filters.own.clone()].as_ptr(), shape, [1, 0]));
        let (band, a) =
            (Band::new(c.cpu.simd(), c.window, columns.clone()), weight(group).rows(part));
        for block in blocks.parts() {
            let rows = c.rows(&block);
            band.unfold(
                input,
                &c.channels_of(group, block),
                panels,
                Arrangement::panels(gemm.width()),
            );
            let b = gemm.panels(panels, [rows.len(), columns.len()]);
            // SAFETY: each matrix lies in its tensor or the scratch, and `out` is this unit's own.
            unsafe { gemm.multiply_packed(a.columns(rows), b, addend.replace(out), out) };
        }
        for (image, own) in
            in_place(output.at(0), &filters, outputs, &columns).filter(|_| direct.is_none())
        {
            // SAFETY: as above.
            unsafe { gemm.copy(image, out.columns(own)) };
        }
    })
}

pub(super) fn adjoint(
    c: &Convolution<'_>,
    call: &Call<'_>,
    output: &[f32],
    weight: &[f32],
    bias: Option<&[f32]>,
    input: Target,
) -> Result<()> {
    let (inputs, outputs, taps) = (c.window.inputs(), c.window.outputs(), c.window.taps());
    let turned = |group| c.weight(weight.as_ptr(), group).t();
    if c.window.is_pointwise() {
        let reverse = Convolution { channels: c.filters, filters: c.channels, ..*c };
        return multiply(&reverse, call, output, turned, bias, input);
    }
    // Windows overlap, so a unit has whole planes of the input.
    let wanted = c.cpu.pool.large_tasks(c.work(), 2).div_ceil(c.groups);
    let batches = Cuts::into(0..c.images, wanted.min(c.images * outputs / LEAST_COLUMNS), 1);
    let parts = Cuts::into(0..c.channels, c.threads().div_ceil(c.groups * batches.count), 1);
    let (grain, height) = (c.grain(), (FOLDED_ROWS / taps).max(1));
    let width = (BLOCK / 2 / c.filters)
        .clamp(BAND.start, 2 * BAND.start)
        .min((c.images * outputs).next_multiple_of(grain));
    let lengths = [c.filters * width, height * taps * Arrangement::rows(width).pitch()];
    c.run(call, c.groups * batches.count * parts.count, lengths, |unit, gemm, [panels, spare]| {
        let (part, unit) = (parts.part(unit % parts.count), unit / parts.count);
        let (group, images) = (unit / batches.count, batches.part(unit % batches.count));
        let (held, mut started) = (c.channels_of(group, part.clone()), images.start);
        for columns in
            Cuts::at_most(images.start * outputs..images.end * outputs, width, grain).parts()
        {
            let reached = columns.end.div_ceil(outputs);
            for image in std::mem::replace(&mut started, reached)..reached {
                for channel in held.own.clone() {
                    let start = (image * held.all + channel) * inputs;
                    // SAFETY: the plane is this unit's own.
                    unsafe { input.slice_mut(start..start + inputs) }
                        .fill(bias.map_or(0.0, |it| it[channel]));
                }
            }
            let grads = Band::new(c.cpu.simd(), Window::pointwise(outputs), columns.clone());
            grads.unfold(output, &c.filters_of(group), panels, Arrangement::panels(gemm.width()));
            let b = gemm.panels(panels, [c.filters, columns.len()]);
            let (band, pitch) = (
                Band::new(c.cpu.simd(), c.window, columns.clone()),
                Arrangement::rows(columns.len()).pitch(),
            );
            for block in Cuts::at_most(part.clone(), height, 1).parts() {
                let rows = c.rows(&block);
                let out = by_rows(spare.as_mut_ptr(), [rows.len(), columns.len()]);
                // SAFETY: each matrix lies in its tensor or the scratch, and the planes are this unit's own.
                unsafe {
                    gemm.multiply_packed(turned(group).rows(rows), b, None, out);
                    band.fold(input, [&c.channels_of(group, block), &held], spare, pitch);
                }
            }
        }
    })
}

pub(super) fn weight_gradient(
    c: &Convolution<'_>,
    call: &Call<'_>,
    input: &[f32],
    output: &[f32],
    weight: Target,
) -> Result<()> {
    let (outputs, taps) = (c.window.outputs(), c.window.taps());
    let (size, columns) = (c.groups * c.filters * c.channels * taps, c.images * outputs);
    // Units share out the channels, or else the columns, whose gradients are summed at the end.
    let wanted = c.threads().div_ceil(c.groups);
    let is_small = size <= SMALL_WEIGHT || c.channels < wanted;
    let spans =
        Cuts::into(0..columns, if is_small { wanted.min(columns / BAND.start) } else { 1 }, CHUNK);
    let parts = Cuts::into(0..c.channels, wanted.div_ceil(spans.count), 1);
    let others = if spans.count > 1 { scratch(call, (spans.count - 1) * size)? } else { weight };
    let width = BAND.start.min(columns.next_multiple_of(CHUNK));
    let (height, pitch) =
        ((BLOCK / width / taps).clamp(1, c.channels), Arrangement::rows(width).pitch());
    c.run(
        call,
        c.groups * spans.count * parts.count,
        [height * taps * pitch, c.filters * pitch],
        |unit, gemm, [windows, spare]| {
            let (part, unit) = (parts.part(unit % parts.count), unit / parts.count);
            let (group, span) = (unit / spans.count, unit % spans.count);
            let sums = c
                .weight(span.checked_sub(1).map_or(weight.at(0), |it| others.at(it * size)), group);
            for (index, columns) in
                Cuts::at_most(spans.part(span), width, CHUNK).parts().enumerate()
            {
                let (filters, rows) = (c.filters_of(group), Arrangement::rows(columns.len()));
                let a = in_one_image(output.as_ptr(), &filters, outputs, &columns).unwrap_or_else(
                    || {
                        let grads =
                            Band::new(c.cpu.simd(), Window::pointwise(outputs), columns.clone());
                        grads.unfold(output, &filters, spare, rows);
                        by_rows(spare.as_ptr(), [c.filters, columns.len()])
                    },
                );
                let band = Band::new(c.cpu.simd(), c.window, columns.clone());
                for block in Cuts::at_most(part.clone(), height, 1).parts() {
                    let (out, channels) =
                        (sums.columns(c.rows(&block)), c.channels_of(group, block));
                    let whole = in_one_image(input.as_ptr(), &channels, outputs, &columns);
                    let b = whole.filter(|_| c.window.is_pointwise()).unwrap_or_else(|| {
                        band.unfold(input, &channels, windows, rows);
                        by_rows(windows.as_ptr(), [channels.own.len() * taps, columns.len()])
                    });
                    // SAFETY: each matrix lies in its tensor or the scratch, and `out` is this unit's own.
                    unsafe {
                        gemm.multiply(Product {
                            a,
                            b: b.t(),
                            addend: (index > 0).then_some(out),
                            out,
                        })
                    };
                }
            }
        },
    )?;
    c.cpu.pool.split(size, Work::picoseconds(size, 200 * (spans.count - 1)), |own| {
        for other in 0..spans.count - 1 {
            // SAFETY: each task has its own part of the gradient, and the others are complete.
            let (sums, terms) = unsafe {
                (
                    weight.slice_mut(own.clone()),
                    others.slice(other * size + own.start..other * size + own.end),
                )
            };
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    });
    Ok(())
}
