//! Routines: loops that apply one scalar function to the lanes of a few slots.

use std::hint::black_box;
use std::mem::MaybeUninit;

use crate::simd::Level;

/// The lanes that a routine handles at once: one vector or a few.
pub(super) const BLOCK: usize = 16;
/// The most slots that a routine reads.
pub(super) const MOST_SOURCES: usize = 5;

/// Where a value's lanes lie, one for each element of a tile.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) start: *mut u8,
    /// The bytes from one block to the next. It is 0 for a value that all elements share, which
    /// has just one block: so one routine serves for tensors and scalars in any combination.
    pub(super) pitch: usize,
}

impl Slot {
    /// Lanes of that many bytes each, side by side.
    #[inline(always)]
    pub(super) fn dense(start: *mut u8, size: usize) -> Self {
        Self { start, pitch: size * BLOCK }
    }

    /// The slot without its first lanes.
    #[inline(always)]
    pub(super) fn skip(self, lanes: usize) -> Self {
        Self { start: self.start.wrapping_add(lanes * (self.pitch / BLOCK)), ..self }
    }

    /// # Safety
    /// The slot has a whole block of `T` there.
    #[inline(always)]
    pub(super) unsafe fn block<T>(self, index: usize) -> [T; BLOCK] {
        // SAFETY: the caller's promise.
        unsafe { self.start.add(index * self.pitch).cast::<[T; BLOCK]>().read() }
    }

    /// # Safety
    /// The slot has a `T` there.
    #[inline(always)]
    pub(super) unsafe fn lane<T>(self, block: usize, lane: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.start.add(block * self.pitch).cast::<T>().add(lane).read() }
    }

    /// # Safety
    /// The slot has that many lanes of `T`, and the machine has `L`.
    #[inline(always)]
    pub(super) unsafe fn any<L: Level, T: Copy>(
        self,
        lanes: usize,
        test: impl Fn(T) -> bool,
    ) -> bool {
        let distinct = if self.pitch == 0 { 1 } else { lanes };
        // SAFETY: the caller's promise.
        let (level, lanes) =
            unsafe { (L::assume(), std::slice::from_raw_parts(self.start.cast(), distinct)) };
        level.compile(
            #[inline(always)]
            || lanes.iter().fold(false, |any, &lane| any | test(lane)),
        )
    }
}

/// Computes that many lanes of a step's target.
///
/// # Safety
/// The step's indices are in the table of slots. Those slots have that many lanes of the routine's
/// types, and the target is dense and either apart from each source or the very same lanes. The
/// machine has the instruction set that the routine was made for.
pub(super) type Routine = unsafe fn(&Step, *const Slot, usize);

/// A routine and its slots.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) routine: Routine,
    pub(super) target: u32,
    pub(super) sources: [u32; MOST_SOURCES],
}

impl Step {
    /// # Safety
    /// As for a [`Routine`].
    #[inline(always)]
    pub(super) unsafe fn run(&self, slots: *const Slot, lanes: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.routine)(self, slots, lanes) }
    }

    /// Its target and its first sources.
    ///
    /// # Safety
    /// Its indices are in the table.
    #[inline(always)]
    pub(super) unsafe fn slots<const N: usize>(&self, table: *const Slot) -> (Slot, [Slot; N]) {
        // SAFETY: the caller's promise.
        let slot = |index: u32| unsafe { *table.add(index as usize) };
        (slot(self.target), std::array::from_fn(|source| slot(self.sources[source])))
    }
}

/// Runs a routine on a target and its sources, outside any program.
///
/// # Safety
/// As for a [`Routine`].
#[inline(always)]
pub(super) unsafe fn apply(routine: Routine, slots: &[Slot], lanes: usize) {
    // SAFETY: the caller's promise.
    unsafe { Step { routine, target: 0, sources: [1, 2, 3, 4, 5] }.run(slots.as_ptr(), lanes) }
}

/// The arguments of a scalar function, as a tuple.
pub(super) trait Arguments: Sized {
    /// The body of a routine.
    ///
    /// # Safety
    /// As for a [`Routine`].
    unsafe fn map<R: Copy + Default>(call: Call<'_>, function: impl Fn(Self) -> R);
}

/// What a routine was called with.
pub(super) type Call<'a> = (&'a Step, *const Slot, usize);

