//! The scatters along one dimension, `index_add` and `index_reduce`.

use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction};

use super::draw;
use super::gather::{check_vector, check_within};
use super::lines::{dimensioned, resized};
use super::selection::Selection;
use super::update::{Form, Merge};
use crate::ops::batching::along;
use crate::ops::definitions::core;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Scalar, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
            |args| plan_scatter(args, Form::New, Merge::REPLACE),
            |s| sample_scatter(s, None),
            Bound::Exact,
        )
        .means("Gives self with src or value written to the positions along dim that index names.")
        .batched(&[along::dims])
        .with_own_in_place(|args| plan_scatter(args, Form::InPlace, Merge::REPLACE));
    table
        .define(
            "scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor",
            |args| plan_scatter(args, Form::New, Merge::REPLACE),
            |s| Ok([&sample_scatter(s, Some(Reduction::Sum))?[..3], &[s.number().into()]].concat()),
            Bound::Exact,
        )
        .batched(&[along::dims])
        .with_own_in_place(|args| plan_scatter(args, Form::InPlace, Merge::REPLACE));
    table
        .define(
            "scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
            |args| plan_scatter(args, Form::New, Merge::ADD),
            |s| sample_scatter(s, Some(Reduction::Sum)),
            Bound::Sums,
        )
        .means("Gives self with src added at the positions along dim that index names.")
        .batched(&[along::dims])
        .with_own_in_place(|args| plan_scatter(args, Form::InPlace, Merge::ADD));
    table
        .define(
            "scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, \
             bool include_self=True) -> Tensor",
            |args| plan_scatter(args, Form::New, named_merge(args)?),
            sample_scatter_reduce,
            Bound::Sums,
        )
        .means(
            "Gives self with src combined into the positions along dim that index names, by sum, \
             product, mean, maximum or minimum.",
        )
        .batched(&[along::dims])
        .with_own_in_place(|args| plan_scatter(args, Form::InPlace, named_merge(args)?));
    table
        .define(
            "index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor",
            |args| plan_index_add(args, Form::New),
            sample_index_add,
            Bound::Sums,
        )
        .means("Gives self with alpha times each slice of source added at its index along dim.")
        .batched(&[along::index_add])
        .with_own_in_place(|args| plan_index_add(args, Form::InPlace));
    table
        .define(
            "index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, \
             bool include_self=True) -> Tensor",
            |args| plan_index_reduce(args, Form::New),
            sample_index_reduce,
            Bound::Sums,
        )
        .means(
            "Gives self with each slice of source combined into the one at its index along dim, \
             by product, mean, maximum or minimum.",
        )
        .with_own_in_place(|args| plan_index_reduce(args, Form::InPlace));
}

const REDUCTIONS: [(&str, Reduction); 5] = [
    ("sum", Reduction::Sum),
    ("prod", Reduction::Product),
    ("mean", Reduction::Sum),
    ("amax", Reduction::Max),
    ("amin", Reduction::Min),
];

fn named_merge(args: Args<'_>) -> Result<Merge> {
    let (target, (), (), (), name, include_self): (&Tensor, _, _, _, &str, bool) = args.unpack()?;
    let name = match name {
        "max" => "amax",
        "min" => "amin",
        name => name,
    };
    let (_, reduction) = (REDUCTIONS.into_iter().find(|&(known, _)| known == name))
        .ok_or_else(|| invalid!("reduce must be sum, prod, mean, amax or amin, not {name:?}"))?;
    if name == "mean" {
        DTypes::NUMBERS.check(target.dtype(), "self")?;
    }
    Ok(Merge { reduction: Some(reduction), include_self, mean: name == "mean" })
}

