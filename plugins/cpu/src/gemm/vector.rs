//! The vectors that the inner loops are written in, and those that any processor has.
//!
//! A microkernel must keep every register busy, which the vectorizer cannot be trusted with.

use std::marker::PhantomData;

use half::{bf16, f16};
use opdock_plugin::DType;

use super::matrix::Element;
use crate::number::{Number, from_bf16, to_bf16};
use crate::simd::{Level, SQUARE};

/// Some lanes of sums.
///
/// # Safety
/// Every method needs a machine with the vector's [`Level`]. A pointer leads to `LANES` elements,
/// whose type `E` is `Lane`, or f16 or bf16 if that is f32.
pub(super) trait Vector: Copy {
    type Level: Level;
    type Lane: Lane;
    /// The vector that copies and transposes its lanes.
    type Square: Square<Lane = Self::Lane>;
    const LANES: usize;

    unsafe fn splat(value: Self::Lane) -> Self;
    unsafe fn load<E: Element>(from: *const E) -> Self;
    unsafe fn store<E: Element>(self, to: *mut E);
    unsafe fn add(self, other: Self) -> Self;
    /// `self * factor + term`.
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The sum of the lanes.
    unsafe fn total(self) -> Self::Lane;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::splat(Self::Lane::default()) }
    }
}

/// A vector of [`SQUARE`] lanes.
pub(super) trait Square: Vector {
    /// # Safety
    /// As for any method of a [`Vector`].
    unsafe fn transpose(rows: [Self; SQUARE]) -> [Self; SQUARE];
}

/// A type that sums are kept in.
pub(crate) trait Lane: Number + Element {
    /// # Safety
    /// The pointer is valid, and `E` is this type, or f16 or bf16 if this is f32.
    #[inline(always)]
    unsafe fn read<E: Element>(from: *const E) -> Self {
        // SAFETY: the caller's promise.
        unsafe { *from.cast() }
    }

    /// # Safety
    /// As for [`read`](Self::read).
    #[inline(always)]
    unsafe fn write<E: Element>(self, to: *mut E) {
        // SAFETY: the caller's promise.
        unsafe { *to.cast() = self }
    }

    #[inline(always)]
    fn times_plus<L: Level>(self, factor: Self, term: Self) -> Self {
        self.times(factor).plus(term)
    }
}

impl Lane for i32 {}
impl Lane for i64 {}

impl Lane for f64 {
    #[inline(always)]
    fn times_plus<L: Level>(self, factor: Self, term: Self) -> Self {
        if L::FUSES { self.mul_add(factor, term) } else { self * factor + term }
    }
}

impl Lane for f32 {
    #[inline(always)]
    unsafe fn read<E: Element>(from: *const E) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match E::DTYPE {
                DType::F16 => (*from.cast::<f16>()).to_f32(),
                DType::BF16 => from_bf16(*from.cast()),
                _ => *from.cast(),
            }
        }
    }

    #[inline(always)]
    unsafe fn write<E: Element>(self, to: *mut E) {
        // SAFETY: the caller's promise.
        unsafe {
            match E::DTYPE {
                DType::F16 => *to.cast() = f16::from_f32(self),
                DType::BF16 => *to.cast() = bf16::from_bits(to_bf16(self)),
                _ => *to.cast() = self,
            }
        }
    }

    #[inline(always)]
    fn times_plus<L: Level>(self, factor: Self, term: Self) -> Self {
        L::mul_add(self, factor, term)
    }
}

/// An array, which the compiler vectorizes as well as it can for the level `L`.
#[derive(Clone, Copy)]
pub(super) struct Portable<L, T, const N: usize>([T; N], PhantomData<L>);

impl<L: Level, T: Lane, const N: usize> Portable<L, T, N> {
    #[inline(always)]
    pub(super) fn from_lanes(lane: impl Fn(usize) -> T) -> Self {
        let mut lanes = [T::default(); N];
        for (index, value) in lanes.iter_mut().enumerate() {
            *value = lane(index);
        }
        Self(lanes, PhantomData)
    }
}

impl<L: Level, T: Lane, const N: usize> Vector for Portable<L, T, N> {
    type Level = L;
    type Lane = T;
    type Square = Portable<L, T, SQUARE>;
    const LANES: usize = N;

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        Self([value; N], PhantomData)
    }

    #[inline(always)]
    unsafe fn load<E: Element>(from: *const E) -> Self {
        // SAFETY: the caller's promise.
        Self::from_lanes(|lane| unsafe { T::read(from.add(lane)) })
    }

    #[inline(always)]
    unsafe fn store<E: Element>(self, to: *mut E) {
        for (lane, value) in self.0.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { value.write(to.add(lane)) }
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self::from_lanes(|lane| self.0[lane].plus(other.0[lane]))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        Self::from_lanes(|lane| self.0[lane].times_plus::<L>(factor.0[lane], term.0[lane]))
    }

    #[inline(always)]
    unsafe fn total(self) -> T {
        self.0.into_iter().fold(T::default(), T::plus)
    }
}

impl<L: Level, T: Lane> Square for Portable<L, T, SQUARE> {
    #[inline(always)]
    unsafe fn transpose(rows: [Self; SQUARE]) -> [Self; SQUARE] {
        std::array::from_fn(|column| Self::from_lanes(|row| rows[row].0[column]))
    }
}

/// Runs `work`, compiled for the vector's level. Mark the closure `#[inline(always)]`.
///
/// # Safety
/// The machine has that level.
#[inline(always)]
pub(super) unsafe fn compile<V: Vector>(work: impl FnOnce()) {
    // SAFETY: the caller's promise.
    unsafe { V::Level::assume() }.compile(work);
}
