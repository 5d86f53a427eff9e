//! NumPy's advanced indexing: `index` and `index_put`.

use std::ops::Range;

use opdock_base::layout::{Dims, Layout, broadcast, count};
use opdock_base::{ensure, invalid};
use opdock_plugin::DType;

use super::draw;
use super::selection::{INDEX_DTYPES, Selection, strides_around};
use super::update::{Form, Merge};
use crate::ops::batching::{along, defined};
use crate::ops::definitions::indices::check_range;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let index = "index.Tensor(Tensor self, Tensor?[] indices) -> Tensor";
    table
        .define(index, plan_index, sample_index, Bound::Exact)
        .means("Reads self[indices], by tensors of indices or masks.")
        .batched(&[defined]);
    table
        .define(
            "index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
            |args| plan_index_put(args, Form::New),
            sample_index_put,
            Bound::Sums,
        )
        .means(
            "Gives self with values written to self[indices], or added there if accumulate is \
             set.",
        )
        .batched(&[along::index_put])
        .with_own_in_place(|args| plan_index_put(args, Form::InPlace));
}

/// One of the caller's indices that is not `None`.
#[derive(Clone)]
struct Subscript<'a> {
    /// Its place in the list.
    entry: usize,
    /// One dimension of `self`, or as many as a mask has.
    dims: Range<usize>,
    tensor: &'a Tensor,
}

impl Subscript<'_> {
    fn is_mask(&self) -> bool {
        !INDEX_DTYPES.contains(self.tensor.dtype())
    }

    /// An index for each of its dimensions.
    fn indices(&self) -> Result<Vec<Tensor>> {
        if !self.is_mask() {
            return Ok(vec![self.tensor.clone()]);
        }
        let coordinates: Tensor = call!("nonzero", self.tensor)?;
        (0..self.dims.len()).map(|dim| coordinates.select(1, dim as i64)).collect()
    }
}

/// A valid list of indices.
#[derive(Clone)]
struct Subscripts<'a> {
    entries: Vec<Subscript<'a>>,
    /// An order of the dimensions of `self` in which the indexed ones are neighbours: those that
    /// are apart come first.
    order: Dims,
    /// Where the indexed dimensions are in that order.
    indexed: Range<usize>,
    /// The shape to which the indices that are not masks broadcast.
    common: Dims,
}

impl<'a> Subscripts<'a> {
    fn new(source: &Tensor, indices: &[Option<&'a Tensor>]) -> Result<Self> {
        let (mut entries, mut common, mut next) = (Vec::new(), Dims::new(), 0);
        for (entry, &tensor) in indices.iter().enumerate() {
            let mask = tensor.filter(|tensor| matches!(tensor.dtype(), DType::Bool | DType::U8));
            let dims = next..next + mask.map_or(1, Tensor::rank);
            next = dims.end;
            ensure!(next <= source.rank(), "indices are too many for self ({source:?})");
            let Some(tensor) = tensor else { continue };
            if mask.is_some() {
                ensure!(
                    !dims.is_empty() && *tensor.shape() == source.shape()[dims.clone()],
                    "the mask indices[{entry}] ({tensor:?}) does not match self ({source:?}) from dim {}",
                    dims.start
                );
            } else {
                INDEX_DTYPES.check(tensor.dtype(), &format!("indices[{entry}], unless a mask,"))?;
                common = joined(&common, tensor, entry)?;
            }
            entries.push(Subscript { entry, dims, tensor });
        }
        let dims: Dims =
            entries.iter().flat_map(|entry| entry.dims.clone()).map(|dim| dim as i64).collect();
        ensure!(!dims.is_empty(), "indices must hold a tensor");
        let first = if dims.windows(2).all(|pair| pair[0] + 1 == pair[1]) { dims[0] } else { 0 };
        let mut order: Dims = (0..source.rank() as i64).filter(|dim| !dims.contains(dim)).collect();
        order.insert_from_slice(first as usize, &dims);
        Ok(Self { entries, order, indexed: first as usize..first as usize + dims.len(), common })
    }

    fn has_mask(&self) -> bool {
        self.entries.iter().any(Subscript::is_mask)
    }

    /// The shape of the picked elements, if the indices broadcast to `common`.
    fn picked_shape(&self, source: &Tensor, common: &[i64]) -> Dims {
        let extents: Dims = self.order.iter().map(|&dim| source.shape()[dim as usize]).collect();
        [&extents[..self.indexed.start], common, &extents[self.indexed.end..]].concat().into()
    }

    /// A view of an index that broadcasts to the picked elements.
    fn aligned(&self, index: &Tensor) -> Result<Tensor> {
        (self.indexed.end..self.order.len()).try_fold(index.clone(), |index, _| index.unsqueeze(-1))
    }

    fn check_ranges(&self, source: &Tensor) -> Result<()> {
        let used = |entry: &&Subscript<'_>| !entry.is_mask() && !self.common.contains(&0);
        self.entries.iter().filter(used).try_for_each(|Subscript { entry, dims, tensor }| {
            let extent = source.shape()[dims.start];
            check_range(tensor, &format!("indices[{entry}]"), -extent..extent, None)
        })
    }

    fn select(&self, source: &Tensor) -> Result<Selection> {
        let (mut indices, mut common) = (Vec::new(), self.common.clone());
        for subscript in &self.entries {
            for index in subscript.indices()? {
                common = joined(&common, &index, subscript.entry)?;
                indices.push(self.aligned(&index)?);
            }
        }
        let (shape, from_end) =
            (self.picked_shape(source, &common), !self.entries.iter().all(Subscript::is_mask));
        Selection::new(
            &source.permute(&self.order)?,
            self.indexed.clone(),
            &indices,
            &shape,
            from_end,
        )
    }

    /// The layout of the picked elements. ATen orders their dimensions as those of `self`, and then
    /// as those of the indices. A mask stands for vectors, which have no order.
    fn layout(&self, source: &Tensor, shape: &[i64]) -> Result<Layout> {
        let count = shape.len() + self.indexed.len() - source.rank();
        let strides = strides_around(&source.permute(&self.order)?, self.indexed.clone(), count);
        let mut layouts = vec![Layout::new(shape, &strides, 0)?];
        for subscript in self.entries.iter().filter(|subscript| !subscript.is_mask()) {
            layouts.push(self.aligned(subscript.tensor)?.layout().clone());
        }
        Layout::following(shape, &layouts)
    }
}

/// The shape to which one more index broadcasts with those before it.
fn joined(common: &[i64], index: &Tensor, entry: usize) -> Result<Dims> {
    broadcast(common, index.shape()).map_err(|_| {
        invalid!("indices[{entry}] picks {:?}, but the others pick {common:?}", index.shape())
    })
}

fn check_values(values: &Tensor, picked: &[i64]) -> Result<()> {
    ensure!(
        values.layout().expand(picked).is_ok(),
        "values ({values:?}) does not broadcast to the {picked:?} elements that indices picks"
    );
    Ok(())
}

fn plan_index(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, indices): (&Tensor, Vec<Option<&Tensor>>) = args.unpack()?;
    let subscripts = Subscripts::new(source, &indices)?;
    let (dtype, shape) = (source.dtype(), subscripts.picked_shape(source, &subscripts.common));
    let (checked, selecting) = (subscripts.clone(), subscripts.clone());
    let read = move || selecting.select(source)?.read();
    let plan = if subscripts.has_mask() {
        let rank = shape.len() + usize::from(subscripts.common.is_empty());
        Plan::new([OutputMeta::Dynamic { dtype, rank }], read)
            .arranged(move |shape| subscripts.layout(source, shape))
    } else {
        Plan::new([OutputMeta::Tensor { layout: subscripts.layout(source, &shape)?, dtype }], read)
    };
    Ok(plan.checking(move || checked.check_ranges(source)))
}

