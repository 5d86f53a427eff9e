//! Operators on the row-major positions of elements: `put_` and `nonzero_static`.

use opdock_base::ensure;
use opdock_base::layout::Layout;

use super::draw;
use super::lines::{flat, single};
use crate::ops::definitions::core;
use crate::ops::program::{Builder, Reduction, Type};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{DType, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "put_(Tensor(a!) self, Tensor index, Tensor source, bool accumulate=False) -> Tensor(a!)",
            plan_put,
            sample_put,
            Bound::Sums,
        )
        .means("Writes or adds source to the elements of self whose row-major positions index names.");
    table
        .define(
            "nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor",
            plan_nonzero,
            |s| {
                let shape = s.shape(1..=3);
                Ok(values![draw::with_ties(s, &shape)?, s.int(1..=s.size), s.int(-2..=2)])
            },
            Bound::Exact,
        )
        .means("Gives the first size rows of nonzero, and fill_value for those that are missing.");
}

fn plan_put(args: Args<'_>) -> Result<Plan<'_>> {
    let (target, index, source, accumulate): (&Tensor, &Tensor, &Tensor, bool) = args.unpack()?;
    ensure!(index.dtype() == DType::I64, "index ({index:?}) must be i64");
    ensure!(
        (source.dtype(), source.numel()) == (target.dtype(), index.numel()),
        "source ({source:?}) must hold one {} for each of index ({index:?})",
        target.dtype()
    );
    target.check_writable("self")?;
    Ok(Plan::new([OutputMeta::Argument(0)], move || {
        // It is a copy if no one stride describes the target.
        let line = flat(target)?;
        let () = call!("index_put_", &line, [flat(index)?], flat(source)?, accumulate)?;
        if !line.shares_storage(target) {
            target.copy_(&line.view(target.shape())?)?;
        }
        Ok(target.clone())
    }))
}

fn plan_nonzero(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, size, fill): (&Tensor, i64, i64) = args.unpack()?;
    ensure!(size >= 0, "size is {size}, but must not be negative");
    let shape = [size, source.rank() as i64];
    Ok(Plan::new([OutputMeta::new(&shape, DType::I64)?], move || {
        let (p, line) = (Builder::new(args.device), single(source)?);
        let marked = p.load(&line).cast(Type::Bool);
        let counts = p.load(&core::scan(&p.map(marked, DType::I64)?, Reduction::Sum)?);
        let rows = p.map(marked.select(counts - 1, -1), DType::I64)?;
        let found = Tensor::full(args.device, &[1, size, 1], -1, DType::I64)?;
        core::scatter(&found, &rows, &p.map(p.index(line.shape()), DType::I64)?, None)?;
        let (position, result) =
            (p.load(&flat(&found)?), Tensor::empty(args.device, &shape, DType::I64)?);
        let dense = Layout::contiguous(source.shape())?;
        for (dim, (&extent, &stride)) in (0..).zip(dense.shape().iter().zip(dense.strides())) {
            p.store(&[(
                position.lt(0).select(fill, position / stride % extent),
                &result.select(1, dim)?,
            )])?;
        }
        Ok(result)
    }))
}

fn sample_put(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=3);
    let target = s.tensor(&shape)?;
    let count = s.int(1..=target.numel());
    // Without duplicates, a replacement has one right answer.
    let index = draw::distinct(s, &[count], 0, 0..target.numel(), DType::I64)?;
    Ok(values![target, index, s.tensor(&[count])?, s.flag()])
}
