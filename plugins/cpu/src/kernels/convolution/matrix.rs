//! The matrix of a band's windows: a row for each channel and tap, and a column for each output.

use std::ops::Range;

use super::Target;
use crate::kernels::lanes::{LANES, Lanes, Vectors, with_step};
use crate::kernels::window::{CHUNK, Run, Window};
use crate::simd::{Simd, prefetch_outer};

/// How far ahead in each channel the input is asked for, in elements. A band reads too many
/// channels side by side for the processor to follow.
const AHEAD: usize = 64;

/// Some channels of a batch of contiguous images, counted through all groups.
#[derive(Clone)]
pub(super) struct Channels {
    pub(super) own: Range<usize>,
    pub(super) all: usize,
}

/// Where a matrix's elements lie: in panels of `width` columns, a power of two, whose rows are
/// `pitch` apart. The last chunk of each row is there in full.
#[derive(Clone, Copy)]
pub(super) struct Arrangement {
    width: usize,
    pitch: usize,
}

impl Arrangement {
    pub(super) fn panels(width: usize) -> Self {
        Self { width, pitch: width }
    }

    /// Row by row. An odd number of cache lines keeps the rows from competing for the same sets.
    pub(super) fn rows(columns: usize) -> Self {
        Self { width: 1 << (usize::BITS - 1), pitch: (columns.div_ceil(CHUNK) | 1) * CHUNK }
    }

    pub(super) fn pitch(self) -> usize {
        self.pitch
    }

    /// The place of a column in the first row, in a matrix of that height.
    #[inline(always)]
    fn place(self, column: usize, rows: usize) -> usize {
        (column & !(self.width - 1)) * rows + (column & (self.width - 1))
    }
}

/// A band of a window's outputs, counted through the images, with its runs.
pub(super) struct Band {
    simd: Simd,
    window: Window,
    columns: Range<usize>,
    runs: Vec<Run>,
}

impl Band {
    pub(super) fn new(simd: Simd, window: Window, columns: Range<usize>) -> Self {
        let mut runs = Vec::new();
        window.list_runs(columns.clone(), &mut runs);
        Self { simd, window, columns, runs }
    }

    /// Where the first of those channels begins in the image of a run.
    #[inline(always)]
    fn origins(&self, channels: &Channels) -> impl Fn(&Run) -> usize + use<> {
        let (inputs, first) = (self.window.inputs(), self.columns.start / self.window.outputs());
        let (all, own) = (channels.all, channels.own.start);
        move |run| ((first + run.image()) * all + own) * inputs
    }

    /// Fills the matrix of those channels, with zeros for the padding.
    pub(super) fn unfold(
        &self,
        images: &[f32],
        channels: &Channels,
        matrix: &mut [f32],
        to: Arrangement,
    ) {
        let (inputs, taps, count) = (self.window.inputs(), self.window.taps(), channels.own.len());
        let (origin, rows) = (self.origins(channels), count * taps);
        let last = self.columns.len().next_multiple_of(CHUNK) - 1;
        assert!(
            to.place(last, rows) + (rows - 1) * to.pitch < matrix.len(),
            "the matrix has no room"
        );
        let (matrix, step) = (matrix.as_mut_ptr(), taps * to.pitch);
        with_step!(self.simd, self.window.step(), |it| {
            let (v, mut previous) = (it.vectors, None);
            for run in &self.runs {
                let halves = [0, LANES].map(|half| to.place(run.column() + half, rows));
                let mut row = matrix.wrapping_add(usize::from(run.tap) * to.pitch);
                let (masks, mut start) = (run.masks(), origin(run) as isize + run.start);
                let is_first =
                    previous.replace((run.column(), run.tap)) != Some((run.column(), run.tap));
                for _ in 0..count {
                    prefetch_outer(images.as_ptr().wrapping_offset(start).wrapping_add(AHEAD));
                    let taps = it.load::<2>(images, start);
                    for half in 0..2 {
                        // SAFETY: the vector is in this row of the matrix, which has room.
                        let lanes = unsafe { &mut *row.add(halves[half]).cast::<Lanes>() };
                        let own = v.and(taps[half], masks[half]);
                        *lanes = if is_first { own } else { v.add(*lanes, own) };
                    }
                    (row, start) = (row.wrapping_add(step), start + inputs as isize);
                }
            }
        });
    }

    /// The reverse of [`unfold`](Self::unfold): adds a matrix, row by row, to those channels.
    ///
    /// # Safety
    /// Nothing else touches the channels `held`, which include those, in the band's images.
    pub(super) unsafe fn fold(
        &self,
        images: Target,
        [channels, held]: [&Channels; 2],
        matrix: &[f32],
        pitch: usize,
    ) {
        let (inputs, taps) = (self.window.inputs(), self.window.taps());
        let (origin, skipped) =
            (self.origins(held), (channels.own.start - held.own.start) * inputs);
        with_step!(self.simd, self.window.step(), |it| {
            for run in &self.runs {
                // SAFETY: the caller's promise.
                let own =
                    unsafe { images.slice_mut(origin(run)..origin(run) + held.own.len() * inputs) };
                let (v, mut start) = (it.vectors, skipped as isize + run.start);
                let (masks, mut from) = (run.masks(), usize::from(run.tap) * pitch + run.column());
                for _ in channels.own.clone() {
                    let terms = it.dense().load::<2>(matrix, from as isize);
                    for half in 0..2 {
                        let start = start + (half * LANES * it.step) as isize;
                        it.add_to(own, start, v.and(terms[half], masks[half]));
                    }
                    (from, start) = (from + taps * pitch, start + inputs as isize);
                }
            }
        });
    }
}
