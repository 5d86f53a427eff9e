//! Programs under vmap: the batch axes become leading dimensions of the inputs, for one launch.

use opdock_base::ensure;
use opdock_base::layout::{Dims, axes, broadcast};

use super::builder::Source;
use super::{Builder, Expr, Store};
use crate::ops::vmap::{self, Level};
use crate::{Result, Tensor};

/// While it lives, the builder's inputs show their batch axes.
pub(super) struct Revealed<'a> {
    builder: &'a Builder,
    hidden: Vec<Source>,
    levels: Vec<Level>,
    /// That of one example.
    rank: usize,
}

impl Builder {
    /// There is none unless something is batched: an input that `stores` use, or one of `targets`.
    #[inline]
    pub(super) fn revealed(
        &self,
        stores: &[Store<'_>],
        targets: &[(Expr<'_>, &Tensor)],
    ) -> Result<Option<Revealed<'_>>> {
        let batched = |source: &Source| matches!(source, Source::Tensor(it) if it.is_batched());
        let any = || {
            self.sources.borrow().iter().any(batched)
                || targets.iter().any(|(_, target)| target.is_batched())
        };
        if !(any()) {
            return Ok(None);
        }
        let (used, mut sources) =
            (self.graph.finish(stores)?.inputs, self.sources.borrow().clone());
        let tensors = used.iter().filter_map(|&input| match &sources[input] {
            Source::Tensor(tensor) => Some(tensor),
            Source::Position(_) => None,
        });
        let levels = vmap::levels(tensors.chain(targets.iter().map(|(_, target)| *target)))?;
        if levels.is_empty() {
            return Ok(None);
        }
        let mut shape = targets.first().map_or(Dims::new(), |(_, target)| target.shape().into());
        for &input in &used {
            shape = match &sources[input] {
                Source::Tensor(tensor) => broadcast(&shape, tensor.shape())?,
                Source::Position(layout) => broadcast(&shape, layout.clone()?.shape())?,
            };
        }
        for input in used {
            if let Source::Tensor(tensor) = &mut sources[input]
                && tensor.is_batched()
            {
                *tensor = tensor.padded_to(shape.len())?.reveal_all(&levels)?;
            }
        }
        let hidden = self.sources.replace(sources);
        Ok(Some(Revealed { builder: self, hidden, levels, rank: shape.len() }))
    }
}

impl Drop for Revealed<'_> {
    fn drop(&mut self) {
        self.builder.sources.replace(std::mem::take(&mut self.hidden));
    }
}

impl Revealed<'_> {
    /// One example's dimensions among the batch's. Rank 0 has none.
    pub(super) fn shifted(&self, dims: &[i64]) -> Result<Dims> {
        let dims = axes(dims, self.rank)?.into_iter();
        Ok(dims
            .filter(|&dim| dim < self.rank)
            .map(|dim| (dim + self.levels.len()) as i64)
            .collect())
    }

    /// Calls `store` with targets that show their batch axes.
    pub(super) fn store<'g>(
        &self,
        values: &[(Expr<'g>, &Tensor)],
        store: impl FnOnce(&[(Expr<'g>, &Tensor)]) -> Result<()>,
    ) -> Result<()> {
        let targets = values.iter().map(|(_, target)| {
            target.check_holds(&self.levels)?;
            ensure!(
                target.rank() == self.rank,
                "values of rank {} cannot be stored in {target:?}",
                self.rank
            );
            target.reveal_all(&self.levels)
        });
        let targets = targets.collect::<Result<Vec<_>>>()?;
        let values = values.iter().map(|&(value, _)| value).zip(&targets);
        store(&values.collect::<Vec<_>>())
    }

    pub(super) fn hide<const N: usize>(&self, mut outputs: [Tensor; N]) -> Result<[Tensor; N]> {
        for output in &mut outputs {
            *output = output.hide_all(&self.levels)?;
        }
        Ok(outputs)
    }
}
