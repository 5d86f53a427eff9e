//! Sums, products, means, variances, norms and the logical reductions.

use opdock_base::ensure;
use opdock_base::layout::{Dims, axes};
use opdock_base::promote::DTypes;
use opdock_plugin::Reduction::{self, Max, Min, Product, Sum};

use crate::ops::batching::{along, defined};
use crate::ops::definitions::core::{near_one, wide};
use crate::ops::definitions::norm::Order;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::value::read;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "sum(Tensor self, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_total(Span::whole(args)?, Sum, read(args.values, 1)?),
            sample_whole,
            Bound::Sums,
        )
        .means("Adds up the elements, over all dimensions or the given ones.")
        .batched(&[defined]);
    table
        .define(
            "sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_total(Span::along(args)?, Sum, read(args.values, 3)?),
            sample_dims,
            Bound::Sums,
        )
        .batched(&[along::dims, defined]);
    table
        .define(
            "prod(Tensor self, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_total(Span::whole(args)?, Product, read(args.values, 1)?),
            |s| Ok(values![sample_factors(s)?]),
            Bound::Sums,
        )
        .means("Multiplies the elements, over all dimensions or the given one.")
        .batched(&[defined]);
    table
        .define(
            "prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_total(Span::along(args)?, Product, read(args.values, 3)?),
            |s| sample_factors(s).map(|factors| values![&factors, s.dim(factors.rank()), s.flag()]),
            Bound::Sums,
        )
        .batched(&[along::dims]);
    table
        .define(
            "mean(Tensor self, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_mean(Span::whole(args)?, read(args.values, 1)?),
            sample_whole,
            Bound::Sums,
        )
        .means("Averages the elements, over all dimensions or the given ones.")
        .batched(&[defined]);
    table
        .define(
            "mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            |args| plan_mean(Span::along(args)?, read(args.values, 3)?),
            sample_dims,
            Bound::Sums,
        )
        .batched(&[along::dims, defined]);
    table
        .define(
            "var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor",
            plan_variance,
            |s| sample_with_number(s, 2, &[0.0, 1.0, 0.5]),
            Bound::Sums,
        )
        .means(
            "Gives the variance over the given dimensions, dividing by their size less \
             correction.",
        )
        .batched(&[along::dims, defined]);
    table
        .define(
            "linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            plan_norm,
            |s| sample_with_number(s, 1, &[2.0, 2.0, 1.0, 0.0, 3.0, f64::INFINITY, f64::NEG_INFINITY]),
            Bound::Sums,
        )
        .means("Gives the vector norm of order ord over the given dimensions.")
        .batched(&[along::dims, defined]);

    table
        .define(
            "all(Tensor self) -> Tensor",
            |args| plan_logical(Span::whole(args)?, Min),
            sample_whole,
            Bound::Exact,
        )
        .means("Tells whether every element is nonzero, over all dimensions or the given ones.")
        .batched(&[defined]);
    table
        .define(
            "any(Tensor self) -> Tensor",
            |args| plan_logical(Span::whole(args)?, Max),
            sample_whole,
            Bound::Exact,
        )
        .means("Tells whether some element is nonzero, over all dimensions or the given ones.")
        .batched(&[defined]);
    table
        .define(
            "all.dim(Tensor self, int dim, bool keepdim=False) -> Tensor",
            |args| plan_logical(Span::along(args)?, Min),
            sample_dim,
            Bound::Exact,
        )
        .batched(&[along::dims]);
    table
        .define(
            "any.dim(Tensor self, int dim, bool keepdim=False) -> Tensor",
            |args| plan_logical(Span::along(args)?, Max),
            sample_dim,
            Bound::Exact,
        )
        .batched(&[along::dims]);
    table
        .define(
            "all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor",
            |args| plan_logical(Span::along_just(args)?, Min),
            sample_dims,
            Bound::Exact,
        )
        .batched(&[along::dims, defined]);
    table
        .define(
            "any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor",
            |args| plan_logical(Span::along_just(args)?, Max),
            sample_dims,
            Bound::Exact,
        )
        .batched(&[along::dims, defined]);
}