macro_rules! arguments {
    ($(($($slot:ident: $type:ident),*))*) => {$(
        impl<$($type: Copy),*> Arguments for ($($type,)*) {
            #[inline(always)]
            unsafe fn map<R: Copy + Default>(call: Call<'_>, function: impl Fn(Self) -> R) {
                let (step, table, lanes) = call;
                // SAFETY: the caller's promise. A block is read whole before any of it is
                // written, so the target may be a source and the loop still vectorizes.
                unsafe {
                    let (target, [$($slot),*]) = step.slots(table);
                    let target = target.start.cast::<R>();
                    if lanes < BLOCK {
                        // The hidden count and the volatile store keep this a short, scalar loop.
                        for lane in 0..black_box(lanes) {
                            target.add(lane).write_volatile(function(($($slot.lane(0, lane),)*)));
                        }
                        return;
                    }
                    // A ragged end is a whole block that overlaps the one before. It is computed
                    // first and stored last, since the target may be a source.
                    let mut end = MaybeUninit::<[R; BLOCK]>::uninit();
                    let (whole, last) = ((0, target.cast::<[R; BLOCK]>(), lanes / BLOCK), lanes - BLOCK);
                    let is_ragged = !lanes.is_multiple_of(BLOCK);
                    let mut part = if is_ragged { (last, end.as_mut_ptr(), 1) } else { whole };
                    loop {
                        let (first, to, blocks) = part;
                        $(let $slot = $slot.skip(first);)*
                        for block in 0..blocks {
                            $(let $slot = $slot.block::<$type>(block);)*
                            let mut results = [R::default(); BLOCK];
                            for (lane, result) in results.iter_mut().enumerate() {
                                *result = function(($($slot[lane],)*));
                            }
                            to.add(block).write(results);
                            // Else the compiler vectorizes across blocks, with gathers.
                            black_box(());
                        }
                        if first == 0 {
                            break;
                        }
                        // Hidden, so that the compiler keeps one copy of the loop for both parts.
                        part = (black_box(0), whole.1, whole.2);
                    }
                    if is_ragged {
                        target.add(last).cast::<[R; BLOCK]>().write(end.assume_init());
                    }
                }
            }
        }
    )*};
}

arguments! {
    (a: A)
    (a: A, b: B)
    (a: A, b: B, c: C)
    (a: A, b: B, c: C, d: D)
    (a: A, b: B, c: C, d: D, e: E)
}

/// # Safety
/// As for a [`Routine`] made for `L`.
#[inline(always)]
pub(super) unsafe fn vectorized<L: Level, A: Arguments, R: Copy + Default>(
    call: Call<'_>,
    function: impl Fn(A) -> R,
) {
    // SAFETY: the caller's promise.
    unsafe {
        L::assume().compile(
            #[inline(always)]
            move || A::map(call, function),
        );
    }
}

/// The routine that applies a closure to each lane, compiled for a [`Level`].
macro_rules! routine {
    ($level:ty, |$($argument:ident: $type:ty),+| $body:expr) => {
        (|step, slots, lanes| {
            // SAFETY: this closure is only ever called as a `Routine`.
            unsafe {
                $crate::program::routine::vectorized::<$level, ($($type,)+), _>(
                    (step, slots, lanes),
                    #[inline(always)]
                    |($($argument,)+)| $body,
                )
            }
        }) as $crate::program::routine::Routine
    };
}

pub(super) use routine;

/// A routine, with a guess at what one lane of it costs.
#[derive(Clone, Copy)]
pub(super) struct Costed {
    pub(super) routine: Routine,
    pub(super) picoseconds: usize,
}

/// The picoseconds for a lane of a [`cheap`] routine.
pub(super) const CHEAP: usize = 30;

/// An instruction or two for each vector.
pub(super) fn cheap(routine: Routine) -> Costed {
    Costed { routine, picoseconds: CHEAP }
}

/// A polynomial or a division for each vector.
pub(super) fn dear(routine: Routine) -> Costed {
    Costed { routine, picoseconds: 250 }
}

/// The routine that applies a closure to one lane after another, for what does not vectorize.
macro_rules! serial {
    (|$($argument:ident: $type:ty),+| $body:expr) => {
        $crate::program::routine::Costed {
            routine: |step, table, lanes| {
                let function = |$($argument: $type),+| $body;
                // SAFETY: this closure is only ever called as a `Routine`.
                unsafe {
                    let (target, [$($argument),+]) = step.slots(table);
                    for lane in 0..lanes {
                        let result = function($($argument.skip(lane).lane(0, 0)),+);
                        std::ptr::write_volatile(target.skip(lane).start.cast(), result);
                    }
                }
            },
            picoseconds: 5000,
        }
    };
}

pub(super) use serial;

/// The routine of a function that vectorizes except for unusual arguments. A tile that has one is
/// computed lane by lane, each by the expression that suits it.
macro_rules! guarded {
    ($level:ty, |$($argument:ident: $type:ty),+| if any $unusual:expr => $slow:expr, else $fast:expr) => {
        $crate::program::routine::dear(|step, table, lanes| {
            let fast = routine!($level, |$($argument: $type),+| $fast);
            let either = serial!(|$($argument: $type),+| {
                if $($unusual($argument))||+ { $slow } else { $fast }
            });
            // SAFETY: this closure is only ever called as a `Routine`, and passes that on.
            unsafe {
                let (_, [$($argument),+]) = step.slots(table);
                let unusual = $($argument.any::<$level, $type>(lanes, $unusual))||+;
                (if unusual { either.routine } else { fast })(step, table, lanes);
            }
        })
    };
}

pub(super) use guarded;