fn plan_scatter(args: Args<'_>, form: Form, merge: Merge) -> Result<Plan<'_>> {
    let (target, dim, index, updates): (&Tensor, i64, &Tensor, &Value) = args.unpack()?;
    let (extent, dim, dtype) = (target.size(dim)?, target.axis(dim)?, target.dtype());
    check_within(index, target, "self", Some(dim))?;
    form.check_apart(target, index, "index")?;
    match updates {
        Value::Tensor(source) => {
            ensure!(source.dtype() == dtype, "src ({source:?}) must be {dtype}, as self is");
            check_within(index, source, "src", None)?;
            form.check_apart(target, source, "src")?;
        }
        Value::Number(value) if index.numel() > 0 => value.check_fits(dtype, "value")?,
        _ => {}
    }
    let plan =
        form.plan(target, OutputMeta::new(target.shape(), dtype)?, merge, move |target| {
            if index.numel() == 0 {
                let none = Tensor::empty(target.device(), &[0], DType::I64)?;
                let selection = Selection::slices(target, dim, &none)?;
                return Ok((selection, Tensor::empty(target.device(), &[], dtype)?));
            }
            let selection = Selection::along(target, dim, index)?;
            let updates = match updates {
                Value::Tensor(source) => source.as_strided(
                    &selection.shape,
                    dimensioned(source)?.strides(),
                    source.offset(),
                )?,
                _ => Tensor::full(
                    target.device(),
                    &[],
                    args.skip(3).unpack::<(Scalar,)>()?.0,
                    dtype,
                )?,
            };
            Ok((selection, updates))
        })?;
    Ok(plan.checking(move || check_range(index, "index", 0..extent, None)))
}

fn plan_index_add(args: Args<'_>, form: Form) -> Result<Plan<'_>> {
    plan_slices(args, form, Merge::ADD, args.skip(4).unpack::<(Scalar,)>()?.0)
}

fn plan_index_reduce(args: Args<'_>, form: Form) -> Result<Plan<'_>> {
    let (name,): (&str,) = args.skip(4).unpack()?;
    ensure!(name != "sum", "reduce cannot be sum; use index_add");
    plan_slices(args, form, named_merge(args)?, 1.into())
}

/// Merges `alpha` times each slice of `source` into the slice at its index.
fn plan_slices(args: Args<'_>, form: Form, merge: Merge, alpha: Scalar) -> Result<Plan<'_>> {
    let (target, dim, index, source): (&Tensor, i64, &Tensor, &Tensor) = args.unpack()?;
    let (extent, dim, dtype) = (target.size(dim)?, target.axis(dim)?, target.dtype());
    check_vector(index)?;
    ensure!(source.dtype() == dtype, "source ({source:?}) must be {dtype}, as self is");
    ensure!(
        *source.shape() == *resized(target.shape(), dim, index.numel())
            && source.size(dim as i64)? == index.numel(),
        "source ({source:?}) must hold a slice of self ({target:?}) along dim {dim} for each of \
         the {} indices",
        index.numel()
    );
    alpha.check_fits(dtype, "alpha")?;
    form.check_apart(target, index, "index")?;
    form.check_apart(target, source, "source")?;
    let plan =
        form.plan(target, OutputMeta::new(target.shape(), dtype)?, merge, move |target| {
            let (program, alpha) = (Builder::new(target.device()), alpha.stored_as(dtype));
            let updates = match alpha.to_f64() {
                1.0 => source.clone(),
                _ => program.map(program.load(source) * alpha, core::wide(dtype))?,
            };
            Ok((Selection::slices(target, dim, index)?, updates))
        })?;
    Ok(plan.checking(move || check_range(index, "index", 0..extent, None)))
}

fn sample_scatter(s: &mut Sampler<'_>, reduction: Option<Reduction>) -> Result<Vec<Value>> {
    let (shape, dim, axis) = draw::shape_and_dim(s, 1..=4);
    let picked = draw::within(s, &shape);
    let (extent, index) = match reduction {
        // Without duplicates, a replacement has one right answer.
        None => (shape[axis], draw::distinct(s, &picked, axis, 0..shape[axis], DType::I64)?),
        Some(_) => {
            let extent = s.int(1..=shape[axis]);
            (extent, draw::indices(s, &picked, 0..extent)?)
        }
    };
    let source = match reduction {
        Some(Reduction::Product) => core::near_one(s, &shape)?,
        _ => s.tensor(&shape)?,
    };
    Ok(values![s.tensor(&resized(&shape, axis, extent))?, dim, index, source])
}

fn sample_scatter_reduce(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (name, reduction) = s.pick(&REDUCTIONS);
    Ok([sample_scatter(s, Some(reduction))?, values![name, s.flag()]].concat())
}

fn sample_index_reduce(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (mut values, (name, reduction)) = (sample_index_add(s)?, s.pick(&REDUCTIONS[1..]));
    if let (Reduction::Product, Some(source)) = (reduction, values[3].as_tensor()) {
        values[3] = core::near_one(s, source.shape())?.into();
    }
    Ok([&values[..4], &[name.into(), s.flag().into()]].concat())
}

fn sample_index_add(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dim, axis) = draw::shape_and_dim(s, 1..=4);
    let count = s.int(1..=shape[axis] + 2);
    let index = draw::indices(s, &[count], 0..shape[axis])?;
    let alpha = if s.flag() { s.number() } else { 1.into() };
    Ok(values![s.tensor(&shape)?, dim, index, s.tensor(&resized(&shape, axis, count))?, alpha])
}
