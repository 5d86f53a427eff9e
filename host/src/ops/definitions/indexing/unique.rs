//! Distinct values, and runs of equal ones.

use opdock_base::ensure;
use opdock_base::layout::Layout;
use opdock_plugin::{DType, Reduction, Type};

use super::draw;
use super::lines::{along, flat, histogram, resized, single, take};
use super::masks::{marked_positions, numbered};
use crate::ops::definitions::core;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_unique2(Tensor self, bool sorted=True, bool return_inverse=False, bool return_counts=False) \
             -> (Tensor, Tensor, Tensor)",
            plan_unique,
            sample_unique,
            Bound::Exact,
        )
        .means(
            "Gives the distinct elements and, if asked, where each element went and how often \
             each occurs. Their number depends on the data.",
        );
    table
        .define(
            "unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, \
             int? dim=None) -> (Tensor, Tensor, Tensor)",
            plan_consecutive,
            sample_consecutive,
            Bound::Exact,
        )
        .means(
            "Keeps the first of each run of equal elements or slices. Their number depends on the \
             data.",
        );
}

/// Which of the optional results the caller asked for.
#[derive(Clone, Copy)]
struct Wanted {
    inverse: bool,
    counts: bool,
}

/// Groups of equal elements.
struct Groups {
    /// The first of each.
    values: Tensor,
    /// For each element, its group.
    inverse: Option<Tensor>,
    counts: Option<Tensor>,
}

impl Wanted {
    /// Plans `values` of that rank, and an inverse of that shape.
    fn plan<'a>(
        self,
        source: &'a Tensor,
        rank: usize,
        inverse_shape: &'a [i64],
        group: impl FnOnce() -> Result<Groups> + 'a,
    ) -> Result<Plan<'a>> {
        // A kernel leaves an unwanted result unallocated, which makes it empty.
        let vector = OutputMeta::Dynamic { dtype: DType::I64, rank: 1 };
        let inverse =
            if self.inverse { OutputMeta::new(inverse_shape, DType::I64)? } else { vector.clone() };
        Ok(Plan::new(
            [OutputMeta::Dynamic { dtype: source.dtype(), rank }, inverse, vector],
            move || {
                let Groups { values, inverse, counts } = group()?;
                let nothing = || Tensor::empty(source.device(), &[0], DType::I64);
                let inverse =
                    inverse.map_or_else(nothing, |inverse| inverse.view(inverse_shape))?;
                Ok((values, inverse, counts.map_or_else(nothing, Ok)?))
            },
        ))
    }
}

fn plan_unique(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, (), inverse, counts): (&Tensor, _, bool, bool) = args.unpack()?;
    let wanted = Wanted { inverse, counts };
    wanted.plan(source, 1, source.shape(), move || {
        let elements = flat(source)?;
        match counted(&elements, wanted)? {
            Some(groups) => Ok(groups),
            None => sorted(&elements, wanted),
        }
    })
}

fn plan_consecutive(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, inverse, counts, dim): (&Tensor, bool, bool, Option<i64>) = args.unpack()?;
    let wanted = Wanted { inverse, counts };
    let Some(dim) = dim else {
        return wanted.plan(source, 1, source.shape(), move || runs(&flat(source)?, 0, wanted));
    };
    ensure!(source.rank() > 0, "self is 0-dimensional, and has no dim {dim}");
    let dim = source.axis(dim)?;
    ensure!(
        !resized(source.shape(), dim, 1).contains(&0),
        "the slices of self ({source:?}) along dim {dim} are empty"
    );
    let group = move || runs(source, dim, wanted);
    let plan = wanted.plan(source, source.rank(), &source.shape()[dim..=dim], group)?;
    Ok(plan.arranged(move |shape| outermost(shape, dim)))
}

/// The dense layout in which the slices along `dim` are contiguous, and follow one another.
fn outermost(shape: &[i64], dim: usize) -> Result<Layout> {
    let slice = Layout::contiguous(&resized(shape, dim, 1))?;
    Layout::new(shape, &resized(slice.strides(), dim, slice.numel().max(1)), 0)
}

