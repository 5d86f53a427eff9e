//! The instruction sets that inner loops are compiled for, one of which is chosen at run time.
//!
//! The loops themselves are plain Rust, shaped for the compiler to vectorize. All that they call
//! must be `#[inline(always)]`, or it is compiled for the oldest processors.

#[cfg(target_arch = "x86_64")]
mod x86;

use half::f16;
use half::slice::HalfFloatSliceExt;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

/// The side of the squares that [`Level::transpose`] turns over.
pub(crate) const SQUARE: usize = 8;

/// Proof that this machine has an instruction set.
pub(crate) trait Level: Copy + Send + Sync + 'static {
    /// Whether one instruction multiplies and adds. Without it, `f32::mul_add` is a slow call.
    const FUSES: bool;

    /// # Safety
    /// This machine has the instruction set.
    unsafe fn assume() -> Self;

    /// Runs `work`, compiled for the instruction set.
    fn compile<T>(self, work: impl FnOnce() -> T) -> T;

    /// `a * b + c`, fused if that is fast.
    #[inline(always)]
    fn mul_add(a: f32, b: f32, c: f32) -> f32 {
        if Self::FUSES { a.mul_add(b, c) } else { a * b + c }
    }

    /// Converts between slices of one length.
    #[inline(always)]
    fn widen_f16(self, target: &mut [f32], source: &[f16]) {
        source.convert_to_f32_slice(target);
    }

    /// Converts between slices of one length, ties to even.
    #[inline(always)]
    fn narrow_f16(self, target: &mut [f16], source: &[f32]) {
        target.convert_from_f32_slice(source);
    }

    /// Copies bytes, if it can without reading the target's old contents or caching the new.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`. This thread calls [`finish_streaming`] before the target is
    /// next touched.
    #[inline(always)]
    unsafe fn stream(self, target: *mut u8, source: *const u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { target.copy_from_nonoverlapping(source, bytes) }
    }

    /// Writes the rows of one square as the columns of another.
    ///
    /// # Safety
    /// Each pointer leads to [`SQUARE`] rows of as many elements, its pitch apart.
    #[inline(always)]
    unsafe fn transpose(self, target: (*mut u32, usize), source: (*const u32, usize)) {
        for (row, column) in (0..SQUARE * SQUARE).map(|index| (index / SQUARE, index % SQUARE)) {
            // SAFETY: the caller's promise.
            unsafe {
                *target.0.add(row * target.1 + column) = *source.0.add(column * source.1 + row)
            }
        }
    }
}

/// Orders all that this thread wrote by [`Level::stream`] before its later stores.
#[inline(always)]
pub(crate) fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    x86::fence_stores();
}

/// Asks for a cache line that will be wanted soon. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
}

/// Like [`prefetch`], but only into the second-level cache: for lines that are a large stride
/// apart, and would evict each other from the first.
#[inline(always)]
pub(crate) fn prefetch_outer<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
}

/// What every processor of the target has: SSE2 or NEON, say.
#[derive(Clone, Copy)]
pub(crate) struct Baseline;

impl Level for Baseline {
    const FUSES: bool = cfg!(any(target_feature = "fma", target_arch = "aarch64"));

    unsafe fn assume() -> Self {
        Self
    }

    #[inline(always)]
    fn compile<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

/// Any [`Level`].
#[derive(Clone, Copy)]
pub(crate) enum Simd {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Baseline(Baseline),
}

/// Evaluates an expression with the [`Level`] inside a [`Simd`].
macro_rules! with_level {
    ($simd:expr, |$level:ident| $body:expr) => {
        match $simd {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Simd::Avx512($level) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Simd::Avx2($level) => $body,
            $crate::simd::Simd::Baseline($level) => $body,
        }
    };
}

pub(crate) use with_level;

impl Simd {
    /// Those of this machine, the widest first. There is at least one.
    pub(crate) fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            Avx512::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::try_new().map(Self::Avx2),
            Some(Self::Baseline(Baseline)),
        ];
        levels.into_iter().flatten().collect()
    }

    /// Runs `work`, compiled for the instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn compile<T>(self, work: impl FnOnce() -> T) -> T {
        with_level!(self, |level| level.compile(work))
    }

    /// AVX2, if this level includes it.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(crate) fn avx2(self) -> Option<Avx2> {
        // SAFETY: every processor with AVX-512 has AVX2.
        (!matches!(self, Self::Baseline(_))).then(|| unsafe { Avx2::assume() })
    }

    /// No processor of this target has it.
    #[cfg(not(target_arch = "x86_64"))]
    pub(crate) fn avx2(self) -> Option<Baseline> {
        None
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Baseline(_) => "baseline",
        }
    }
}
