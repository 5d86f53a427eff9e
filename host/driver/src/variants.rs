//! The variant that a device runs for each kernel and size class.

use std::sync::atomic::{AtomicU64, Ordering};

/// The least elements of a call in each size class. A launch has those of all its groups, and a
/// named kernel those of its largest argument.
pub const CLASSES: [u64; 4] = [0, 1 << 12, 1 << 16, 1 << 20];

/// The index in [`CLASSES`] of a call with that many elements.
pub fn class(elements: u64) -> usize {
    CLASSES.partition_point(|&least| least <= elements) - 1
}

/// A variant for each size class, packed so that an untuned call costs one load.
#[derive(Default)]
pub struct Choices(AtomicU64);

impl Choices {
    const BITS: usize = 16;
    const MASK: u64 = (1 << Self::BITS) - 1;

    /// The variant for a call with that many elements.
    #[inline]
    pub fn variant(&self, elements: impl FnOnce() -> i64) -> u32 {
        match self.0.load(Ordering::Relaxed) {
            0 => 0,
            packed => (packed >> (Self::BITS * class(elements() as u64)) & Self::MASK) as u32,
        }
    }

    /// Chooses the variant of one size class.
    pub fn set(&self, class: usize, variant: usize) {
        let shift = Self::BITS * class;
        let replaced =
            |packed: u64| packed & !(Self::MASK << shift) | (variant as u64 & Self::MASK) << shift;
        self.0.update(Ordering::Relaxed, Ordering::Relaxed, replaced);
    }
}
