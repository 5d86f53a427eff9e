//! The negative log-likelihood and the squared error, with their backward passes.

use opdock_base::invalid;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::{DType, Reduction};

use super::{check_operand, elementwise, take, wide};
use crate::ops::batching::defined;
use crate::ops::definitions::core::gather;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "nll_loss_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index) -> (Tensor output, Tensor total_weight)",
            plan_nll,
            |s| sample_nll(s, false),
            Bound::Sums,
        )
        .means(
            "Gives the negative log-likelihood of the target classes, from log-probabilities. \
             After _log_softmax, that is the cross-entropy.",
        )
        .batched(&[defined]);
    table
        .define(
            "nll_loss_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index, Tensor total_weight) -> Tensor",
            plan_nll_backward,
            |s| sample_nll(s, true),
            Bound::Propagated,
        )
        .means(
            "Gives the gradient of the log-probabilities of nll_loss_forward, which is zero but \
             for each target class.",
        )
        .batched(&[defined]);
    table
        .define(
            "mse_loss(Tensor self, Tensor target, int reduction=1) -> Tensor",
            plan_mse,
            |s| sample_mse(s, false),
            Bound::Sums,
        )
        .means("Gives the squared differences between self and target, or their mean or sum.")
        .batched(&[defined]);
    table
        .define(
            "mse_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor",
            plan_mse_backward,
            |s| sample_mse(s, true),
            Bound::Propagated,
        )
        .batched(&[defined]);
}

/// What becomes of the samples' losses.
#[derive(Clone, Copy, PartialEq)]
enum Total {
    None,
    Mean,
    Sum,
}

impl Total {
    fn new(reduction: i64) -> Result<Self> {
        match reduction {
            0 => Ok(Self::None),
            1 => Ok(Self::Mean),
            2 => Ok(Self::Sum),
            _ => Err(invalid!("reduction must be 0 (none), 1 (mean) or 2 (sum), not {reduction}")),
        }
    }
}

/// A valid call of the negative log-likelihood.
#[derive(Clone, Copy)]
struct Likelihood<'a> {
    scores: &'a Tensor,
    target: &'a Tensor,
    weight: Option<&'a Tensor>,
    total: Total,
    ignored: i64,
    /// The samples and the classes.
    shape: [i64; 2],
}

impl<'a> Likelihood<'a> {
    /// `args` start with `self`.
    fn new(args: Args<'a>) -> Result<Self> {
        let (scores, target, weight, reduction, ignored): (
            &Tensor,
            &Tensor,
            Option<&Tensor>,
            _,
            _,
        ) = args.unpack()?;
        DTypes::FLOATS.check(scores.dtype(), "self")?;
        DTypes::of(&[DType::U8, DType::I64]).check(target.dtype(), "target")?;
        let (shape, total) = match (scores.shape(), target.shape(), Total::new(reduction)?) {
            (&[classes], [] | [1], Total::None) => ([1, classes], Total::Sum),
            (&[classes], [] | [1], total) => ([1, classes], total),
            (&[samples, classes], &[count], total) if samples == count => {
                ([samples, classes], total)
            }
            _ => {
                return Err(invalid!(
                    "self ({scores:?}) must have one row of scores for each of target ({target:?})"
                ));
            }
        };
        if let Some(weight) = weight {
            check_operand(weight, "weight", &shape[1..], scores.dtype())?;
        }
        Ok(Self { scores, target, weight, total, ignored, shape })
    }

    fn loss_shape(&self) -> &[i64] {
        if self.total == Total::None { &self.shape[..1] } else { &[] }
    }

    fn check_target(self) -> Result<()> {
        check_range(self.target, "target", 0..self.shape[1], Some(self.ignored))
    }

    /// The target as i64 `[samples, 1]`, and each sample's weight.
    fn weighted<'p>(&self, p: &'p Builder) -> Result<(Tensor, Expr<'p>)> {
        let target = self.target.to_dtype(DType::I64)?.view(&[self.shape[0], 1])?;
        let weight = match self.weight {
            Some(weight) => p.load(&take(weight, 0, &target)?),
            None => p.number(1, self.scores.dtype().loads_as()),
        };
        Ok((target, weight))
    }
}

