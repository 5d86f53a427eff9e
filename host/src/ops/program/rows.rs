//! Runs expressions that use reductions of their own values, as one row program.

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout};
use opdock_plugin::DType;
use smallvec::SmallVec;

use super::builder::{Bound, Source, mask};
use super::{Builder, Expr, Store};
use crate::ops::router;
use crate::{Result, Tensor};

/// A bound program with its rows.
struct Rows<'a> {
    bound: Bound<'a>,
    /// A bit for each dimension of a row.
    reduced: u32,
    /// The shape with one element for each row.
    kept: Dims,
    /// For each output, whether it has that shape.
    per_row: SmallVec<[bool; 4]>,
}

impl Builder {
    /// New tensors of values that use [`Expr::over_row`], where a row is the elements that differ
    /// only along `dims`. A value that is the same along a row has extents of 1 there.
    ///
    /// It is one launch that reads each input once, if the driver holds such a row. Otherwise it is
    /// one launch for each reduction that waits for another, and one for the results.
    ///
    /// ```
    /// use opdock::program::{Builder, Reduction};
    /// use opdock::{DType, Runtime, Tensor};
    ///
    /// let device = Runtime::new().device("reference")?;
    /// let counts = Tensor::from_slice(&device, &[1.0_f32, 3.0, 2.0, 2.0], &[2, 2])?;
    ///
    /// let program = Builder::new(&device);
    /// let x = program.load(&counts);
    /// let total = x.over_row(Reduction::Sum);
    /// let [shares, totals] = program.map_rows(&[1], [(x / total, DType::F32), (total, DType::F32)])?;
    /// assert_eq!(shares.to_vec::<f32>()?, [0.25, 0.75, 0.5, 0.5]);
    /// assert_eq!(totals.shape(), [2, 1]);
    /// # Ok::<(), opdock::Error>(())
    /// ```
    pub fn map_rows<const N: usize>(
        &self,
        dims: &[i64],
        values: [(Expr<'_>, DType); N],
    ) -> Result<[Tensor; N]> {
        let stores = values.map(|(value, dtype)| Store::new(value, dtype));
        if let Some(batch) = self.revealed(&stores, &[])? {
            return batch.hide(self.map_rows(&batch.shifted(dims)?, values)?);
        }
        self.bind_rows(dims, &stores, |rows| {
            let Bound { shape, tensors, .. } = &rows.bound;
            let full = Layout::following(shape, tensors.iter().map(|it| it.layout()))?;
            let outputs = stores.iter().zip(&rows.per_row).map(|(store, &per_row)| {
                let layout = if per_row { Layout::contiguous(&rows.kept)? } else { full.clone() };
                Tensor::for_result(&self.device, layout, store.dtype)
            });
            let outputs = outputs.collect::<Result<Vec<_>>>()?;
            self.launch_rows(&rows, &stores, outputs.iter())?;
            Ok(outputs.try_into().expect("one tensor for each value"))
        })
    }

    /// As [`map_rows`](Self::map_rows), into tensors of the shapes that it would give. A target may
    /// be an input, but may not partly overlap one.
    pub fn store_rows(&self, dims: &[i64], values: &[(Expr<'_>, &Tensor)]) -> Result<()> {
        let stores: Vec<_> =
            values.iter().map(|&(value, target)| Store::new(value, target.dtype())).collect();
        if let Some(batch) = self.revealed(&stores, values)? {
            let dims = batch.shifted(dims)?;
            return batch.store(values, |values| self.store_rows(&dims, values));
        }
        let targets = values.iter().map(|&(_, target)| target);
        self.bind_rows(dims, &stores, |rows| {
            for (target, &per_row) in targets.clone().zip(&rows.per_row) {
                let shape = if per_row { &rows.kept } else { &rows.bound.shape };
                target.check_on(&self.device, "a target")?;
                ensure!(
                    target.shape() == &shape[..],
                    "values of shape {shape:?} cannot be stored in {target:?}"
                );
            }
            router::guard_writes(targets.clone(), || {
                self.launch_rows(&rows, &stores, targets.clone())
            })
        })
    }

    fn bind_rows<T>(
        &self,
        dims: &[i64],
        stores: &[Store<'_>],
        launch: impl FnOnce(Rows<'_>) -> Result<T>,
    ) -> Result<T> {
        let with_rows = |mut bound: Bound<'_>| {
            let has_rows = bound.compiled.program.is_row_program();
            ensure!(has_rows, "no value uses over_row, so there are no rows; use map or store");
            let (rank, sources) = (bound.shape.len(), self.sources.borrow());
            let reduced = mask(dims, rank)?;
            let is_reduced = |dim: usize| reduced >> dim & 1 == 1;
            bound.compiled.mark_row_inputs(|input| {
                let Source::Tensor(tensor) = &sources[input] else { return false };
                let mut own = (rank - tensor.rank()..).zip(tensor.shape());
                own.all(|(dim, &extent)| extent == 1 || !is_reduced(dim))
            })?;
            let kept = (0..rank).map(|dim| if is_reduced(dim) { 1 } else { bound.shape[dim] });
            let (kept, per_row) = (kept.collect(), bound.compiled.outputs_per_row());
            launch(Rows { bound, reduced, kept, per_row })
        };
        self.bind(|| self.graph.finish(stores), with_rows)
    }

    fn launch_rows<'a>(
        &self,
        rows: &Rows<'_>,
        stores: &[Store<'_>],
        outputs: impl Iterator<Item = &'a Tensor> + Clone,
    ) -> Result<()> {
        if !rows.bound.shape.contains(&0) {
            return self.launch(&rows.bound, rows.reduced, outputs);
        }
        // Only what is stored for each row can have elements.
        let (stores, outputs): (Vec<Store<'_>>, Vec<&Tensor>) =
            stores.iter().copied().zip(outputs).filter(|(_, output)| output.numel() > 0).unzip();
        if stores.is_empty() {
            return Ok(());
        }
        self.bind(
            || self.graph.finish_for_empty_rows(&stores),
            |mut bound| {
                bound.shape = rows.kept.clone();
                self.launch(&bound, 0, outputs.iter().copied())
            },
        )
    }
}
