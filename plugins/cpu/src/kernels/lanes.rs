//! Vectors of eight f32 with masks, which the vectorizer makes a poor job of.
//!
//! The loops that use them mostly wait for memory, so AVX2 serves on a processor with AVX-512 too.

use std::array::from_fn;
use std::mem::MaybeUninit;

use crate::simd::{Baseline, Level};

pub(super) const LANES: usize = 8;

/// A mask is lanes whose bits are all set or all clear.
pub(super) type Lanes = [f32; LANES];

const SET: f32 = f32::from_bits(u32::MAX);

/// The mask of the lanes whose bit is set.
#[inline(always)]
pub(super) fn mask(bits: u8) -> Lanes {
    #[repr(align(32))]
    struct Masks([Lanes; 256]);
    static MASKS: Masks = {
        let (mut masks, mut at) = ([[0.0; LANES]; 256], 0);
        while at < 256 * LANES {
            masks[at / LANES][at % LANES] =
                if (at / LANES) >> (at % LANES) & 1 == 1 { SET } else { 0.0 };
            at += 1;
        }
        Masks(masks)
    };
    MASKS.0[usize::from(bits)]
}

/// The operations on [`Lanes`], with portable definitions.
pub(super) trait Vectors: Level {
    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|lane| a[lane] + b[lane])
    }

    /// `a * b + c`, fused if that is fast.
    #[inline(always)]
    fn times_plus(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        from_fn(|lane| Self::mul_add(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn and(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|lane| f32::from_bits(a[lane].to_bits() & b[lane].to_bits()))
    }

    #[inline(always)]
    fn select(self, mask: Lanes, chosen: Lanes, other: Lanes) -> Lanes {
        from_fn(|lane| if mask[lane].is_sign_negative() { chosen[lane] } else { other[lane] })
    }

    /// The mask of where `b` is a number, and `a` is NaN or at least `b`.
    #[inline(always)]
    fn reaches(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|lane| if a[lane] < b[lane] || b[lane].is_nan() { 0.0 } else { SET })
    }

    /// Every second element, from the first.
    #[inline(always)]
    fn evens(self, both: [Lanes; 2]) -> Lanes {
        from_fn(|lane| both.as_flattened()[2 * lane])
    }

    /// The reverse of [`evens`](Self::evens), with zeros between.
    #[inline(always)]
    fn spread(self, lanes: Lanes) -> [Lanes; 2] {
        from_fn(|half| from_fn(|at| if at % 2 == 0 { lanes[(half * LANES + at) / 2] } else { 0.0 }))
    }
}

impl Vectors for Baseline {}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Lanes, Vectors};
    use crate::simd::Avx2;

    /// Evaluates an expression with some lanes as vectors.
    macro_rules! on_vectors {
        ($($lanes:ident),* => $body:expr) => {
            // SAFETY: `self` proves AVX2 and FMA, and a vector is as large as the lanes.
            unsafe {
                $(let $lanes = transmute::<Lanes, __m256>($lanes);)*
                transmute::<__m256, Lanes>($body)
            }
        };
    }

    impl Vectors for Avx2 {
        #[inline(always)]
        fn splat(self, value: f32) -> Lanes {
            on_vectors!(=> _mm256_set1_ps(value))
        }

        #[inline(always)]
        fn add(self, a: Lanes, b: Lanes) -> Lanes {
            on_vectors!(a, b => _mm256_add_ps(a, b))
        }

        #[inline(always)]
        fn times_plus(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
            on_vectors!(a, b, c => _mm256_fmadd_ps(a, b, c))
        }

        #[inline(always)]
        fn and(self, a: Lanes, b: Lanes) -> Lanes {
            on_vectors!(a, b => _mm256_and_ps(a, b))
        }

        #[inline(always)]
        fn select(self, mask: Lanes, chosen: Lanes, other: Lanes) -> Lanes {
            on_vectors!(mask, chosen, other => _mm256_blendv_ps(other, chosen, mask))
        }

        #[inline(always)]
        fn reaches(self, a: Lanes, b: Lanes) -> Lanes {
            let is_number = on_vectors!(b => _mm256_cmp_ps::<_CMP_ORD_Q>(b, b));
            self.and(on_vectors!(a, b => _mm256_cmp_ps::<_CMP_NLT_UQ>(a, b)), is_number)
        }

        #[inline(always)]
        fn evens(self, [a, b]: [Lanes; 2]) -> Lanes {
            on_vectors!(a, b => {
                let pairs = _mm256_castps_pd(_mm256_shuffle_ps::<0x88>(a, b));
                _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(pairs))
            })
        }

        #[inline(always)]
        fn spread(self, lanes: Lanes) -> [Lanes; 2] {
            let ordered = on_vectors!(lanes => {
                _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(_mm256_castps_pd(lanes)))
            });
            [
                on_vectors!(ordered => _mm256_unpacklo_ps(ordered, _mm256_setzero_ps())),
                on_vectors!(ordered => _mm256_unpackhi_ps(ordered, _mm256_setzero_ps())),
            ]
        }
    }
}