fn plan_index_put(args: Args<'_>, form: Form) -> Result<Plan<'_>> {
    let (target, indices, values, accumulate): (&Tensor, Vec<Option<&Tensor>>, &Tensor, bool) =
        args.unpack()?;
    let (subscripts, dtype) = (Subscripts::new(target, &indices)?, target.dtype());
    ensure!(values.dtype() == dtype, "values ({values:?}) must be {dtype}, as self is");
    if !subscripts.has_mask() {
        let picked = subscripts.picked_shape(target, &subscripts.common);
        count(&picked)?;
        check_values(values, &picked)?;
    }
    form.check_apart(target, values, "values")?;
    indices.iter().flatten().try_for_each(|index| form.check_apart(target, index, "indices"))?;
    let (checked, merge) = (subscripts.clone(), Merge::accumulating(accumulate));
    let plan = form.plan(target, OutputMeta::like(target, dtype)?, merge, move |target| {
        let selection = subscripts.select(target)?;
        check_values(values, &selection.shape).map(|()| (selection, values.clone()))
    })?;
    Ok(plan.checking(move || checked.check_ranges(target)))
}

/// `self`, and indices that pick no element twice if they must be `distinct`.
fn sample_subscripts(s: &mut Sampler<'_>, distinct: bool) -> Result<(Tensor, Vec<Option<Tensor>>)> {
    let (shape, _, first) = draw::shape_and_dim(s, 1..=4);
    let (mut indices, extent) = (vec![None; first], shape[first]);
    if s.int(0..=3) == 0 {
        let end = s.int(first as i64 + 1..=shape.len() as i64) as usize;
        indices.push(Some(draw::mask(s, &shape[first..end])?));
        return Ok((s.tensor(&shape)?, indices));
    }
    let count = s.int(1..=extent);
    indices.push(Some(match distinct {
        true => draw::distinct(s, &[count], 0, -extent / 2..extent - extent / 2, DType::I64)?,
        false => draw::indices(s, &[count], -extent..extent)?,
    }));
    for &extent in &shape[first + 1..] {
        let picks = s.pick(&[vec![count], vec![1, count], vec![]]);
        indices.push(s.maybe(|s| draw::indices(s, &picks, -extent..extent))?);
    }
    Ok((s.tensor(&shape)?, indices))
}

fn sample_index(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    sample_subscripts(s, false).map(|(source, indices)| values![source, indices])
}

fn sample_index_put(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let accumulate = s.flag();
    let (target, indices) = sample_subscripts(s, !accumulate)?;
    let borrowed: Vec<_> = indices.iter().map(Option::as_ref).collect();
    let subscripts = Subscripts::new(&target, &borrowed)?;
    let common = if subscripts.has_mask() { &[1] } else { &subscripts.common[..] };
    let picked = subscripts.picked_shape(&target, common);
    let skipped = if s.flag() { 0 } else { s.int(0..=picked.len() as i64) as usize };
    Ok(values![target, indices, s.tensor(&picked[skipped..])?, accumulate])
}
