//! What the scatters share: writing to a [`Selection`], in a copy of `self` or in `self`.

use opdock_base::ensure;
use opdock_base::layout::Overlap;
use opdock_plugin::{DType, Reduction};

use super::lines::repeated;
use super::selection::{Located, Selection};
use crate::ops::definitions::core;
use crate::ops::definitions::indices::unexpanded;
use crate::ops::program::{Builder, identity};
use crate::ops::{OutputMeta, Plan};
use crate::{Result, Tensor};

/// A target with this many elements for each update is not worth a working copy of the whole.
const ELEMENTS_PER_UPDATE: i64 = 16;

/// How updates meet what is in the target.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Merge {
    /// With none, an update replaces.
    pub(super) reduction: Option<Reduction>,
    /// Whether an updated element's old value is among those reduced.
    pub(super) include_self: bool,
    /// Whether the sum is divided by the number of its terms.
    pub(super) mean: bool,
}

impl Merge {
    pub(super) const REPLACE: Self = Self { reduction: None, include_self: true, mean: false };
    pub(super) const ADD: Self = Self { reduction: Some(Reduction::Sum), ..Self::REPLACE };

    pub(in crate::ops) fn accumulating(accumulate: bool) -> Self {
        if accumulate { Self::ADD } else { Self::REPLACE }
    }
}

/// Where an operator's result goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::ops) enum Form {
    New,
    InPlace,
}

impl Form {
    /// Refuses, as ATen does, to write in place to a target that one of the inputs overlaps.
    pub(super) fn check_apart(self, target: &Tensor, input: &Tensor, name: &str) -> Result<()> {
        let dense = || target.layout().is_dense() && input.layout().is_dense();
        let overlaps = matches!(target.overlap(input), Overlap::Same | Overlap::Partial) && dense();
        ensure!(self == Self::New || !overlaps, "{name} ({input:?}) overlaps self; copy it first");
        Ok(())
    }

    /// Plans an update of `original`, or of a copy that is as `copy` specifies. `locate` selects from
    /// either, and gives the updates, which broadcast to the selection.
    pub(in crate::ops) fn plan<'a>(
        self,
        original: &'a Tensor,
        copy: OutputMeta,
        merge: Merge,
        locate: impl FnOnce(&Tensor) -> Result<(Selection, Tensor)> + 'a,
    ) -> Result<Plan<'a>> {
        if self == Self::InPlace {
            original.check_writable("self")?;
        }
        let meta = if self == Self::New { copy } else { OutputMeta::Argument(0) };
        Ok(Plan::new([meta.clone()], move || {
            let target = match meta {
                OutputMeta::Tensor { layout, dtype } => {
                    let copy = Tensor::allocate(original.device(), layout, dtype)?;
                    copy.copy_(original).map(|()| copy)?
                }
                _ => original.clone(),
            };
            let (selection, updates) = locate(&target)?;
            let Located { region, has_gaps, index } = selection.located()?;
            let updates = updates.expand(&selection.shape)?.reshape(index.shape())?;
            let (index, updates) = (apart(index, &target)?, apart(updates, &target)?);
            let dtype = target.dtype();
            let needs_copy =
                merge.mean || (merge.reduction.is_some() && core::wide(dtype) != dtype);
            if index.numel() == 0 {
                Ok(target)
            } else if needs_copy
                && (has_gaps || region.numel() / ELEMENTS_PER_UPDATE > index.numel())
            {
                merge_touched(&region, &index, &updates, merge).map(|()| target)
            } else {
                merge_into(&region, &index, &updates, merge).map(|()| target)
            }
        }))
    }
}

/// An input in a storage other than the target's.
fn apart(input: Tensor, target: &Tensor) -> Result<Tensor> {
    if input.shares_storage(target) { input.duplicate() } else { Ok(input) }
}

/// A narrow dtype or a mean costs a pass over the whole of `target`.
fn merge_into(target: &Tensor, index: &Tensor, updates: &Tensor, merge: Merge) -> Result<()> {
    let (device, dtype) = (target.device(), target.dtype());
    if let Some(reduction) = merge.reduction.filter(|_| !merge.include_self) {
        core::scatter(target, index, &repeated(identity(reduction, dtype), index, dtype)?, None)?;
    }
    if !merge.mean {
        return core::scatter(target, index, updates, merge.reduction);
    }
    let totals = target.to_dtype(core::wide(dtype))?;
    core::scatter(&totals, index, updates, merge.reduction)?;
    let counts = Tensor::full(device, target.shape(), merge.include_self, DType::I64)?;
    core::scatter(&counts, index, &repeated(1, index, DType::I64)?, merge.reduction)?;
    let program = Builder::new(device);
    let (total, count) = (program.load(&totals), program.load(&counts).max(1));
    let mean = if dtype.is_float() {
        total / count
    } else {
        let total = total.round_to(dtype);
        total / count - (total % count).lt(0)
    };
    program.store(&[(mean, target)])
}

/// Merges in a copy of only those elements that have an update, and writes them back.
fn merge_touched(target: &Tensor, index: &Tensor, updates: &Tensor, merge: Merge) -> Result<()> {
    let (touched, leaders) = (core::gather(target, index)?, first_occurrences(index)?);
    merge_into(&touched, &leaders, updates, merge)?;
    core::scatter(target, index, &core::gather(&touched, &leaders)?, None)
}

/// For each element of `[O, M, I]`, the first place in its line that holds the same index.
fn first_occurrences(index: &Tensor) -> Result<Tensor> {
    let distinct_lines = unexpanded(index)?.transpose(1, 2)?;
    let length = distinct_lines.shape()[2];
    let (sorted, order) = core::sort(&distinct_lines.reshape(&[-1, length])?, false)?;
    let (sorted, order) = (sorted.unsqueeze(2)?, order.unsqueeze(2)?);

    let (program, later) = (Builder::new(index.device()), |x: &Tensor| x.slice(1, 1, length, 1));
    let starts = Tensor::zeros(index.device(), sorted.shape(), DType::I64)?;
    let differs = program.load(&later(&sorted)?).ne(program.load(&sorted.slice(1, 0, -1, 1)?));
    let place = program.coordinate(later(&sorted)?.shape(), 1) + 1;
    program.store(&[(differs.select(place, 0), &later(&starts)?)])?;
    let leaders = core::gather(&order, &core::scan(&starts, Reduction::Max)?)?;

    let unsorted = Tensor::empty(index.device(), sorted.shape(), DType::I64)?;
    core::scatter(&unsorted, &order, &leaders, None)?;
    unsorted.view(distinct_lines.shape())?.transpose(1, 2)?.expand(index.shape())
}
