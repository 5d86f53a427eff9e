//! Gamma, Dirichlet and Poisson variates, by rejection.
//!
//! Every element makes a fixed number of attempts and keeps the first that is accepted, so nothing
//! is read back. Fewer than one in 10⁹ has none accepted, and takes a value at the centre.

use std::f64::consts::TAU;

use opdock_base::ensure;
use opdock_base::promote::DTypes;

use super::grid::Grid;
use super::philox::Bits;
use crate::ops::batching::leading;
use crate::ops::definitions::core::wide;
use crate::ops::device::RandomStream;
use crate::ops::pointwise::special::gamma::log_poisson;
use crate::ops::pointwise::special::series::log_less_linear;
use crate::ops::program::{Builder, Expr, Reduction, Type};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

/// The blocks of bits for each element's attempts, two in each. At least 95% of the attempts at a
/// gamma variate are accepted, and 75% of those at a Poisson variate.
const GAMMA_BLOCKS: i64 = 4;
const POISSON_BLOCKS: i64 = 8;
/// The blocks of bits that are set aside for each element. The last is not for attempts.
const BLOCKS: i64 = 16;

/// Below this rate, a Poisson variate is found among the distribution's first terms.
const REJECTED_FROM: f64 = 10.0;
/// At such a rate, all later terms together are less likely than one value of a word.
const TERMS: i64 = 36;

/// The step between the fractions that a word stands for.
const WORD_STEP: f64 = 1.0 / (1_u64 << 32) as f64;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_standard_gamma(Tensor self, Generator? generator=None) -> Tensor",
            plan_gamma,
            sample,
            Bound::Propagated,
        )
        .means(
            "Draws from the gamma distribution whose shape is each element, and whose scale is 1.",
        )
        .batched(&[leading::first])
        .random();
    table
        .define("_sample_dirichlet(Tensor self, Generator? generator=None) -> Tensor", plan_dirichlet, sample, Bound::Sums)
        .means("Draws from the Dirichlet distribution whose concentrations lie along the last dimension.")
        .random();
    table
        .define(
            "poisson(Tensor self, Generator? generator=None) -> Tensor",
            plan_poisson,
            sample,
            Bound::Propagated,
        )
        .means("Draws from the Poisson distribution whose rate is each element.")
        .batched(&[leading::first])
        .random();
}

/// One call's draws: one for each element of `parameters`.
struct Draws<'a> {
    parameters: &'a Tensor,
    stream: RandomStream,
}

/// From a parameter and four words, two candidates, each NaN if it is rejected.
type Attempts = for<'g> fn(Expr<'g>, [Expr<'g>; 4]) -> [Expr<'g>; 2];

impl<'a> Draws<'a> {
    fn of(args: Args<'a>) -> Result<(Self, OutputMeta)> {
        let (parameters,): (&Tensor,) = args.unpack()?;
        DTypes::FLOATS.check(parameters.dtype(), "self")?;
        let meta = OutputMeta::new(parameters.shape(), parameters.dtype())?;
        Ok((Self { parameters, stream: args.stream }, meta))
    }

    fn words<'p>(&self, p: &'p Builder, block: i64) -> [Expr<'p>; 4] {
        Bits::at(p.index(self.parameters.shape()) * BLOCKS + block, self.stream).0
    }

    /// The first accepted candidate of each element, or NaN.
    fn first_accepted(&self, blocks: i64, attempts: Attempts) -> Result<Tensor> {
        let (device, dtype) = (self.parameters.device(), wide(self.parameters.dtype()));
        (0..blocks).try_fold(Tensor::full(device, &[], f64::NAN, dtype)?, |so_far, block| {
            let p = Builder::new(device);
            let candidates = attempts(p.load(self.parameters), self.words(&p, block));
            p.map(candidates.into_iter().fold(p.load(&so_far), or_else), dtype)
        })
    }

    /// A gamma variate as a factor and the logarithm of another, which a small shape makes vanish.
    fn gamma<'p>(&self, p: &'p Builder) -> Result<[Expr<'p>; 2]> {
        let shape = p.load(self.parameters);
        let accepted = p.load(&self.first_accepted(GAMMA_BLOCKS, gamma_attempts)?);
        let factor = shape.ge(0).select(or_else(accepted, gamma_centre(shape)), f64::NAN);
        // A variate of shape `a` is one of shape `a + 1`, times `u^(1 / a)`.
        let uniform = fraction(self.words(p, BLOCKS - 1)[0], shape.ty());
        let logarithm = uniform.log().min(-WORD_STEP) / shape.abs();
        Ok([factor, shape.lt(1).select(logarithm, 0)])
    }
}

fn or_else<'g>(value: Expr<'g>, other: Expr<'g>) -> Expr<'g> {
    value.is_nan().select(other, value)
}

/// A float in (0, 1].
fn fraction(word: Expr<'_>, ty: Type) -> Expr<'_> {
    (word | 1).cast(ty) * WORD_STEP
}

/// The least normal number, which ATen gives in place of a variate that underflows.
fn least_normal(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => half::f16::MIN_POSITIVE.into(),
        DType::F64 => f64::MIN_POSITIVE,
        _ => f32::MIN_POSITIVE.into(),
    }
}

