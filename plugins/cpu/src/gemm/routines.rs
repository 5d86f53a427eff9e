//! The inner loops for each type of sums and each instruction set.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::ops::Range;

use half::{bf16, f16};
use opdock_plugin::DType;

use super::copy::copy;
use super::matrix::{Element, Matrix, Panels};
use super::thin;
use super::tile::{Strip, tiles};
use super::vector::{Lane, Portable, Vector};
#[cfg(target_arch = "x86_64")]
use crate::simd::Avx2;
use crate::simd::{Baseline, SQUARE, Simd};

pub(super) type Tiles = unsafe fn(&mut Strip<'_>, Range<usize>);
pub(super) type Thin = unsafe fn(&Matrix, &Matrix, &Matrix);
type Copier = unsafe fn(&Panels, &Matrix);

pub(crate) struct Routines {
    pub(super) lanes: usize,
    /// By the vectors in a tile's row, and then by its pairs of rows.
    pub(super) tiles: &'static [[Tiles; 3]],
    /// The most bytes of panels in use at once, which leaves room in the second-level cache of
    /// the processors that have the instruction set.
    pub(super) panel_bytes: usize,
    /// The first is for the type of the sums.
    pub(super) formats: &'static [Format],
}

/// The loops that touch matrices of one dtype.
pub(super) struct Format {
    dtype: DType,
    pub(super) widen: Copier,
    pub(super) narrow: Copier,
    pub(super) by_columns: Thin,
    pub(super) by_rows: Thin,
}

impl Format {
    pub(super) const fn new<V: Vector, E: Element>() -> Self {
        Self {
            dtype: E::DTYPE,
            widen: copy::<V::Square, E, V::Lane>,
            narrow: copy::<V::Square, V::Lane, E>,
            by_columns: thin::by_columns::<V, E>,
            by_rows: thin::by_rows::<V, E>,
        }
    }
}

impl Routines {
    /// The columns of a panel.
    #[inline]
    pub(super) fn width(&self) -> usize {
        self.lanes * self.tiles.len()
    }

    #[inline]
    pub(super) fn format(&self, dtype: DType) -> &Format {
        let format = self.formats.iter().find(|format| format.dtype == dtype);
        format.expect("a valid product holds its sums' type, or halves of it")
    }
}

/// The routines that compute in `$vector`, up to `$count` abreast.
macro_rules! routines {
    ($vector:ty, [$($count:literal),*], [$($element:ty),*], $kibibytes:literal) => {
        &const {
            Routines {
                lanes: <$vector>::LANES,
                tiles: &[$([
                    tiles::<$vector, 2, $count>,
                    tiles::<$vector, 4, $count>,
                    tiles::<$vector, 6, $count>,
                ]),*],
                panel_bytes: $kibibytes << 10,
                formats: &const { [$(Format::new::<$vector, $element>()),*] },
            }
        }
    };
}

#[cfg(test)]
pub(super) use routines;

/// Eight lanes, on any processor.
type Plain<T> = Portable<Baseline, T, SQUARE>;

/// A type that products are summed in.
pub(crate) trait Sum: Lane {
    fn routines(simd: Simd) -> &'static Routines;
}

impl Sum for f32 {
    fn routines(simd: Simd) -> &'static Routines {
        match simd {
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512(_) => routines!(__m512, [1, 2, 3, 4], [f32, f16, bf16], 512),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2(_) => routines!(__m256, [1, 2], [f32, f16, bf16], 256),
            Simd::Baseline(_) => {
                routines!(Portable<Baseline, f32, 4>, [1, 2], [f32, f16, bf16], 256)
            }
        }
    }
}

impl Sum for f64 {
    fn routines(simd: Simd) -> &'static Routines {
        match simd {
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512(_) => routines!(__m512d, [1, 2, 3, 4], [f64], 512),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2(_) => routines!(__m256d, [1, 2], [f64], 256),
            Simd::Baseline(_) => routines!(Plain<f64>, [1], [f64], 256),
        }
    }
}

impl Sum for i32 {
    fn routines(simd: Simd) -> &'static Routines {
        match simd {
            Simd::Baseline(_) => routines!(Plain<i32>, [1], [i32], 256),
            // Every processor with AVX-512 has AVX2.
            #[cfg(target_arch = "x86_64")]
            _ => routines!(Portable<Avx2, i32, 8>, [1], [i32], 256),
        }
    }
}

impl Sum for i64 {
    /// Few processors multiply vectors of i64 faster than their elements.
    fn routines(_: Simd) -> &'static Routines {
        routines!(Plain<i64>, [1], [i64], 256)
    }
}