/// The runs of equal slices along `dim`.
fn runs(source: &Tensor, dim: usize, wanted: Wanted) -> Result<Groups> {
    let (device, length, lines) = (source.device(), source.shape()[dim], along(source, dim)?);
    let (program, opens_run) =
        (Builder::new(device), Tensor::ones(device, &[length], DType::Bool)?);
    let (earlier, later) = (lines.slice(1, 0, -1, 1)?, lines.slice(1, 1, length, 1)?);
    let differs = program.load(&later).ne(program.load(&earlier));
    let after_first = opens_run.slice(0, 1, length, 1)?;
    if matches!(lines.shape(), [1, _, 1]) {
        program.store(&[(differs, &single(&after_first)?)])?;
    } else {
        after_first.copy_(&program.reduce(
            Reduction::Max,
            differs,
            &[0, 2],
            false,
            DType::Bool,
        )?)?;
    }
    let starts = marked_positions(&opens_run)?;
    let counts = || {
        let ends = Tensor::full(device, starts.shape(), length, DType::I64)?;
        ends.slice(0, 0, -1, 1)?.copy_(&starts.slice(0, 1, length, 1)?)?;
        ends.sub_(&starts).map(|()| ends)
    };
    Ok(Groups {
        values: take(source, dim, &starts)?,
        inverse: wanted.inverse.then(|| numbered(&opens_run)).transpose()?,
        counts: wanted.counts.then(counts).transpose()?,
    })
}

fn sorted(elements: &Tensor, wanted: Wanted) -> Result<Groups> {
    let (sorted, order) = core::sort(&elements.unsqueeze(0)?, false)?;
    let groups = runs(&flat(&sorted)?, 0, wanted)?;
    drop(sorted);
    let unsort = |in_order: Tensor| {
        let inverse = Tensor::empty(elements.device(), in_order.shape(), DType::I64)?;
        core::scatter(&inverse, &single(&order)?, &in_order, None).map(|()| inverse)
    };
    Ok(Groups { inverse: groups.inverse.map(unsort).transpose()?, ..groups })
}

/// Groups integers without sorting, if a histogram of them has no more bins than they are many.
/// Labels and token ids are like that.
fn counted(elements: &Tensor, wanted: Wanted) -> Result<Option<Groups>> {
    if elements.dtype().is_float() || elements.numel() == 0 {
        return Ok(None);
    }
    let program = Builder::new(elements.device());
    let element = program.load(elements).cast(Type::I64);
    let extremes = [Reduction::Min, Reduction::Max].map(|extreme| (extreme, element, DType::I64));
    let [least, greatest] = program.reduce_many(extremes, &[0], false)?.map(|x| program.load(&x));
    let last_bin = program.map(greatest - least, DType::I64)?.peek()?[0].to_i64();
    if !(0..elements.numel()).contains(&last_bin) {
        return Ok(None);
    }
    let bins = program.map(element - least, DType::I64)?;
    let counts = histogram(&bins, last_bin + 1)?;
    let filled = marked_positions(&counts)?;
    Ok(Some(Groups {
        values: program.map(program.load(&filled) + least, elements.dtype())?,
        inverse: wanted.inverse.then(|| take(&flat(&numbered(&counts)?)?, 0, &bins)).transpose()?,
        counts: wanted.counts.then(|| take(&counts, 0, &filled)).transpose()?,
    }))
}

fn sample_unique(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, spread) = (s.shape(0..=3), s.pick(&[3, 100, 100_000]));
    let source = s.filled(&shape, s.dtype, |s| (s.int(-20..=20) * spread / 20).into())?;
    Ok(values![source, true, s.flag(), s.flag()])
}

fn sample_consecutive(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dim, axis) = draw::shape_and_dim(s, 1..=3);
    let dim = s.flag().then_some(dim);
    // Changes are so rare that neighbouring slices are often equal.
    let slice = if dim.is_some() { resized(&shape, axis, 1).iter().product() } else { 1 };
    let source = s.filled(&shape, s.dtype, |s| (s.int(0..=2 * slice) == 0).into())?;
    Ok(values![source, s.flag(), s.flag(), dim])
}
