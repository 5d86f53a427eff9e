//! The loops of a reduction, for each type and instruction set.

use std::hint::black_box;

use opdock_plugin::{Reduction, Result, Type};

use super::routine::{BLOCK, Routine, Slot, routine};
use super::stream::STREAMS;
use super::tiling::TILE;
use crate::number::{self, Combine, Number, Sum, with_reduction};
use crate::simd::Level;

/// Reduces each of some rows of terms into its lane of a total. If `fresh`, it replaces
/// what the total held.
///
/// # Safety
/// The total has a lane for each row, and the factors one for each term, of the reducer's type.
/// The machine has the instruction set that it was made for.
pub(super) type Fold = unsafe fn(total: *mut u8, [&Slot; 2], &Extent, fresh: bool);

/// Where the terms of a [`Fold`] lie.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    /// That many rows and columns, end to end.
    Rows([usize; 2]),
    /// One row, as a [`TILE`] from each of [`STREAMS`] parts that begin that many lanes apart.
    Streams(usize),
}

/// The loops of one reduction. Its *terms* are the lanes of one slot, or the products of two.
#[derive(Clone, Copy)]
pub(super) struct Reducer {
    /// Starts a total in each lane from a term.
    pub(super) first: Routine,
    /// Combines a total and a term in each lane.
    pub(super) next: Routine,
    /// Combines two totals in each lane.
    pub(super) merge: Routine,
    pub(super) fold: Fold,
}

impl Reducer {
    pub(super) fn new<L: Level>(ty: Type, reduction: Reduction) -> Result<Self> {
        with_reduction!(ty.dtype(), reduction, |T, C| {
            let merge = routine!(L, |a: T, b: T| C::combine(a, b));
            let first = routine!(L, |a: T| C::combine(C::start(), a));
            Ok(Self { first, next: merge, merge, fold: fold::<L, T, C, false> })
        })
    }

    /// The sum of products of f32, each of which is rounded.
    pub(super) fn dot<L: Level>() -> Self {
        Self {
            first: routine!(L, |a: f32, b: f32| 0.0 + a * b),
            next: routine!(L, |total: f32, a: f32, b: f32| total + a * b),
            merge: routine!(L, |a: f32, b: f32| a + b),
            fold: fold::<L, f32, Sum, true>,
        }
    }
}

/// # Safety
/// As for a [`Fold`].
unsafe fn fold<L: Level, T: Number, C: Combine, const MULTIPLIES: bool>(
    total: *mut u8,
    [a, b]: [&Slot; 2],
    extent: &Extent,
    fresh: bool,
) {
    // SAFETY: the caller's promise.
    unsafe {
        L::assume().compile(
            #[inline(always)]
            move || {
                let [rows, columns] =
                    if let Extent::Rows(shape) = *extent { shape } else { [1, 0] };
                for row in 0..rows {
                    let terms = Terms::<MULTIPLIES>(a.skip(row * columns), b.skip(row * columns));
                    let total = total.cast::<T>().add(row);
                    let start = if fresh { C::start() } else { *total };
                    let own = match *extent {
                        Extent::Rows(_) => terms.reduce::<T, C>(columns),
                        Extent::Streams(spacing) => terms.reduce_streams::<T, C>(spacing),
                    };
                    *total = C::combine(start, own);
                }
            },
        );
    }
}

#[derive(Clone, Copy)]
struct Terms<const MULTIPLIES: bool>(Slot, Slot);

impl<const MULTIPLIES: bool> Terms<MULTIPLIES> {
    /// # Safety
    /// The factors have a block of `T` from that lane on.
    #[inline(always)]
    unsafe fn block<T: Number>(self, first: usize) -> [T; BLOCK] {
        // SAFETY: the caller's promise.
        let (a, b) = unsafe { (self.0.skip(first).block(0), self.1.skip(first).block(0)) };
        if MULTIPLIES { zip(a, b, T::times) } else { a }
    }

    /// Takes in four blocks at once, so that few combinations wait for the one before.
    ///
    /// # Safety
    /// The factors have them, `spacing` lanes apart from `first` on.
    #[inline(always)]
    unsafe fn four<T: Number, C: Combine>(
        self,
        folded: [T; BLOCK],
        first: usize,
        spacing: usize,
    ) -> [T; BLOCK] {
        // SAFETY: the caller's promise.
        let (low, high) = unsafe {
            let low = zip(self.block(first), self.block(first + spacing), C::combine);
            (low, zip(self.block(first + 2 * spacing), self.block(first + 3 * spacing), C::combine))
        };
        let folded = zip(folded, zip(low, high, C::combine), C::combine);
        // Else the compiler vectorizes across blocks, with gathers.
        black_box(());
        folded
    }

    /// # Safety
    /// The factors have the lanes of [`Extent::Streams`], of `T`.
    #[inline(always)]
    unsafe fn reduce_streams<T: Number, C: Combine>(self, spacing: usize) -> T {
        const { assert!(STREAMS == 4) };
        let mut folded = [C::identity::<T>(); BLOCK];
        for block in 0..black_box(TILE / BLOCK) {
            // SAFETY: the caller's promise.
            folded = unsafe { self.four::<T, C>(folded, block * BLOCK, spacing) };
        }
        number::fold(&folded, C::combine)
    }

    /// # Safety
    /// The factors have that many lanes of `T`.
    #[inline(always)]
    unsafe fn reduce<T: Number, C: Combine>(self, count: usize) -> T {
        let mut folded = [C::identity::<T>(); BLOCK];
        // SAFETY: the caller's promise; no block reaches beyond `count`.
        unsafe {
            if count < BLOCK {
                return (0..count).fold(folded[0], |total, lane| {
                    let (a, b): (T, T) = (self.0.lane(0, lane), self.1.lane(0, lane));
                    C::combine(total, if MULTIPLIES { a.times(b) } else { a })
                });
            }
            let mut done = 0;
            while done + 4 * BLOCK <= count {
                (folded, done) = (self.four::<T, C>(folded, done, BLOCK), done + 4 * BLOCK);
            }
            while done < count {
                // The last block may overlap the one before, whose lanes it must not count again.
                let first = done.min(count - BLOCK);
                let mut block = self.block(first);
                for (lane, term) in (0..).zip(&mut block) {
                    *term = if lane < (done - first) as u32 { C::identity() } else { *term };
                }
                (folded, done) = (zip(folded, block, C::combine), done + BLOCK);
                black_box(());
            }
        }
        number::fold(&folded, C::combine)
    }
}

#[inline(always)]
fn zip<T: Copy>(mut a: [T; BLOCK], b: [T; BLOCK], function: impl Fn(T, T) -> T) -> [T; BLOCK] {
    for (a, b) in a.iter_mut().zip(b) {
        *a = function(*a, b);
    }
    a
}
