//! Cuts a view into the ranges of memory that are worth one transfer each.

use std::ops::Range;

use super::Layout;
use crate::Result;

impl Layout {
    /// Parts of this view, within which no gap is wider than `widest_gap` elements. It has elements.
    pub fn pieces(&self, widest_gap: i64) -> Result<Vec<Self>> {
        let spread = (0..self.rank()).filter(|&dim| self.shape[dim] > 1 && self.strides[dim] > 0);
        if let Some(outer) = spread.max_by_key(|&dim| self.strides[dim]) {
            let row = |index| self.select(outer as i64, index);
            let span = row(0)?.span();
            let gap = self.strides[outer] - (span.end - span.start);
            if gap > widest_gap || row(0)?.pieces(widest_gap)?.len() > 1 {
                let rows = (0..self.shape[outer]).map(|index| row(index)?.pieces(widest_gap));
                return Ok(rows.collect::<Result<Vec<_>>>()?.concat());
            }
        }
        Ok(vec![self.clone()])
    }

    /// Calls `visit` with each range of adjacent positions that this view holds. It has elements.
    pub fn for_each_run(&self, mut visit: impl FnMut(Range<i64>)) -> Result<()> {
        let (mut length, mut outer) = (1, Vec::new());
        for (extent, stride) in self.by_rising_stride() {
            match stride {
                0 => {}
                _ if stride == length => length *= extent,
                _ => outer.insert(0, (extent, stride)),
            }
        }
        let starts = Self::from_dims(outer, self.offset)?;
        starts.positions().for_each(|start| visit(start..start + length));
        Ok(())
    }
}