/// A tensor, and the dimensions along which it is reduced.
pub(super) struct Span<'a> {
    pub(super) tensor: &'a Tensor,
    /// Rising, and none at rank 0.
    pub(super) dims: Dims,
    pub(super) keepdim: bool,
}

impl<'a> Span<'a> {
    /// Along every dimension if `dims` is absent.
    fn new(tensor: &'a Tensor, dims: Option<Dims>, keepdim: bool) -> Result<Self> {
        let chosen = dims.map(|dims| axes(&dims, tensor.rank())).transpose()?;
        let dims = (0..tensor.rank()).filter(|dim| chosen.as_ref().is_none_or(|c| c.contains(dim)));
        Ok(Self { tensor, dims: dims.map(|dim| dim as i64).collect(), keepdim })
    }

    /// `dim` is one dimension or a list, and an absent or empty one means all.
    fn from_value(tensor: &'a Tensor, dim: &Value, keepdim: bool) -> Result<Self> {
        let items = dim.items();
        let dims: Dims = (0..items.len()).filter_map(|at| read(items, at).ok().flatten()).collect();
        Self::new(tensor, Some(dims).filter(|dims| !dims.is_empty()), keepdim)
    }

    /// From the argument `(self)`.
    pub(super) fn whole(args: Args<'a>) -> Result<Self> {
        Self::new(read(args.values, 0)?, None, false)
    }

    /// From the arguments `(self, dim, keepdim)`.
    pub(super) fn along(args: Args<'a>) -> Result<Self> {
        let (tensor, dim, keepdim) = args.unpack()?;
        Self::from_value(tensor, dim, keepdim)
    }

    /// As [`along`](Self::along), but an empty list means no dimension.
    fn along_just(args: Args<'a>) -> Result<Self> {
        let (tensor, dims, keepdim) = args.unpack()?;
        Self::new(tensor, dims, keepdim)
    }

    /// How many elements make one of the result.
    pub(super) fn count(&self) -> i64 {
        self.dims.iter().map(|&dim| self.tensor.shape()[dim as usize]).product()
    }

    pub(super) fn meta(&self, dtype: DType) -> Result<OutputMeta> {
        let extents = (0..).zip(self.tensor.shape()).filter_map(|(dim, &extent)| {
            if self.dims.contains(&dim) { self.keepdim.then_some(1) } else { Some(extent) }
        });
        OutputMeta::new(&extents.collect::<Dims>(), dtype)
    }

