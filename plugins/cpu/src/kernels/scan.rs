//! `core::scan`.

use opdock_plugin::Result;

use super::Call;
use super::grid::Grid;
use crate::device::Cpu;
use crate::number::{Combine, Number, with_reduction};
use crate::pool::{Work, share};

/// The most columns that are scanned side by side.
const STRIP: usize = 1024;
/// The fewest that are worth a thread: a few cache lines.
const NARROW_STRIP: usize = 64;

/// A number, and the type of its running total. An f32 would stall in a long sum.
trait Scanned: Number {
    type Total: Number;

    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
}

macro_rules! scanned {
    ($($type:ty => $total:ty),*) => {$(
        impl Scanned for $type {
            type Total = $total;

            #[inline(always)]
            fn widen(self) -> $total {
                self.into()
            }

            #[inline(always)]
            fn narrow(total: $total) -> Self {
                total as Self
            }
        }
    )*};
}

scanned!(i32 => i32, i64 => i64, f32 => f64, f64 => f64);

pub(super) fn run(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let (source, output) = (call.arguments.tensor(0)?, call.outputs.tensor(0)?);
    let reduction = call.arguments.reduction(1)?;
    let reduction = reduction.ok_or_else(|| opdock_plugin::Error::declined("no reduction"))?;
    with_reduction!(source.dtype, reduction, |T, C| {
        scan::<T, C>(cpu, Grid::new(source)?, Grid::new(output)?);
        Ok(())
    })
}

fn scan<T: Scanned, C: Combine>(cpu: &Cpu, source: Grid<T>, output: Grid<T>) {
    let [outer, length, inner] = source.shape;
    let work = Work::picoseconds(source.numel(), 800);
    let pieces = cpu.pool.large_tasks(Work::picoseconds(length, 800), 4);
    if inner == 1 && pieces > 2 * outer {
        return (0..outer).for_each(|o| {
            long_line::<T, C>(cpu, source.narrow(0, o..o + 1), output.narrow(0, o..o + 1), pieces);
        });
    }
    let wanted = cpu.pool.large_tasks(work, 1).div_ceil(outer);
    let strips = wanted.min(inner / NARROW_STRIP).max(inner.div_ceil(STRIP));
    cpu.pool.split(outer * strips, work, |part| {
        for (o, strip) in part.map(|index| (index / strips, index % strips)) {
            let cut =
                |grid: Grid<T>| grid.narrow(0, o..o + 1).narrow(2, share(inner, strips, strip));
            // SAFETY: the operands are as the ABI says, and each strip has its own outputs.
            unsafe {
                if inner == 1 {
                    line::<T, C>(cut(source), cut(output), C::start());
                } else {
                    columns::<T, C>(cut(source), cut(output));
                }
            }
        }
    });
}

/// Finds the total of each piece, and then scans each from the total of those before it.
fn long_line<T: Scanned, C: Combine>(cpu: &Cpu, source: Grid<T>, output: Grid<T>, pieces: usize) {
    let piece = |grid: Grid<T>, index| grid.narrow(1, share(source.shape[1], pieces, index));
    // SAFETY: the source is as the ABI says.
    let totals = cpu.pool.map(pieces - 1, |index| unsafe { total::<T, C>(piece(source, index)) });
    cpu.pool.run(pieces, &|index| {
        let before = totals[..index].iter().copied().fold(C::start(), C::combine);
        // SAFETY: the operands are as the ABI says, and each piece has its own outputs.
        unsafe { line::<T, C>(piece(source, index), piece(output, index), before) };
    });
}

/// # Safety
/// The line may be read.
unsafe fn total<T: Scanned, C: Combine>(source: Grid<T>) -> T::Total {
    // Several totals, so that no step waits for the one before. Each has a stretch of its own: a
    // product of every other element could overflow where no product of neighbours does.
    const STRETCHES: usize = 4;
    let (length, stretch) = (source.shape[1], source.shape[1] / STRETCHES);
    // SAFETY: the caller's promise.
    let value = |n| unsafe { *source.at([0, n, 0]) }.widen();
    let mut totals = [C::identity(); STRETCHES];
    for n in 0..stretch {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = C::combine(*total, value(index * stretch + n));
        }
    }
    let rest = (STRETCHES * stretch..length).map(value);
    totals.into_iter().chain(rest).fold(C::identity(), C::combine)
}

/// # Safety
/// The source's one line may be read, and the output's written.
#[inline(never)]
unsafe fn line<T: Scanned, C: Combine>(source: Grid<T>, output: Grid<T>, mut total: T::Total) {
    // A few elements are scanned apart from the running total, so that only one step waits for it.
    // That takes a wider total, or their product could overflow where the running one does not.
    let bunch = if size_of::<T::Total>() > size_of::<T>() { 4 } else { 1 };
    let mut scan = |first: usize, count: usize| {
        source.read_ahead([0, first, 0], 1);
        output.read_ahead([0, first, 0], 1);
        let (before, mut within) = (total, None);
        for at in (first..first + count).map(|n| [0, n, 0]) {
            // SAFETY: the caller's promise.
            let value = unsafe { *source.at(at) }.widen();
            let so_far = within.map_or(value, |earlier| C::combine(earlier, value));
            (within, total) = (Some(so_far), C::combine(before, so_far));
            // SAFETY: as above.
            unsafe { *output.at(at) = T::narrow(total) };
        }
    };
    let rest = source.shape[1] % bunch;
    (0..source.shape[1] - rest).step_by(bunch).for_each(|first| scan(first, bunch));
    (source.shape[1] - rest..source.shape[1]).for_each(|last| scan(last, 1));
}

/// # Safety
/// The source's one plane may be read, and the output's written.
unsafe fn columns<T: Scanned, C: Combine>(source: Grid<T>, output: Grid<T>) {
    let mut totals = vec![C::start::<T::Total>(); source.shape[2]];
    for n in 0..source.shape[1] {
        for (i, total) in totals.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                *total = C::combine(*total, (*source.at([0, n, i])).widen());
                *output.at([0, n, i]) = T::narrow(*total);
            }
        }
    }
}
