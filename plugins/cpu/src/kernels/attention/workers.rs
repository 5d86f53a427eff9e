//! The threads of one call, each with working memory from the host's pool.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use opdock_plugin::Result;

use crate::buffer::{LINE, Shared};
use crate::device::Cpu;
use crate::gemm::{Gemm, Matrix};
use crate::kernels::Call;
use crate::pool::Work;

/// The f32 in a cache line, which is also the widest vector.
pub(super) const LANES: usize = LINE / size_of::<f32>();

/// A matrix in working memory, whose rows are padded to whole cache lines.
pub(super) struct Sheet<'a> {
    pub(super) elements: &'a mut [f32],
    columns: usize,
}

/// Threads that each have `N` sheets.
pub(super) struct Workers<'a, const N: usize> {
    cpu: &'a Cpu,
    count: usize,
    shapes: [[usize; 2]; N],
    memory: Shared<f32>,
}

/// An odd number of cache lines, so that a column is spread over all the sets of a cache.
#[inline(always)]
fn pitch(columns: usize) -> usize {
    (columns.div_ceil(LANES) | 1) * LANES
}

/// The elements in sheets of those shapes.
pub(super) fn length(shapes: &[[usize; 2]]) -> usize {
    shapes.iter().map(|&[rows, columns]| rows * pitch(columns)).sum()
}

/// Memory with any content, until the call returns.
pub(super) fn scratch(call: &Call<'_>, elements: usize) -> Result<Shared<f32>> {
    Ok(Shared::new(call.context.scratch(elements * size_of::<f32>())?.start().cast()))
}

impl Sheet<'_> {
    /// Those rows, with their padding.
    #[inline(always)]
    pub(super) fn rows(&mut self, rows: &Range<usize>) -> impl Iterator<Item = &mut [f32]> {
        let pitch = pitch(self.columns);
        self.elements[rows.start * pitch..rows.end * pitch].chunks_exact_mut(pitch)
    }

    /// Those rows without it. Each of these is valid until the sheet is next borrowed.
    pub(super) fn matrix(&mut self, rows: &Range<usize>) -> Matrix {
        let (shape, pitch) = ([rows.len(), self.columns], pitch(self.columns));
        let own = &mut self.elements[rows.start * pitch..rows.end * pitch];
        Matrix::new(own.as_mut_ptr(), shape, [pitch, 1])
    }

    /// `count` matrices of that many rows, which take turns.
    pub(super) fn interleaved(
        &mut self,
        count: usize,
        rows: usize,
    ) -> impl Iterator<Item = Matrix> + use<> {
        let (shape, pitch) = ([rows, self.columns], pitch(self.columns));
        let own = &mut self.elements[..count * rows * pitch];
        let first = Matrix::new(own.as_mut_ptr(), shape, [count * pitch, 1]);
        (0..count).map(move |turn| first.shifted(turn * pitch))
    }

    #[inline(always)]
    pub(super) fn scale(&mut self, rows: &Range<usize>, factor: f32) {
        let columns = self.columns;
        for row in self.rows(rows) {
            row[..columns].iter_mut().for_each(|element| *element *= factor);
        }
    }
}

impl<'a, const N: usize> Workers<'a, N> {
    /// As many as that much work in that many jobs can keep busy.
    pub(super) fn new(
        cpu: &'a Cpu,
        call: &'a Call<'_>,
        (work, jobs): (Work, usize),
        shapes: [[usize; 2]; N],
    ) -> Result<Self> {
        let count = cpu.pool.large_tasks(work, 1).min(jobs);
        Ok(Self { cpu, count, shapes, memory: scratch(call, count * length(&shapes))? })
    }

    /// Starts `job` for each of `0..jobs` in order, on whichever thread is free.
    pub(super) fn run(
        &mut self,
        jobs: usize,
        job: impl Fn(usize, &mut Gemm<'_, f32>, &mut [Sheet<'_>; N]) + Sync,
    ) {
        let (next, each) = (AtomicUsize::new(0), length(&self.shapes));
        self.cpu.pool.run(self.count, &|worker| {
            // SAFETY: the scratch has that much for each worker, and outlives `self`.
            let mut memory = unsafe { self.memory.slice_mut(worker * each..(worker + 1) * each) };
            let mut sheets = self.shapes.map(|shape @ [_, columns]| {
                let elements = memory.split_off_mut(..length(&[shape])).expect("it was counted");
                Sheet { elements, columns }
            });
            let mut gemm = self.cpu.gemms.get::<f32>();
            while let Some(index) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&i| i < jobs)
            {
                job(index, &mut gemm, &mut sheets);
            }
        });
    }
}
