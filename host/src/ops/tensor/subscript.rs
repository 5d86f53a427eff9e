//! Indexing by numbers and ranges, as with Python's brackets.

use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use opdock_base::ensure;

use crate::{Result, Tensor};

/// What [`Tensor::i`] takes of one dimension. Negative numbers count from the end.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Subscript {
    /// One index, which removes the dimension.
    At(i64),
    /// From the first up to but without the second, as far as the dimension reaches.
    Range(i64, i64),
    /// The indices in a vector, which makes a copy.
    Indices(Tensor),
}

impl From<i64> for Subscript {
    fn from(index: i64) -> Self {
        Self::At(index)
    }
}

impl From<&Tensor> for Subscript {
    fn from(indices: &Tensor) -> Self {
        Self::Indices(indices.clone())
    }
}

macro_rules! ranges {
    ($($range:ty),*) => {$(
        impl From<$range> for Subscript {
            fn from(range: $range) -> Self {
                Self::between(range.start_bound().cloned(), range.end_bound().cloned())
            }
        }
    )*};
}

ranges!(
    Range<i64>,
    RangeFrom<i64>,
    RangeFull,
    RangeInclusive<i64>,
    RangeTo<i64>,
    RangeToInclusive<i64>
);

impl Subscript {
    fn between(start: Bound<i64>, end: Bound<i64>) -> Self {
        let end = match end {
            Bound::Unbounded | Bound::Included(-1) => i64::MAX,
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => end,
        };
        Self::Range(if let Bound::Included(start) = start { start } else { 0 }, end)
    }
}

/// One [`Subscript`], or a tuple of up to six.
pub trait Subscripts {
    /// One for each leading dimension.
    fn into_list(self) -> Vec<Subscript>;
}

impl<T: Into<Subscript>> Subscripts for T {
    fn into_list(self) -> Vec<Subscript> {
        vec![self.into()]
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Into<Subscript>),*> Subscripts for ($($name,)*) {
            fn into_list(self) -> Vec<Subscript> {
                vec![$(self.$index.into()),*]
            }
        }
    )*};
}

tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

impl Tensor {
    /// A view by a number or a range for each leading dimension: `x.i((.., -1))` is `x[:, -1]`.
    ///
    /// A vector of indices may stand for a range. Each such vector selects along its own dimension.
    ///
    /// ```
    /// # use opdock::{DType, Runtime, Tensor};
    /// # let device = Runtime::new().device("reference")?;
    /// let x = Tensor::arange(&device, 0, 12, 1, DType::I64)?.view(&[3, 4])?;
    /// assert_eq!(x.i((.., -1))?.to_vec::<i64>()?, [3, 7, 11]);
    /// assert_eq!(x.i((1.., ..2))?.to_vec::<i64>()?, [4, 5, 8, 9]);
    /// # Ok::<(), opdock::Error>(())
    /// ```
    pub fn i(&self, subscripts: impl Subscripts) -> Result<Self> {
        let list = subscripts.into_list();
        ensure!(list.len() <= self.rank(), "{self:?} cannot take {} subscripts", list.len());
        // From the last, so that each dimension still has the number that the caller sees.
        list.into_iter().enumerate().try_rfold(self.clone(), |part, (dim, subscript)| {
            match subscript {
                Subscript::At(index) => part.select(dim as i64, index),
                Subscript::Range(start, end) => part.slice(dim as i64, start, end, 1),
                Subscript::Indices(indices) => part.index_select(dim as i64, &indices),
            }
        })
    }
}
