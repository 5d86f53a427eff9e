//! Shapes at the boundaries of vectors, tiles and launches.

use super::{Draw, Sequence};

/// Round the widths of vectors and of tiles, with both ends of each remainder.
const LENGTHS: &[i64] = &[
    1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 513,
];
/// Round the limits of work groups, and past the integers that f16 holds.
const LONG: &[i64] = &[1023, 1024, 1025, 2049, 4096, 4099, 8193];
/// Past 65,535, and long enough to be shared among threads.
pub(super) const VERY_LONG: i64 = 70_001;

/// How large a case is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    /// A few elements along each of several dimensions.
    Small,
    /// Three dimensions if it may, and none of them 1, so that every stride counts.
    Solid,
    /// One extent at a boundary.
    Boundary,
    /// Two such extents, as a tiled transposition needs.
    Tiled,
    /// As many dimensions as the kernel takes.
    Deep,
    Long,
    /// Many elements, which a sample shares among its extents.
    Large,
    /// One extent is this.
    Exactly(i64),
}

impl Scale {
    pub(super) const CYCLE: [Self; 11] = {
        use Scale::*;
        [Boundary, Small, Long, Boundary, Deep, Small, Tiled, Boundary, Small, Long, Boundary]
    };
}

impl Draw<'_> {
    /// The extent that the scale is about.
    pub(super) fn length(&mut self) -> i64 {
        match self.style.scale {
            Scale::Small | Scale::Deep => self.random.i64(1..=9),
            Scale::Solid => self.random.i64(2..=9),
            Scale::Boundary => self.pick(LENGTHS),
            Scale::Tiled => self.pick(&[17, 32, 33, 64, 67, 130]),
            Scale::Long => self.pick(LONG),
            Scale::Large => 100_000,
            Scale::Exactly(length) => length,
        }
    }

    /// A shape whose scale shows along dimension `long`.
    pub(super) fn shape_along(&mut self, rank: usize, long: usize) -> Vec<i64> {
        let mut room = match self.style.scale {
            Scale::Solid => return (0..rank).map(|_| self.length()).collect(),
            Scale::Deep => 4096,
            Scale::Small => 256,
            Scale::Boundary => 18,
            Scale::Long => 6,
            Scale::Tiled | Scale::Large | Scale::Exactly(_) => 2,
        };
        let choices: &[i64] = if rank > 4 { &[2, 2, 2, 2, 2, 3] } else { &[1, 2, 2, 3, 4, 5] };
        let mut shape = vec![1; rank];
        for extent in &mut shape {
            *extent = self.pick(choices).min(room);
            room /= *extent;
        }
        self.random.shuffle(&mut shape);
        if rank > 0 && (self.style.scale != Scale::Deep || rank <= 4) {
            shape[long] = self.length();
            if self.style.scale == Scale::Tiled {
                shape[(long + 1) % rank] = self.length();
            }
        }
        // A huge stride needs an extent of 2.
        if self.style.gap.is_some() && rank > 0 {
            shape[(long + 1) % rank] = 2;
        }
        shape
    }

    /// A shape of any rank up to that.
    pub(super) fn shape(&mut self, max_rank: usize) -> Vec<i64> {
        let rank = match self.style.scale {
            _ if self.style.sequence == Sequence::Tiled => 1,
            Scale::Deep => self.pick(&[max_rank, max_rank, 5, 6, 7, 9]),
            Scale::Small if self.style.gap.is_none() => self.random.usize(..=5),
            Scale::Solid => 3,
            Scale::Tiled => self.random.usize(2..=3),
            _ => self.pick(&[1, 2, 2, 3]),
        };
        let rank = rank.min(max_rank);
        let long =
            if self.random.bool() { rank.max(1) - 1 } else { self.random.usize(..rank.max(1)) };
        self.shape_along(rank, long)
    }
}
