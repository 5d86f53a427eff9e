//! The orthogonal polynomials that have no closed form: Hermite's, Laguerre's and Legendre's.
//!
//! All elements follow the recurrence up to the highest degree, which is read back from a tensor.

use opdock_base::layout::{Dims, Layout, broadcast};
use opdock_base::promote::{Priority, result_type};
use opdock_base::{ensure, invalid};

use super::core::wide;
use crate::ops::program::{Builder, Expr, Reduction};
use crate::ops::sample::{Samples, values};
use crate::ops::{Args, Bound, MetaFn, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

/// The degrees that one launch adds.
const STEPS: i64 = 16;
/// The highest degree, which bounds the launches of a call.
const HIGHEST: f64 = 65536.0;
/// By this degree, Hermite's polynomials have overflowed every type.
const HERMITE_OVERFLOWS: f64 = 512.0;

#[derive(Clone, Copy)]
enum Family {
    Hermite,
    /// The probabilists' scaling.
    HermiteE,
    Laguerre,
    Legendre,
}

pub(super) fn define(table: &mut Table) {
    let families: [(&str, MetaFn, &str); 4] = [
        (
            "hermite_polynomial_h",
            |args| plan(args, Family::Hermite),
            "Gives the physicists' Hermite polynomial of degree n at x.",
        ),
        (
            "hermite_polynomial_he",
            |args| plan(args, Family::HermiteE),
            "Gives the probabilists' Hermite polynomial of degree n at x.",
        ),
        (
            "laguerre_polynomial_l",
            |args| plan(args, Family::Laguerre),
            "Gives Laguerre's polynomial of degree n at x.",
        ),
        (
            "legendre_polynomial_p",
            |args| plan(args, Family::Legendre),
            "Gives Legendre's polynomial of degree n at x.",
        ),
    ];
    let forms: [(&str, Samples); 3] = [
        ("(Tensor x, Tensor n)", sample),
        (".x_scalar(Scalar x, Tensor n)", |s| Ok(values![s.number(), sample(s)?.remove(1)])),
        (".n_scalar(Tensor x, Scalar n)", |s| Ok(values![sample(s)?.remove(0), s.int(0..=5)])),
    ];
    for (name, meta_fn, words) in families {
        for (form, samples) in forms {
            let schema = format!("special_{name}{form} -> Tensor");
            table.define(schema.leak(), meta_fn, samples, Bound::Sums).means(words);
        }
    }
}

impl Family {
    /// The polynomial of degree `k + 1`, from those of the degrees `k - 1` and `k`.
    fn next<'g>(self, k: f64, x: Expr<'g>, earlier: Expr<'g>, latest: Expr<'g>) -> Expr<'g> {
        match self {
            Self::Hermite => 2.0 * (x * latest - earlier * k),
            Self::HermiteE => x * latest - earlier * k,
            Self::Laguerre => ((2.0 * k + 1.0 - x) * latest - earlier * k) / (k + 1.0),
            Self::Legendre => ((2.0 * k + 1.0) * x * latest - earlier * k) / (k + 1.0),
        }
    }
}

fn plan(args: Args<'_>, family: Family) -> Result<Plan<'_>> {
    let (x, n): (&Value, &Value) = args.unpack()?;
    let operands = [x, n].into_iter().filter_map(|operand| match operand {
        Value::Tensor(it) if it.rank() > 0 => Some((Priority::Dimensioned, it.dtype())),
        Value::Tensor(it) => Some((Priority::ZeroDimensional, it.dtype())),
        Value::Number(it) => Some((Priority::Number, it.default_dtype())),
        _ => None,
    });
    let dtype = result_type(operands).filter(|it| it.is_float()).unwrap_or(DType::F32);
    let tensors = x.tensors().chain(n.tensors());
    let shape = tensors.clone().try_fold(Dims::new(), |shape, it| broadcast(&shape, it.shape()))?;
    let layout = Layout::following(&shape, tensors.map(Tensor::layout))?;
    Ok(Plan::new([OutputMeta::Tensor { layout: layout.clone(), dtype }], move || {
        let highest = match family {
            Family::Hermite | Family::HermiteE => highest_degree(n)?.min(HERMITE_OVERFLOWS),
            _ => highest_degree(n)?,
        };
        ensure!(highest <= HIGHEST, "n holds {highest}, but degrees end at {HIGHEST}");
        let (highest, dtype) = (highest as i64, wide(dtype));
        let state = || Tensor::allocate(args.device, layout.clone(), dtype);
        let (earlier, latest) = (state()?, state()?);
        for start in (0..highest.max(1)).step_by(STEPS as usize) {
            let p = Builder::new(args.device);
            let (x, n) = (operand(&p, x, dtype)?, degree(operand(&p, n, dtype)?));
            let mut pair = match start {
                0 => (x.like(0), n.ge(0).cast(x.ty())),
                _ => (p.load(&earlier), p.load(&latest)),
            };
            for k in start..highest.min(start + STEPS) {
                pair = (pair.1, n.gt(k).select(family.next(k as f64, x, pair.0, pair.1), pair.1));
            }
            p.store(&[(pair.0, &earlier), (pair.1, &latest)])?;
        }
        Ok(latest)
    }))
}

fn operand<'p>(p: &'p Builder, value: &Value, dtype: DType) -> Result<Expr<'p>> {
    match value {
        Value::Tensor(tensor) => Ok(p.load(tensor).cast(dtype.loads_as())),
        Value::Number(number) => Ok(p.number(*number, dtype.loads_as())),
        _ => Err(invalid!("an operand cannot be {}", value.describe())),
    }
}

/// As in ATen, it is truncated, and one that is no number counts as negative, which gives 0.
fn degree(n: Expr<'_>) -> Expr<'_> {
    n.lt(f64::INFINITY).select(n.trunc(), -1.0)
}

fn highest_degree(n: &Value) -> Result<f64> {
    Ok(match n {
        Value::Tensor(n) => {
            let (p, dims) = (Builder::new(n.device()), Vec::from_iter(0..n.rank() as i64));
            let dtype = if n.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let degrees = degree(p.load(n).cast(dtype.loads_as()));
            p.reduce(Reduction::Max, degrees, &dims, false, dtype)?.peek()?[0].to_f64()
        }
        Value::Number(n) if n.to_f64().is_finite() => n.to_f64().trunc(),
        _ => 0.0,
    })
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dtype) = (s.shape(0..=4), s.dtype);
    let degrees = s.filled(&shape, dtype, |s| s.int(0..=5).into())?;
    Ok(values![s.tensor_in(&shape, -2.0..2.0)?, degrees])
}