    /// Combines a term for each element.
    pub(super) fn reduce(
        &self,
        reduction: Reduction,
        dtype: DType,
        term: impl FnOnce(Expr<'_>) -> Expr<'_>,
    ) -> Result<Tensor> {
        let program = Builder::new(self.tensor.device());
        program.reduce(reduction, term(program.load(self.tensor)), &self.dims, self.keepdim, dtype)
    }
}

/// A function of each element of a reduction's result.
pub(super) fn finish(
    totals: &Tensor,
    dtype: DType,
    function: impl FnOnce(Expr<'_>) -> Expr<'_>,
) -> Result<Tensor> {
    let program = Builder::new(totals.device());
    program.map(function(program.load(totals)), dtype)
}

fn plan_total(span: Span<'_>, reduction: Reduction, asked: Option<DType>) -> Result<Plan<'_>> {
    let own = span.tensor.dtype();
    let dtype = asked.unwrap_or(if own.is_float() { own } else { DType::I64 });
    Ok(Plan::new([span.meta(dtype)?], move || {
        span.reduce(reduction, dtype, |x| if dtype == own { x } else { x.round_to(dtype) })
    }))
}

fn plan_logical(span: Span<'_>, reduction: Reduction) -> Result<Plan<'_>> {
    let dtype = if span.tensor.dtype() == DType::U8 { DType::U8 } else { DType::Bool };
    Ok(Plan::new([span.meta(dtype)?], move || span.reduce(reduction, DType::Bool, |x| x)))
}

fn plan_mean(span: Span<'_>, asked: Option<DType>) -> Result<Plan<'_>> {
    let dtype = asked.unwrap_or(span.tensor.dtype());
    DTypes::FLOATS.check(dtype, if asked.is_some() { "dtype" } else { "self" })?;
    Ok(Plan::new([span.meta(dtype)?], move || {
        finish(&span.reduce(Sum, wide(dtype), |x| x)?, dtype, |total| total / span.count() as f64)
    }))
}

fn plan_variance(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensor, dim, correction, keepdim): (&Tensor, _, Option<f64>, _) = args.unpack()?;
    let (span, dtype) = (Span::from_value(tensor, dim, keepdim)?, tensor.dtype());
    DTypes::FLOATS.check(dtype, "self")?;
    Ok(Plan::new([span.meta(dtype)?], move || {
        let count = span.count() as f64;
        if count == 0.0 {
            return finish(&span.reduce(Sum, dtype, |x| x)?, dtype, |x| x + f64::NAN);
        }
        // Measured from the first element, a large common offset goes exactly and never enters a
        // sum. The halves keep the difference from overflowing.
        let first = span.dims.iter().try_fold(tensor.clone(), |x, &dim| x.narrow(dim, 0, 1))?;
        let program = Builder::new(tensor.device());
        let half = program.load(tensor) * 0.5 - program.load(&first) * 0.5;
        let mean = program.reduce(Sum, half * count.recip(), &span.dims, true, wide(dtype))?;
        let deviation = half - program.load(&mean);
        let squares = |scale: f64| {
            program.reduce(Sum, deviation * scale * deviation, &span.dims, keepdim, dtype)
        };
        match count - correction.unwrap_or(1.0) {
            freedom if freedom > 0.0 => squares(4.0 / freedom),
            _ => finish(&squares(4.0)?, dtype, |total| total / 0.0),
        }
    }))
}

fn plan_norm(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensor, order, dim, keepdim, asked): (&Tensor, f64, _, _, _) = args.unpack()?;
    let span = Span::from_value(tensor, dim, keepdim)?;
    let dtype = Order::result_dtype(tensor, asked)?;
    ensure!(
        span.count() > 0 || Order(order).allows_empty(),
        "self ({tensor:?}) is empty along a reduced dim, and has no norm of order {order}"
    );
    // The norm of one element is its magnitude, even if its power would overflow.
    let order = Order(if span.count() == 1 && order != 0.0 { 1.0 } else { order });
    Ok(Plan::new([span.meta(dtype)?], move || {
        let totals = if order.has_root() { wide(dtype) } else { dtype };
        let totals =
            span.reduce(order.reduction(), totals, |x| order.term(x.cast(dtype.loads_as())))?;
        if order.has_root() {
            finish(&totals, dtype, |total| order.root(total))
        } else {
            Ok(totals)
        }
    }))
}

/// Some dimensions of a tensor of that rank, in any order.
pub(super) fn sample_subset(s: &mut Sampler<'_>, rank: usize) -> Vec<i64> {
    let mut dims: Vec<i64> = (0..rank as i64).filter(|_| s.flag()).collect();
    s.shuffle(&mut dims);
    dims.iter().map(|dim| dim - s.int(0..=1) * rank as i64).collect()
}

pub(super) fn sample_whole(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?])
}

pub(super) fn sample_dim(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?, s.dim(shape.len()), s.flag()])
}

pub(super) fn sample_dims(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?, sample_subset(s, shape.len()), s.flag()])
}

/// As [`sample_dims`], with one of `numbers` at that position.
fn sample_with_number(s: &mut Sampler<'_>, position: usize, numbers: &[f64]) -> Result<Vec<Value>> {
    let mut arguments = sample_dims(s)?;
    arguments.insert(position, s.pick(numbers).into());
    Ok(arguments)
}

fn sample_factors(s: &mut Sampler<'_>) -> Result<Tensor> {
    let shape = s.shape(0..=4);
    near_one(s, &shape)
}
