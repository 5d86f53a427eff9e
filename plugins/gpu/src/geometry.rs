//! How work is divided among blocks and threads.

use std::fmt;

use crate::Capabilities;

/// Threads that a GPU runs in step, whose reads merge if they are neighbours.
const WARP: usize = 32;

/// The size of a block, on a device with so many compute units.
///
/// Every kernel is written for any power of two. A block of one thread walks a long contiguous run
/// with no barrier, which is what a CPU wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) threads: usize,
    units: usize,
}

impl Geometry {
    /// Those that are worth trying on a device, the default first. A CPU lists the GPUs' default
    /// too, so that certifying it covers the code that they run.
    pub(crate) fn candidates(device: &Capabilities) -> Vec<Self> {
        let largest = 1 << device.max_threads.clamp(1, 256).ilog2();
        let mut sizes = if device.prefers_serial { vec![1, largest] } else { vec![largest, 128] };
        sizes.retain(|&threads| threads <= largest);
        sizes.dedup();
        sizes.into_iter().map(|threads| Self::new(threads, device)).collect()
    }

    pub(crate) fn new(threads: usize, device: &Capabilities) -> Self {
        Self { threads, units: device.compute_units.max(1) }
    }

    /// With blocks of at most so many threads, a power of two.
    pub(crate) fn within(self, threads: usize) -> Self {
        Self { threads: self.threads.min(threads), ..self }
    }

    /// The elements of that many bytes which a thread takes at once. A GPU's widest load has 16
    /// bytes, and a CPU's compiler turns 16 elements into SIMD.
    pub(crate) fn pack_width(self, bytes: usize) -> usize {
        if self.is_serial() { 16 } else { (16 / bytes).min(8) }
    }

    /// Whether so many threads keep the device busy.
    pub(crate) fn is_filled_by(self, threads: usize) -> bool {
        threads >= 2 * self.units * self.threads
    }

    pub(crate) fn is_serial(self) -> bool {
        self.threads == 1
    }

    /// How many of a launch's items each thread should take: few enough to occupy the device, and
    /// enough to repay the start of a block.
    pub(crate) fn run(self, items: usize) -> usize {
        let (blocks_a_unit, least, most) =
            if self.is_serial() { (8, 256, 4096) } else { (32, 1, 16) };
        (items / (self.units * blocks_a_unit * self.threads)).clamp(least, most)
    }

    /// The items of each block, and the blocks, for a kernel that uses `FOR_EACH_ITEM`.
    pub(crate) fn spread(self, items: usize) -> (usize, usize) {
        let span = self.run(items) * self.threads;
        (span, items.div_ceil(span))
    }

    /// The lanes of a team (see `join_team`), for `lines` that could each occupy `wanted` threads.
    pub(crate) fn lanes(self, lines: usize, wanted: usize, contiguous: bool) -> usize {
        let side_by_side = if contiguous { 1 } else { lines.next_power_of_two().min(WARP) };
        wanted.next_power_of_two().min(self.threads / side_by_side).max(1)
    }

    /// Into how many segments to cut each line, so that `blocks` become enough to fill the device.
    /// None is shorter than `shortest`, since a further launch must combine them.
    pub(crate) fn segments(self, blocks: usize, length: usize, shortest: usize) -> usize {
        (self.units * 8).div_ceil(blocks).min(length / shortest).max(1)
    }
}

/// The name of a variant.
impl fmt::Display for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_serial() { f.write_str("serial") } else { write!(f, "block{}", self.threads) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_fit_the_device() {
        let table: [(bool, usize, &[usize]); 5] = [
            (false, 1024, &[256, 128]),
            (false, 192, &[128]),
            (false, 64, &[64]),
            (true, 4096, &[1, 256]),
            (true, 1, &[1]),
        ];
        for (prefers_serial, max_threads, expected) in table {
            let device = Capabilities { prefers_serial, max_threads, ..Capabilities::new("", "") };
            let sizes: Vec<_> = Geometry::candidates(&device).iter().map(|g| g.threads).collect();
            assert_eq!(sizes, expected);
        }
    }
}
