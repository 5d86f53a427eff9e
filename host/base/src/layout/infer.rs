//! The shapes and strides of results, as ATen chooses them.

use smallvec::SmallVec;

use super::{Dims, Layout};
use crate::Result;
use crate::ensure;

/// The order of a new tensor's dimensions in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryFormat {
    /// Row-major.
    Contiguous,
    /// That of the tensor that it is made from.
    Preserve,
    /// NHWC, for rank 4.
    ChannelsLast,
    /// NDHWC, for rank 5.
    ChannelsLast3d,
}

impl MemoryFormat {
    #[doc(hidden)]
    pub const ALL: [Self; 4] =
        [Self::Contiguous, Self::Preserve, Self::ChannelsLast, Self::ChannelsLast3d];

    /// Its name in the call format, and in a kernel's arguments.
    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::Contiguous => "contiguous",
            Self::Preserve => "preserve",
            Self::ChannelsLast => "channels_last",
            Self::ChannelsLast3d => "channels_last_3d",
        }
    }
}

/// The shape to which both broadcast.
pub fn broadcast(a: &[i64], b: &[i64]) -> Result<Dims> {
    let (longer, shorter) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = Dims::from_slice(longer);
    for (extent, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        ensure!(
            *extent == other || *extent == 1 || other == 1,
            "the shapes {a:?} and {b:?} do not broadcast"
        );
        *extent = if other == 1 { *extent } else { other };
    }
    Ok(shape)
}

impl Layout {
    /// Dense, with the dimensions in that order, innermost first.
    fn packed(shape: &[i64], order: impl IntoIterator<Item = usize>) -> Result<Self> {
        super::count(shape)?;
        let mut strides = Dims::from_elem(0, shape.len());
        let mut stride = 1;
        for dim in order {
            strides[dim] = stride;
            stride *= shape[dim].max(1);
        }
        Self::new(shape, &strides, 0)
    }

    /// A new tensor of that shape and format. With nothing to preserve, it is contiguous.
    pub fn in_format(shape: &[i64], format: MemoryFormat) -> Result<Self> {
        let rank = match format {
            MemoryFormat::Contiguous | MemoryFormat::Preserve => return Self::contiguous(shape),
            MemoryFormat::ChannelsLast => 4,
            MemoryFormat::ChannelsLast3d => 5,
        };
        ensure!(shape.len() == rank, "{format:?} needs rank {rank}, not shape {shape:?}");
        Self::packed(shape, [1].into_iter().chain((2..rank).rev()).chain([0]))
    }

    /// A new tensor like this one.
    pub fn like(&self, format: MemoryFormat) -> Result<Self> {
        match format {
            MemoryFormat::Preserve if self.is_dense() => Ok(Self { offset: 0, ..self.clone() }),
            MemoryFormat::Preserve => Self::following(&self.shape, [self]),
            _ => Self::in_format(&self.shape, format),
        }
    }

    /// The format that an operator on images gives its result, for this input.
    pub fn suggested_format(&self) -> MemoryFormat {
        let format = match self.rank() {
            4 => MemoryFormat::ChannelsLast,
            5 => MemoryFormat::ChannelsLast3d,
            _ => return MemoryFormat::Contiguous,
        };
        let mut least = self.strides[1];
        let mut order = [1].into_iter().chain((2..self.rank()).rev()).chain([0]);
        let channels_innermost = least != 0
            && order.all(|dim| {
                // With one pixel of one channel the strides say nothing, and ATen keeps NCHW.
                let ambiguous = dim == 0 && least == self.strides[1];
                let in_order = self.shape[dim] != 0 && self.strides[dim] >= least && !ambiguous;
                least = self.strides[dim] * self.shape[dim].max(1);
                in_order
            });
        if channels_innermost { format } else { MemoryFormat::Contiguous }
    }

    /// The result of a pointwise operator: dense, in the order of its inputs' strides. An earlier
    /// input has the first word on each pair of dimensions.
    #[inline]
    pub fn following<'a>(
        shape: &[i64],
        inputs: impl IntoIterator<Item = &'a Self, IntoIter: Clone>,
    ) -> Result<Self> {
        let inputs = inputs.into_iter();
        let rank = shape.len();
        if rank < 2 || inputs.clone().all(|input| input.contiguous && input.shape() == shape) {
            return Self::contiguous(shape);
        }
        let stride = |input: &Self, dim: usize| match (dim + input.rank()).checked_sub(rank) {
            Some(own) if input.shape[own] == shape[dim] => input.strides[own],
            _ => 0,
        };
        let belongs_outside = |inner: usize, outer: usize| {
            inputs.clone().find_map(|input| match (stride(input, inner), stride(input, outer)) {
                (0, _) | (_, 0) => None,
                (a, b) if a == b => (shape[inner] > shape[outer]).then_some(true),
                (a, b) => Some(a > b),
            })
        };
        // An insertion sort, since a pair on which no input has a word must be stepped over.
        let mut order: SmallVec<[usize; 8]> = (0..rank).rev().collect();
        for next in 1..rank {
            let mut moving = next;
            for earlier in (0..next).rev() {
                match belongs_outside(order[earlier], order[moving]) {
                    Some(true) => order.swap(earlier, std::mem::replace(&mut moving, earlier)),
                    Some(false) => break,
                    None => {}
                }
            }
        }
        Self::packed(shape, order)
    }
}
