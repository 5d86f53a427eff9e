//! Softmax, its logarithm, and their backward passes.

use opdock_base::ensure;
use opdock_base::layout::Layout;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::check_operand;
use crate::ops::batching::along;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_softmax(Tensor self, int dim, bool half_to_float) -> Tensor",
            |args| plan_forward(args, Form::Plain),
            |s| sample_forward(s, false.into()),
            Bound::Sums,
        )
        .means("Turns the scores along dim into probabilities: exp(x) over the sum of exp(x).")
        .batched(&[along::dims]);
    table
        .define(
            "_log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor",
            |args| plan_forward(args, Form::Log),
            |s| sample_forward(s, false.into()),
            Bound::Sums,
        )
        .means(
            "Turns the scores along dim into the logarithms of probabilities: x - log(sum of \
             exp(x)).",
        )
        .batched(&[along::dims]);
    table
        .define(
            "_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            plan_safe,
            |s| sample_forward(s, Value::None),
            Bound::Sums,
        )
        .means(
            "Turns the scores along dim into probabilities, and gives zeros where all of them are \
             -infinity.",
        )
        .batched(&[along::dims]);
    table
        .define(
            "_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
            |args| plan_backward(args, Form::Plain),
            |s| sample_backward(s, 0.0..1.0),
            Bound::Sums,
        )
        .means(
            "Gives the gradient of the input of _softmax, from its output and the gradient of \
             that.",
        )
        .batched(&[along::dims]);
    table
        .define(
            "_log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
            |args| plan_backward(args, Form::Log),
            |s| sample_backward(s, -8.0..0.0),
            Bound::Sums,
        )
        .means(
            "Gives the gradient of the input of _log_softmax, from its output and the gradient of \
             that.",
        )
        .batched(&[along::dims]);
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Log,
    /// A row of nothing but -inf gives zeros, not NaN.
    Safe,
}

fn plan_forward(args: Args<'_>, form: Form) -> Result<Plan<'_>> {
    let (input, dim, half_to_float): (&Tensor, i64, bool) = args.unpack()?;
    ensure!(!half_to_float, "half_to_float is not supported; convert self first");
    plan(input, dim, input.dtype(), form)
}

fn plan_safe(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, dim, dtype): (&Tensor, i64, Option<DType>) = args.unpack()?;
    plan(input, dim, dtype.unwrap_or(input.dtype()), Form::Safe)
}

fn plan(input: &Tensor, dim: i64, dtype: DType, form: Form) -> Result<Plan<'_>> {
    input.axis(dim)?;
    DTypes::FLOATS.check(dtype, "self")?;
    Ok(Plan::new([OutputMeta::new(input.shape(), dtype)?], move || {
        let p = Builder::new(input.device());
        let x = p.load(input);
        let x = if dtype == input.dtype() { x } else { x.round_to(dtype) };
        let greatest = x.over_row(Reduction::Max);
        let shifted = x - greatest;
        let weight = shifted.exp();
        let total = weight.over_row(Reduction::Sum);
        let result = match form {
            Form::Plain => weight * (1.0 / total),
            Form::Log => shifted - total.log(),
            Form::Safe => greatest.eq(f64::NEG_INFINITY).select(0, weight * (1.0 / total)),
        };
        let output = Tensor::for_result(input.device(), Layout::contiguous(input.shape())?, dtype)?;
        p.store_rows(&[dim], &[(result, &output)]).map(|()| output)
    }))
}

fn plan_backward(args: Args<'_>, form: Form) -> Result<Plan<'_>> {
    let (grad, output, dim): (&Tensor, &Tensor, i64) = args.unpack()?;
    grad.axis(dim)?;
    DTypes::FLOATS.check(grad.dtype(), "grad_output")?;
    check_operand(output, "output", grad.shape(), grad.dtype())?;
    Ok(Plan::new([OutputMeta::new(grad.shape(), grad.dtype())?], move || {
        let p = Builder::new(grad.device());
        let (g, y) = (p.load(grad), p.load(output));
        let term = if form == Form::Log { g } else { g * y };
        let total = term.over_row(Reduction::Sum);
        let result = if form == Form::Log { g - y.exp() * total } else { y * (g - total) };
        p.map_rows(&[dim], [(result, grad.dtype())]).map(|[result]| result)
    }))
}

fn sample_forward(s: &mut Sampler<'_>, last: Value) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?, s.dim(shape.len()), last])
}

fn sample_backward(s: &mut Sampler<'_>, outputs: std::ops::Range<f64>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    Ok(values![s.tensor(&shape)?, s.tensor_in(&shape, outputs)?, s.dim(shape.len()), s.dtype])
}
