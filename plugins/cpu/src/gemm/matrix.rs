//! The operands of a product.

use std::ops::Range;

use half::{bf16, f16};
use opdock_plugin::{DType, Tensor};

use crate::buffer::{Buffer, Shared};

/// A type that a [`Matrix`] can hold.
pub(crate) trait Element: Copy + 'static {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f16: F16, bf16: BF16, f32: F32, f64: F64, i32: I32, i64: I64);

/// Where a matrix lies. Its dtype is data, so only the inner loops are compiled for each dtype.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    start: Shared<u8>,
    pub(super) dtype: DType,
    element_bytes: u8,
    pub(super) shape: [usize; 2],
    /// In elements.
    pub(super) strides: [usize; 2],
}

impl Matrix {
    #[inline]
    pub(crate) fn new<E: Element>(start: *const E, shape: [usize; 2], strides: [usize; 2]) -> Self {
        let start = Shared::new(start.cast_mut().cast());
        Self { start, dtype: E::DTYPE, element_bytes: size_of::<E>() as u8, shape, strides }
    }

    /// The matrix that begins `offset` elements after the tensor's first.
    #[inline]
    pub(crate) fn of(
        tensor: &Tensor<'_, Buffer>,
        offset: usize,
        shape: [usize; 2],
        strides: [usize; 2],
    ) -> Self {
        let (start, dtype) = (Shared::new(tensor.buffer.start()), tensor.dtype);
        Self { start, dtype, element_bytes: dtype.size() as u8, shape, strides }
            .shifted(tensor.offset as usize + offset)
    }

    /// The like matrix that begins that many elements later.
    #[inline]
    pub(crate) fn shifted(self, elements: usize) -> Self {
        Self { start: Shared::new(self.start.at(elements * self.element_bytes())), ..self }
    }

    /// The transpose.
    #[inline]
    pub(crate) fn t(self) -> Self {
        let swapped = |[rows, columns]: [usize; 2]| [columns, rows];
        Self { shape: swapped(self.shape), strides: swapped(self.strides), ..self }
    }

    #[inline]
    pub(crate) fn rows(self, range: Range<usize>) -> Self {
        Self { shape: [range.len(), self.shape[1]], ..self.shifted(range.start * self.strides[0]) }
    }

    #[inline]
    pub(crate) fn columns(self, range: Range<usize>) -> Self {
        self.t().rows(range).t()
    }

    #[inline(always)]
    pub(super) fn element_bytes(&self) -> usize {
        self.element_bytes.into()
    }

    /// The address of an element, given that the dtype is `E`'s.
    #[inline(always)]
    pub(super) fn at<E>(&self, row: usize, column: usize) -> *mut E {
        self.start.at(0).cast::<E>().wrapping_add(row * self.strides[0] + column * self.strides[1])
    }

    /// Whether the elements of each row are neighbours.
    #[inline]
    pub(super) fn has_dense_rows(&self) -> bool {
        self.strides[1] == 1 || self.shape[1] == 1
    }
}

/// `out = a @ b + addend`.
///
/// A product is *valid* for sums of type `T` if its matrices lie in memory, have shapes that fit,
/// and hold `T`, or any of f16 and bf16 if `T` is f32. `addend` may be `out`; otherwise nothing
/// shares an element with `out`, and no other thread writes any of them.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub(crate) a: Matrix,
    pub(crate) b: Matrix,
    pub(crate) addend: Option<Matrix>,
    pub(crate) out: Matrix,
}

impl Product {
    /// `outᵀ = bᵀ @ aᵀ + addendᵀ`, which is the same work.
    #[inline]
    pub(super) fn t(self) -> Self {
        Self { a: self.b.t(), b: self.a.t(), addend: self.addend.map(Matrix::t), out: self.out.t() }
    }

    /// What makes that block of `out`.
    #[inline]
    pub(super) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let own = |matrix: Matrix| matrix.rows(rows.clone()).columns(columns.clone());
        let (addend, out) = (self.addend.map(own), own(self.out));
        Self { a: self.a.rows(rows), b: self.b.columns(columns), addend, out }
    }
}

/// A right factor as the microkernel reads it: in panels of `width` columns, each with dense rows.
/// The last panel's rows can be read up to the end of a vector.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    /// The shape is the whole factor's, and the strides are those within a panel.
    pub(super) matrix: Matrix,
    pub(super) width: usize,
    /// The elements from one panel to the next.
    pub(super) step: usize,
}

impl Panels {
    /// One panel after another, with no gaps.
    #[inline]
    pub(super) fn packed<E: Element>(start: *const E, shape: [usize; 2], width: usize) -> Self {
        Self { matrix: Matrix::new(start, shape, [width, 1]), width, step: shape[0] * width }
    }

    /// A matrix with dense rows, where it lies.
    #[inline]
    pub(super) fn in_place(matrix: Matrix, width: usize) -> Self {
        Self { matrix, width, step: width }
    }

    #[inline]
    pub(crate) fn rows(self, range: Range<usize>) -> Self {
        Self { matrix: self.matrix.rows(range), ..self }
    }

    /// The range must begin where a panel does.
    #[inline]
    pub(crate) fn columns(self, range: Range<usize>) -> Self {
        assert!(range.start.is_multiple_of(self.width), "columns begin inside a panel");
        let first = self.matrix.shifted(range.start / self.width * self.step);
        Self { matrix: first.columns(0..range.len()), ..self }
    }
}

/// `0..extent` in pieces of `size`, but for a shorter last one.
#[inline(always)]
pub(super) fn pieces(extent: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        end = extent.min(start + size);
        (start < end).then_some(start..end)
    })
}