fn gamma_centre(shape: Expr<'_>) -> Expr<'_> {
    shape.lt(1).select(shape + 1.0, shape) - 1.0 / 3.0
}

/// Marsaglia and Tsang, "A simple method for generating gamma variables" (2000).
fn gamma_attempts<'g>(shape: Expr<'g>, words: [Expr<'g>; 4]) -> [Expr<'g>; 2] {
    let [radius, angle, first, second] = words.map(|word| fraction(word, shape.ty()));
    let (centre, radius) = (gamma_centre(shape), (radius.log() * -2.0).sqrt());
    [((angle * TAU).cos(), first), ((angle * TAU).sin(), second)].map(|(wave, uniform)| {
        let normal = radius * wave;
        let t = normal / (3.0 * centre.sqrt());
        // Their test, with the terms that would cancel for a large shape taken out.
        let bound =
            centre * (3.0 * log_less_linear(1.0 + t, t) - t * t * t) + normal * normal / 6.0;
        let grown = centre + centre * (t * (3.0 + t * (3.0 + t)));
        let cubed = centre * (1.0 + t) * (1.0 + t) * (1.0 + t);
        uniform.log().lt(bound).select(t.lt(-0.1).select(cubed, grown), f64::NAN)
    })
}

fn plan_gamma(args: Args<'_>) -> Result<Plan<'_>> {
    let (draws, meta) = Draws::of(args)?;
    Ok(Plan::new([meta], move || {
        let (p, dtype) = (Builder::new(args.device), draws.parameters.dtype());
        let [factor, logarithm] = draws.gamma(&p)?;
        p.map((factor * logarithm.exp()).max(least_normal(dtype)), dtype)
    }))
}

fn plan_dirichlet(args: Args<'_>) -> Result<Plan<'_>> {
    let (draws, meta) = Draws::of(args)?;
    Ok(Plan::new([meta], move || {
        let (p, dtype) = (Builder::new(args.device), draws.parameters.dtype());
        // As in ATen, no share is 0 or 1, so that both it and the rest have a logarithm.
        let (least, greatest) = (least_normal(dtype), Grid::of(dtype).below(1.0));
        if draws.parameters.rank() == 0 {
            return Tensor::full(args.device, &[], greatest, dtype);
        }
        let [factor, logarithm] = draws.gamma(&p)?;
        let variate = factor * (logarithm - logarithm.over_row(Reduction::Max)).exp();
        let share = variate / variate.over_row(Reduction::Sum);
        p.map_rows(&[-1], [(share.max(least).min(greatest), dtype)]).map(|[shares]| shares)
    }))
}

/// Hörmann, "The transformed rejection method for generating Poisson random variables" (1993).
fn poisson_attempts<'g>(rate: Expr<'g>, words: [Expr<'g>; 4]) -> [Expr<'g>; 2] {
    let b = 0.931 + 2.53 * rate.sqrt();
    let (a, area) = (0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4));
    [0, 2].map(|at| {
        let u = words[at].bitcast(Type::I32).cast(rate.ty()) * WORD_STEP;
        let (v, margin) = (fraction(words[at + 1], rate.ty()), 0.5 - u.abs());
        // The whole part of a large rate would round away the fraction that decides the count.
        let offset = (2.0 * a / margin + b) * u + (rate - rate.floor()) + 0.43;
        let count = rate.floor() + offset.floor();
        let height = (v * area / (a / (margin * margin) + b)).log();
        (count.ge(0) & height.le(log_poisson(count, rate))).select(count, f64::NAN)
    })
}

/// The number of the distribution's upper tails that exceed `uniform`. Summed from their far end,
/// the small ones keep their precision.
fn poisson_by_inversion<'g>(rate: Expr<'g>, uniform: Expr<'g>) -> Expr<'g> {
    let masses = Vec::from_iter((1..=TERMS).scan((-rate).exp(), |mass, count| {
        *mass = *mass * rate * (count as f64).recip();
        Some(*mass)
    }));
    let (mut tail, mut count) = (rate.like(0), rate.like(0));
    for &mass in masses.iter().rev() {
        tail = tail + mass;
        count = count + uniform.lt(tail);
    }
    count
}

fn plan_poisson(args: Args<'_>) -> Result<Plan<'_>> {
    let (draws, meta) = Draws::of(args)?;
    let rates = draws.parameters;
    let plan = Plan::new([meta], move || {
        let p = Builder::new(args.device);
        let rate = p.load(rates);
        let large =
            or_else(p.load(&draws.first_accepted(POISSON_BLOCKS, poisson_attempts)?), rate.round());
        let small = poisson_by_inversion(rate, fraction(draws.words(&p, BLOCKS - 1)[0], rate.ty()));
        p.map(rate.lt(REJECTED_FROM).select(small, large), rates.dtype())
    });
    Ok(plan.checking(move || {
        let (p, dims) = (Builder::new(args.device), Vec::from_iter(0..rates.rank() as i64));
        let valid = p.reduce(Reduction::Min, p.load(rates).ge(0), &dims, false, DType::Bool)?;
        ensure!(
            valid.peek()?[0].to_bool(),
            "self ({rates:?}) holds a rate that is negative or NaN"
        );
        Ok(())
    }))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, most) = (s.shape(1..=4), s.pick(&[2.0, 40.0]));
    Ok(values![s.tensor_in(&shape, 0.1..most)?])
}
