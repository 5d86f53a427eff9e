//! The oracle's buffers, which hold an estimate for each element.

use std::sync::Arc;

use opdock_driver::reference::arithmetic::{decode, encode};
use opdock_plugin::DType;
use parking_lot::Mutex;

use super::instruction::flushed;
use super::{Estimate, Interval, Rules};

#[derive(Clone)]
pub(super) struct Buffer(pub(super) Arc<Mutex<Cells>>);

pub(super) struct Cells {
    /// The reference's values.
    pub(super) bytes: Vec<u8>,
    /// By element, what is allowed beside them. It is only as long as its last inexact element.
    doubts: Vec<Option<Interval>>,
    /// The bytes in an element of `doubts`, a power of two.
    width: usize,
}

impl Cells {
    #[inline(always)]
    pub(super) fn get(&self, dtype: DType, position: usize) -> Estimate {
        let size = dtype.size();
        let exact = Estimate::exact(
            dtype.loads_as(),
            decode(dtype, &self.bytes[position * size..][..size]),
        );
        match self.doubts.get((position * size) >> self.width.trailing_zeros()) {
            Some(&Some(allowed)) if size == self.width => Estimate { allowed, ..exact },
            Some(Some(_)) => exact.unconstrained(),
            _ => exact,
        }
    }

    /// The doubts about a range of bytes.
    pub(super) fn doubts(&mut self, offset: usize, bytes: usize) -> &mut [Option<Interval>] {
        let end = (offset + bytes).div_ceil(self.width).min(self.doubts.len());
        &mut self.doubts[(offset / self.width).min(end)..end]
    }
}

impl Buffer {
    pub(super) fn new(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(Cells { bytes, doubts: Vec::new(), width: 1 })))
    }

    pub(super) fn load(
        &self,
        dtype: DType,
        positions: impl Iterator<Item = i64>,
        rules: Rules,
    ) -> Vec<Estimate> {
        let cells = self.0.lock();
        positions
            .map(|at| flushed(cells.get(dtype, at as usize), dtype.loads_as(), rules))
            .collect()
    }

    pub(super) fn store(
        &self,
        dtype: DType,
        elements: impl Iterator<Item = (i64, Estimate)>,
        rules: Rules,
    ) {
        let (mut cells, size) = (self.0.lock(), dtype.size());
        if std::mem::replace(&mut cells.width, size) != size {
            cells.doubts.clear();
        }
        for (position, value) in elements {
            let (position, value) =
                (position as usize, rules.stored(flushed(value, dtype.loads_as(), rules), dtype));
            encode(dtype, value.word, &mut cells.bytes[position * size..][..size]);
            let doubt = (!value.is_exact()).then_some(value.allowed);
            if doubt.is_some() && cells.doubts.len() <= position {
                cells.doubts.resize(position + 1, None);
            }
            if let Some(cell) = cells.doubts.get_mut(position) {
                *cell = doubt;
            }
        }
    }
}
