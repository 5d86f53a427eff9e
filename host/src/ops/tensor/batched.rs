//! Tensors inside vmap. Such a tensor's layout is that of its first example, and for each of its
//! levels a hidden stride leads to the others.

use std::sync::Arc;

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout};

use crate::ops::vmap::Level;
use crate::{DType, Device, Error, Result, Tensor};

/// Levels, outermost first, each with its stride in elements.
pub(super) type Batch = Vec<(Level, i64)>;

impl Tensor {
    #[inline]
    pub(super) fn batch(&self) -> &[(Level, i64)] {
        self.batch.as_deref().map_or(&[], Vec::as_slice)
    }

    #[inline]
    pub(crate) fn is_batched(&self) -> bool {
        self.batch.is_some()
    }

    pub(crate) fn levels(&self) -> impl Iterator<Item = &Level> {
        self.batch().iter().map(|(level, _)| level)
    }

    pub(crate) fn has_level(&self, level: &Level) -> bool {
        self.levels().any(|own| own == level)
    }

    /// A view of the same elements of the storage, which therefore needs no check.
    fn rebatched(&self, layout: Layout, batch: Batch) -> Self {
        let batch = (!batch.is_empty()).then(|| Arc::new(batch));
        Self { view: self.view.with_layout(layout), device: self.device.clone(), batch }
    }

    /// Makes one of its dimensions the batch axis of a level that it lacks.
    pub(crate) fn hide(&self, level: &Level, dim: i64) -> Result<Self> {
        let (layout, size) = (self.layout().select(dim, 0)?, level.size());
        ensure!(self.size(dim)? == size, "dim {dim} of {self:?} is not a batch of {size}");
        let mut batch = self.batch().to_vec();
        let place = batch.partition_point(|(own, _)| own.order() < level.order());
        batch.insert(place, (level.clone(), self.strides()[self.axis(dim)?]));
        Ok(self.rebatched(layout, batch))
    }

    /// Makes a level its first dimension, along which it repeats if it lacks that level.
    pub(crate) fn reveal(&self, level: &Level) -> Result<Self> {
        let mut batch = self.batch().to_vec();
        let place = batch.iter().position(|(own, _)| own == level);
        let stride = place.map_or(0, |place| batch.remove(place).1);
        let shape = [&[level.size()], self.shape()].concat();
        let layout = Layout::new(&shape, &[&[stride], self.strides()].concat(), self.offset())?;
        Ok(self.rebatched(layout, batch))
    }

    /// [Hides](Self::hide) its leading dimensions, one for each level.
    pub(crate) fn hide_all(&self, levels: &[Level]) -> Result<Self> {
        levels.iter().try_fold(self.clone(), |tensor, level| tensor.hide(level, 0))
    }

    /// [Reveals](Self::reveal) levels as its leading dimensions, in their order.
    pub(crate) fn reveal_all(&self, levels: &[Level]) -> Result<Self> {
        levels.iter().rev().try_fold(self.clone(), |tensor, level| tensor.reveal(level))
    }

    /// All the examples that it stands for.
    pub(crate) fn whole_batch(&self) -> Result<Self> {
        self.reveal_all(&crate::ops::vmap::levels([self])?)
    }

    /// A new storage with a dense `layout` for each example.
    pub(crate) fn allocate_batch(
        device: &Device,
        layout: Layout,
        dtype: DType,
        levels: &[Level],
    ) -> Result<Self> {
        let shape: Dims = levels.iter().map(Level::size).chain([layout.numel()]).collect();
        Self::for_result(device, Layout::contiguous(&shape)?, dtype)?
            .hide_all(levels)?
            .with_layout(layout)
    }

    /// Refuses to stand for one example where it has many.
    pub(crate) fn check_readable(&self) -> Result<()> {
        if !self.is_batched() {
            return Ok(());
        }
        crate::ops::vmap::levels([self])?;
        Err(Error::batched(format!("{self:?} cannot be read")))
    }

    /// Refuses a target that has no place for each example of those levels.
    pub(crate) fn check_holds(&self, levels: &[Level]) -> Result<()> {
        match levels.iter().find(|level| !self.has_level(level)).map(Level::size) {
            None => Ok(()),
            Some(size) => Err(Error::batched(format!(
                "a batch of {size} cannot be written to {self:?}, which is outside it"
            ))),
        }
    }
}
