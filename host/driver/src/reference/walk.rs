//! Steps through a strided view.

use opdock_plugin::abi::OPDOCK_MAX_RANK;

/// The position of each element of a view, in row-major order.
pub(super) struct Walk<'a> {
    shape: &'a [i64],
    strides: &'a [i64],
    coordinates: [i64; OPDOCK_MAX_RANK as usize],
    next: Option<i64>,
}

impl<'a> Walk<'a> {
    /// No extent may be 0.
    pub(super) fn new(offset: i64, shape: &'a [i64], strides: &'a [i64]) -> Self {
        Self { shape, strides, coordinates: [0; _], next: Some(offset) }
    }

    /// Counts up like an odometer. It wraps, since a position input may be any i64.
    fn after(&mut self, mut position: i64) -> Option<i64> {
        for dimension in (0..self.shape.len()).rev() {
            let (coordinate, stride) = (&mut self.coordinates[dimension], self.strides[dimension]);
            if *coordinate + 1 < self.shape[dimension] {
                *coordinate += 1;
                return Some(position.wrapping_add(stride));
            }
            position = position.wrapping_sub(stride.wrapping_mul(*coordinate));
            *coordinate = 0;
        }
        None
    }
}

impl Iterator for Walk<'_> {
    type Item = i64;

    fn next(&mut self) -> Option<i64> {
        let position = self.next?;
        self.next = self.after(position);
        Some(position)
    }
}