/// Moves lanes that lie `step` apart in memory. `KNOWN` is that step if it is 1 or 2, or else 0.
#[derive(Clone, Copy)]
pub(super) struct Strided<V, const KNOWN: usize> {
    pub(super) vectors: V,
    pub(super) step: usize,
}

/// Evaluates an expression with a [`Strided`] for that step, compiled for the instruction set.
macro_rules! with_step {
    ($simd:expr, $step:expr, |$strided:ident| $body:expr) => {
        match ($simd.avx2(), $step) {
            (Some(avx2), 1) => with_step!(@ avx2, 1, 1, $strided, $body),
            (Some(avx2), 2) => with_step!(@ avx2, 2, 2, $strided, $body),
            (None, 1) => with_step!(@ $crate::simd::Baseline, 1, 1, $strided, $body),
            (_, step) => with_step!(@ $crate::simd::Baseline, 0, step, $strided, $body),
        }
    };
    (@ $vectors:expr, $known:literal, $step:expr, $strided:ident, $body:expr) => {{
        let $strided = $crate::kernels::lanes::Strided::<_, $known> { vectors: $vectors, step: $step };
        $crate::simd::Level::compile(
            $vectors,
            #[inline(always)]
            || $body,
        )
    }};
}

pub(super) use with_step;

impl<V: Vectors, const KNOWN: usize> Strided<V, KNOWN> {
    /// The same for lanes that are neighbours.
    #[inline(always)]
    pub(super) fn dense(self) -> Strided<V, 1> {
        Strided { vectors: self.vectors, step: 1 }
    }

    /// `N` vectors, one after the other from `start` on. A lane outside `source` has any value.
    #[inline(always)]
    pub(super) fn load<const N: usize>(self, source: &[f32], start: isize) -> [Lanes; N] {
        let (mut spare, mut all) = (MaybeUninit::<[[Lanes; 2]; N]>::uninit(), [[0.0; LANES]; N]);
        let mut from = source.as_ptr().wrapping_offset(start).cast::<Lanes>();
        if KNOWN == 0 || start as usize >= source.len().saturating_sub(N * KNOWN * LANES) {
            let step = if KNOWN == 0 { self.step } else { 1 };
            from = load_singly(&mut spare, source, start, step).as_ptr().cast();
        }
        for (index, lanes) in all.iter_mut().enumerate() {
            // SAFETY: `from` leads to `N` vectors, or pairs of them, in `source` or in `spare`.
            *lanes = unsafe {
                if KNOWN == 2 {
                    self.vectors.evens(*from.add(2 * index).cast())
                } else {
                    *from.add(index)
                }
            };
        }
        all
    }

    /// Adds to the lanes from `start` on. One that lies outside `target` is left out. The elements
    /// between them may be written, with the values that they have.
    #[inline(always)]
    pub(super) fn add_to(self, target: &mut [f32], start: isize, terms: Lanes) {
        if KNOWN == 0 || start as usize >= target.len().saturating_sub(KNOWN * LANES) {
            return add_singly(target, start, self.step, terms);
        }
        let terms = if KNOWN == 1 { [terms; 2] } else { self.vectors.spread(terms) };
        for (index, &terms) in terms[..KNOWN].iter().enumerate() {
            // SAFETY: `KNOWN` vectors from `start` on lie within `target`.
            let sums =
                unsafe { &mut *target.as_mut_ptr().offset(start).cast::<Lanes>().add(index) };
            *sums = self.vectors.add(*sums, terms);
        }
    }
}

#[cold]
#[inline(never)]
fn load_singly<'a, const N: usize>(
    spare: &'a mut MaybeUninit<[[Lanes; 2]; N]>,
    source: &[f32],
    start: isize,
    step: usize,
) -> &'a [f32] {
    let lanes = spare.write([[[0.0; LANES]; 2]; N]).as_flattened_mut().as_flattened_mut();
    for (index, lane) in lanes.iter_mut().enumerate() {
        *lane = source.get((index * step).wrapping_add_signed(start)).copied().unwrap_or(0.0);
    }
    lanes
}

#[cold]
#[inline(never)]
fn add_singly(target: &mut [f32], start: isize, step: usize, terms: Lanes) {
    for (lane, term) in terms.into_iter().enumerate() {
        if let Some(sum) = target.get_mut((lane * step).wrapping_add_signed(start)) {
            *sum += term;
        }
    }
}

/// Writes as many of the values as `target` has room for.
#[inline(always)]
pub(super) fn store<T: Copy>(target: &mut [T], values: &[T]) {
    match target.get_mut(..values.len()) {
        Some(whole) => whole.copy_from_slice(values),
        None => store_some(target, values),
    }
}

#[cold]
#[inline(never)]
fn store_some<T: Copy>(target: &mut [T], values: &[T]) {
    target.copy_from_slice(&values[..target.len()]);
}
