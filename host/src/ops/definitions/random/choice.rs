//! Random indices: permutations, and draws from weighted categories. Weights are summed and
//! logarithms taken in integers, since one differently rounded float could change an index.

use opdock_base::ensure;
use opdock_base::promote::DTypes;
use opdock_plugin::Reduction::{Max, Min, Sum};
use opdock_plugin::Type::{F32, I32, I64, U32, U64};

use super::grid::counts_to;
use super::philox::Bits;
use crate::ops::definitions::core::{scan, sort, wide};
use crate::ops::device::RandomStream;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{DType, Result, Tensor, Value};

/// ATen's limit, which leaves each weight 38 bits of a sum in i64.
const MOST_CATEGORIES: i64 = 1 << 24;

/// Up to this many draws from a row, comparing with every total is faster than a search.
const FEW_DRAWS: i64 = 8;

pub(super) fn define(table: &mut Table) {
    let randperm = "randperm(SymInt n, *, ScalarType? dtype=long, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor";
    table
        .define(randperm, plan_permutation, sample_permutation, Bound::Exact)
        .means("Makes a random permutation of the integers from 0 to n - 1.")
        .random();
    let multinomial = "multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, Generator? generator=None) -> Tensor";
    table
        .define(multinomial, plan_multinomial, sample_multinomial, Bound::Exact)
        .means("Draws indices from each row, with probabilities in proportion to its elements.")
        .random();
}

