//! The bytes of one storage that pending steps touch, so that a new view finds those it may overlap
//! in logarithmic time.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

/// The span of one slot, or the joined spans of several whose spans overlap.
pub(super) struct Region {
    pub(super) bytes: Range<usize>,
    /// Its slot, or the latest of its slots.
    pub(super) slot: u32,
    pub(super) access: Access,
    /// It has several slots, so that no later step can write one of them, or read what one holds.
    pub(super) is_joined: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Written,
    /// Written by the list that began with that step, whose outputs share no element even where
    /// their spans overlap, as the columns that `cat` fills do.
    WrittenApart(u32),
}

/// Regions that share no byte.
#[derive(Default)]
pub(super) struct Regions {
    /// The one that was used last. Most storages never have another.
    pub(super) latest: Option<Region>,
    /// By their first byte.
    others: BTreeMap<usize, Region>,
}

impl Regions {
    /// Takes out the regions that share a byte with `bytes`. There is then no `latest`.
    pub(super) fn take_overlapping(&mut self, bytes: &Range<usize>) -> SmallVec<[Region; 1]> {
        self.others.extend(self.latest.take().map(|region| (region.bytes.start, region)));
        let mut taken = SmallVec::new();
        while let Some((&start, region)) = self.others.range(..bytes.end).next_back()
            && region.bytes.end > bytes.start
        {
            taken.extend(self.others.remove(&start));
        }
        taken
    }
}
