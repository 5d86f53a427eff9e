//! A tensor of a fixed rank, as a kernel's parameters take it.

use opdock_plugin::{DType, Error, Result, Tensor};

use crate::Buffer;
use crate::memory::Place;
use crate::source::Index;

pub(super) struct View<'a, M, const RANK: usize> {
    pub(super) place: Place<'a, M>,
    pub(super) dtype: DType,
    pub(super) shape: [usize; RANK],
    /// It is 0 where the extent is 1, so that any index broadcasts.
    pub(super) strides: [usize; RANK],
}

impl<M, const RANK: usize> Clone for View<'_, M, RANK> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M, const RANK: usize> Copy for View<'_, M, RANK> {}

impl<'a, M, const RANK: usize> View<'a, M, RANK> {
    /// A tensor of a lower rank gets further dimensions at its end.
    pub(super) fn of(tensor: Tensor<'a, Buffer<M>>) -> Result<Self> {
        if tensor.shape.len() > RANK {
            return Err(Error::declined(format!("a tensor's rank is over {RANK}")));
        }
        let shape = std::array::from_fn(|d| tensor.shape.get(d).map_or(1, |&it| it as usize));
        let strides =
            std::array::from_fn(|d| if shape[d] == 1 { 0 } else { tensor.strides[d] as usize });
        Ok(Self { place: Place::of(&tensor), dtype: tensor.dtype, shape, strides })
    }

    pub(super) fn contiguous(place: Place<'a, M>, dtype: DType, shape: [usize; RANK]) -> Self {
        let strides = std::array::from_fn(|d| shape[d + 1..].iter().product());
        Self { place, dtype, shape, strides }
    }

    /// With its last two dimensions swapped.
    pub(super) fn transposed(mut self) -> Self {
        self.shape.swap(RANK - 2, RANK - 1);
        self.strides.swap(RANK - 2, RANK - 1);
        self
    }

    pub(super) fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let identity =
            |it: &Self| (std::ptr::from_ref(it.place.memory), it.place.offset, it.strides);
        identity(self) == identity(other) && self.dtype == other.dtype
    }
}

/// For a kernel that takes a `TENSOR` for each view, and then `STRIDES` for each: the index type
/// that serves them all, the places, and the words.
pub(super) fn parameters<'a, M, const RANK: usize>(
    views: &[View<'a, M, RANK>],
) -> (Index, Vec<Place<'a, M>>, Vec<usize>) {
    let signed = |words: [usize; RANK]| words.map(|word| word as i64);
    let each = views.iter().map(|it| Index::reaching(&signed(it.shape), &signed(it.strides)));
    let (places, strides) =
        (views.iter().map(|it| it.place), views.iter().flat_map(|it| it.strides));
    (each.fold(Index::Narrow, Index::max), places.collect(), strides.collect())
}