fn plan_permutation(args: Args<'_>) -> Result<Plan<'_>> {
    let (length, dtype): (i64, Option<DType>) = args.unpack()?;
    let dtype = dtype.unwrap_or(DType::I64);
    DTypes::NUMBERS.check(dtype, "dtype")?;
    ensure!(length >= 0, "n is {length}, but must not be negative");
    ensure!(length - 1 <= counts_to(dtype), "n is {length}, more than {dtype} can count");
    Ok(Plan::new([OutputMeta::new(&[length], dtype)?], move || {
        let program = Builder::new(args.device);
        let keys = Bits::new(&program, args.stream, &[1, length]).wide()[0];
        sort(&program.map(keys, DType::I64)?, false)?.1.view(&[length])
    }))
}

fn plan_multinomial(args: Args<'_>) -> Result<Plan<'_>> {
    let (weights, draws, replacement): (&Tensor, i64, bool) = args.unpack()?;
    DTypes::FLOATS.check(weights.dtype(), "self")?;
    ensure!(matches!(weights.rank(), 1 | 2), "self ({weights:?}) must have rank 1 or 2");
    let categories = weights.size(-1)?;
    ensure!(
        (1..=MOST_CATEGORIES).contains(&categories),
        "self ({weights:?}) must have from 1 to {MOST_CATEGORIES} categories"
    );
    ensure!(draws > 0, "num_samples is {draws}, but must be positive");
    ensure!(
        replacement || draws <= categories,
        "num_samples is {draws}, but self ({weights:?}) has too few categories without replacement"
    );
    let shape = [&weights.shape()[..weights.rank() - 1], &[draws]].concat();
    let plan = Plan::new([OutputMeta::new(&shape, DType::I64)?], move || {
        let rows = weights.view(&[-1, categories])?;
        let draw = if replacement || draws == 1 { with_replacement } else { without_replacement };
        draw(&rows, &rows.amax(&[1], true)?, draws, args.stream)?.reshape(&shape)
    });
    Ok(plan.checking(|| check_weights(weights)))
}

fn check_weights(weights: &Tensor) -> Result<()> {
    let program = Builder::new(weights.device());
    let (x, dtype) = (program.load(weights), wide(weights.dtype()));
    let [least, greatest] = program.reduce_many([(Min, x, dtype), (Max, x, dtype)], &[-1], true)?;
    let (least, greatest) = (program.load(&least), program.load(&greatest));
    let valid = least.ge(0) & greatest.gt(0) & greatest.lt(f64::INFINITY);
    let dims = Vec::from_iter(0..weights.rank() as i64);
    ensure!(
        program.reduce(Min, valid, &dims, false, DType::Bool)?.peek()?[0].to_bool(),
        "self ({weights:?}) holds a negative, infinite or NaN weight, or a row of zeros"
    );
    Ok(())
}

/// Each draw is a point below its row's total, and finds the running total that first exceeds it.
fn with_replacement(
    weights: &Tensor,
    greatest: &Tensor,
    draws: i64,
    stream: RandomStream,
) -> Result<Tensor> {
    let (program, rows, categories) =
        (Builder::new(weights.device()), weights.size(0)?, weights.size(1)?);
    let unit = ((1_i64 << 62) >> (categories as u64).next_power_of_two().ilog2()) as f64;
    let tickets = program.map(program.load(weights) / program.load(greatest) * unit, DType::I64)?;
    let totals = scan(&tickets.unsqueeze(2)?, Sum)?.view(&[rows, categories])?;
    let total = program.load(&totals.narrow(1, -1, 1)?);
    let points =
        program.map(Bits::new(&program, stream, &[rows, draws]).scaled(total), DType::I64)?;
    if draws > FEW_DRAWS {
        return call!("searchsorted.Tensor", &totals, points, false, true);
    }
    let passed = program.load(&totals.unsqueeze(1)?).le(program.load(&points.unsqueeze(2)?));
    program.reduce(Sum, passed, &[2], false, DType::I64)
}

/// A race: each category arrives after an exponential time at the rate of its weight.
fn without_replacement(
    weights: &Tensor,
    greatest: &Tensor,
    draws: i64,
    stream: RandomStream,
) -> Result<Tensor> {
    let (program, dtype) = (Builder::new(weights.device()), wide(weights.dtype()));
    // Stored, so that every device has rounded it before the second division.
    let rates = program.map(program.load(weights) / program.load(greatest), dtype)?;
    let time = exponential(Bits::new(&program, stream, weights.shape())).cast(dtype.loads_as());
    // With times under 1, no positive rate vanishes and ties with a weight of zero.
    let speeds = program.map(program.load(&rates) / (time * 0.5_f64.powi(37)), dtype)?;
    sort(&speeds, true)?.1.narrow(1, 0, draws)
}

/// `-ln u` for a uniform `u`, as a positive i64 under 2³⁷ that counts 2⁻³². With `u = m / 2^e` and
/// `m` in [½, 1), that is `e ln 2 + 2 atanh s` for `s = (1 - m) / (1 + m)`, which is at most ⅓.
fn exponential(bits: Bits<'_>) -> Expr<'_> {
    const ONE: i64 = 1 << 32;
    const LN_2: i64 = (std::f64::consts::LN_2 * ONE as f64) as i64;
    // The leading zeros of 24 bits, read from the exponent of the f32 that equals them.
    let e = (127 + 23) - ((bits.0[1] >> 8 | 1).cast(F32).bitcast(I32) >> 23);
    let m = (bits.0[0] | (ONE / 2)).cast(U64);
    let s = (((ONE - m) << 32) / (ONE + m)).cast(U32);
    let square = s.mul_high(s);
    let series = (1..10).rev().fold(s.like(0), |sum, k| (sum + ONE / (2 * k + 1)).mul_high(square));
    ((s + s.mul_high(series)).cast(I64) * 2 + e.cast(I64) * LN_2) | 1
}

fn sample_permutation(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    Ok(values![s.int(0..=s.size.min(counts_to(s.dtype))), s.dtype])
}

fn sample_multinomial(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=2);
    let (categories, replacement) = (shape[shape.len() - 1], s.flag());
    let many = s.int(1..=categories);
    Ok(values![s.tensor_in(&shape, 0.01..4.0)?, s.pick(&[1, many, many]), replacement])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_integer_logarithm_is_right_to_eight_places() -> Result<()> {
        let program = Builder::new(&crate::Runtime::new().device("reference")?);
        let bits = Bits::new(&program, RandomStream::default(), &[10_000]);
        let columns = [bits.0[0], bits.0[1], exponential(bits)].map(|x| (x, DType::I64));
        let [first, second, times] = program.map_many(columns)?.map(|x| x.to_vec::<i64>());
        for ((first, second), time) in first?.into_iter().zip(second?).zip(times?) {
            let halvings = (second as u32).leading_zeros().min(23) as i32;
            let u = (first | 1 << 31) as f64 * 0.5_f64.powi(32 + halvings);
            assert!((time as f64 * 0.5_f64.powi(32) + u.ln()).abs() < 5e-9, "{time} for {u}");
        }
        Ok(())
    }
}