fn plan_nll(args: Args<'_>) -> Result<Plan<'_>> {
    let nll = Likelihood::new(args)?;
    let Likelihood { scores, total, ignored, shape, .. } = nll;
    let dtype = scores.dtype();
    let plan = Plan::new(
        [OutputMeta::new(nll.loss_shape(), dtype)?, OutputMeta::new(&[], dtype)?],
        move || {
            let p = Builder::new(scores.device());
            let (target, weight) = nll.weighted(&p)?;
            let chosen = gather(&scores.view(&shape)?.unsqueeze(2)?, &target.unsqueeze(2)?)?;
            let counts = p.load(&target).ne(ignored);
            let loss = counts.select(-p.load(&chosen.squeeze(&[2])?) * weight, 0);
            if total == Total::None {
                let losses = p.map(loss, dtype)?.squeeze(&[1])?;
                return Ok((losses, Tensor::zeros(scores.device(), &[], dtype)?));
            }
            let terms =
                [loss, counts.select(weight, 0)].map(|term| (Reduction::Sum, term, wide(scores)));
            let [sum, weight] = p.reduce_many(terms, &[0, 1], false)?;
            Ok((if total == Total::Mean { sum.div(&weight)? } else { sum }, weight))
        },
    );
    Ok(plan.checking(move || nll.check_target()))
}

fn plan_nll_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let nll = Likelihood::new(args.skip(1))?;
    let Likelihood { scores, total, ignored, shape, .. } = nll;
    let ((grad,), (total_weight,)): ((&Tensor,), (&Tensor,)) =
        (args.unpack()?, args.skip(6).unpack()?);
    for (name, tensor, shape) in
        [("grad_output", grad, nll.loss_shape()), ("total_weight", total_weight, &[])]
    {
        let lone = shape.is_empty() && tensor.shape() == [1];
        check_operand(tensor, name, if lone { &[1] } else { shape }, scores.dtype())?;
    }
    let plan = Plan::new([OutputMeta::new(scores.shape(), scores.dtype())?], move || {
        let p = Builder::new(scores.device());
        let (target, weight) = nll.weighted(&p)?;
        let (target, grad) = (p.load(&target), p.load(&grad.unsqueeze(-1)?));
        let grad = if total == Total::Mean { grad / p.load(total_weight) } else { grad };
        let chosen = p.coordinate(&shape, 1).eq(target) & target.ne(ignored);
        p.map(chosen.select(-grad * weight, 0), scores.dtype())?.view(scores.shape())
    });
    Ok(plan.checking(move || nll.check_target()))
}

fn plan_mse(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, target, reduction): (&Tensor, &Tensor, i64) = args.unpack()?;
    let ((layout, dtype), total) = (elementwise(&[input, target])?, Total::new(reduction)?);
    DTypes::FLOATS.check(dtype, "self")?;
    let (count, dims) = (layout.numel(), Dims::from_iter(0..layout.rank() as i64));
    let meta = if total == Total::None {
        OutputMeta::Tensor { layout, dtype }
    } else {
        OutputMeta::new(&[], dtype)?
    };
    Ok(Plan::new([meta], move || {
        let (p, ty) = (Builder::new(input.device()), dtype.loads_as());
        let error = p.load(input).cast(ty) - p.load(target).cast(ty);
        let sum = || p.reduce(Reduction::Sum, error * error, &dims, false, ty.dtype());
        match total {
            Total::None => p.map(error * error, dtype),
            Total::Mean => sum()?.div(count),
            Total::Sum => sum(),
        }
    }))
}

fn plan_mse_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad, input, target, reduction): (&Tensor, &Tensor, &Tensor, i64) = args.unpack()?;
    let ((layout, common), total) = (elementwise(&[input, target, grad])?, Total::new(reduction)?);
    DTypes::FLOATS.check(input.dtype(), "self")?;
    let ty = common.loads_as();
    let scale = if total == Total::Mean { 2.0 / input.numel() as f64 } else { 2.0 };
    Ok(Plan::new([OutputMeta::new(layout.shape(), input.dtype())?], move || {
        let p = Builder::new(input.device());
        let [grad, x, target] = [grad, input, target].map(|operand| p.load(operand).cast(ty));
        p.map((x - target) * scale * grad, input.dtype())
    }))
}

fn sample_nll(s: &mut Sampler<'_>, backward: bool) -> Result<Vec<Value>> {
    let (shape, reduction) = (s.shape(1..=2), s.int(0..=2));
    let (samples, classes) = shape.split_at(shape.len() - 1);
    let target = s.tensor_of(samples, DType::I64, 0.0..classes[0] as f64)?;
    let weight = s.maybe(|s| s.tensor_in(classes, 0.5..2.0))?;
    let mut arguments = values![s.tensor(&shape)?, target, weight, reduction, s.pick(&[-100, 0])];
    if backward {
        arguments.insert(0, s.tensor(if reduction == 0 { samples } else { &[] })?.into());
        arguments.push(s.tensor_in(&[], 1.0..8.0)?.into());
    }
    Ok(arguments)
}

fn sample_mse(s: &mut Sampler<'_>, backward: bool) -> Result<Vec<Value>> {
    let (shape, reduction) = (s.shape(0..=3), s.int(0..=2));
    let mut arguments = values![s.tensor(&shape)?, s.tensor(&shape)?, reduction];
    if backward {
        arguments.insert(0, s.tensor(if reduction == 0 { &shape } else { &[] })?.into());
    }
    Ok(arguments)
}
