//! Whether views share elements.

use rustc_hash::FxHashSet;

use super::Layout;

/// How two views of one storage relate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    /// They share no element.
    Apart,
    /// Each element of one is the same element of the other.
    Same,
    /// Both are dense, and they share some elements.
    Partial,
    /// Their spans cross, but gaps may keep them apart.
    Possible,
}

impl Layout {
    /// How this view relates to another of the same storage and element size.
    pub fn overlap(&self, other: &Self) -> Overlap {
        if self.numel == 0 || other.numel == 0 {
            return Overlap::Apart;
        }
        let (ours, theirs) = (self.span(), other.span());
        let rank = self.rank().max(other.rank());
        let same_strides = || {
            (0..rank)
                .all(|dim| self.broadcast_stride(rank, dim) == other.broadcast_stride(rank, dim))
        };
        let spread = |layout: &Self| {
            layout.shape.iter().rev().copied().chain([1; 16]).take(rank).collect::<super::Dims>()
        };
        if ours.end <= theirs.start || theirs.end <= ours.start {
            Overlap::Apart
        } else if ours == theirs && same_strides() && spread(self) == spread(other) {
            Overlap::Same
        } else if self.is_dense() && other.is_dense() {
            Overlap::Partial
        } else {
            Overlap::Possible
        }
    }

    /// Whether two of its elements lie at one position.
    #[inline]
    pub fn overlaps_itself(&self) -> bool {
        !self.contiguous && self.tangled_stride().is_some() && self.repeats_a_position()
    }

    /// The least stride that does not step over everything inside it. No ordinary view has one.
    fn tangled_stride(&self) -> Option<i64> {
        let mut inside = 1;
        self.by_rising_stride().into_iter().find_map(|(extent, stride)| {
            let tangled = stride < inside;
            inside += (extent - 1) * stride;
            tangled.then_some(stride)
        })
    }

    fn repeats_a_position(&self) -> bool {
        let span = self.span();
        let mut seen = FxHashSet::default();
        self.numel > span.end - span.start
            || self.tangled_stride() == Some(0)
            || !self.positions().all(|position| seen.insert(position))
    }

    /// Views that cover the same positions as this one, none of which overlaps itself.
    pub fn untangled(&self) -> crate::Result<Vec<Self>> {
        // A dimension whose steps leave no gap between copies of the one inside only lengthens it.
        let mut dims: Vec<(i64, i64)> = Vec::new();
        for (extent, stride) in
            self.by_rising_stride().into_iter().filter(|&(_, stride)| stride > 0)
        {
            match dims.last_mut() {
                Some((length, step)) if stride % *step == 0 && stride <= *length * *step => {
                    *length += (extent - 1) * (stride / *step);
                }
                _ => dims.push((extent, stride)),
            }
        }
        let merged = Self::from_dims(dims.into_iter().rev(), self.offset)?;
        if merged.tangled_stride().is_none() {
            return Ok(vec![merged]);
        }
        let mut views = Vec::new();
        for index in 0..merged.shape[0] {
            views.extend(merged.select(0, index)?.untangled()?);
        }
        Ok(views)
    }
}
