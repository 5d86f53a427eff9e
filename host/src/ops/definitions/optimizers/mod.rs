//! Fused optimizers: each is one program, launched once over the whole list.

mod scaling;
mod step;

use opdock_base::ensure;
use step::{After, Before, plan, sample};

use crate::ops::program::Expr;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, MetaFn, Plan, Sampler, Table};
use crate::{Result, Value};

const SCALING: &str = "Tensor? grad_scale=None, Tensor? found_inf=None";

pub(super) fn define(table: &mut Table) {
    scaling::define(table);
    let adam = "Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, Tensor[] state_steps, *, \
                LR lr, float beta1, float beta2, float weight_decay, float eps, bool amsgrad, bool maximize";
    let sgd = "Tensor(c!)[] momentum_buffer_list, *, float weight_decay, float momentum, LR lr, float dampening, \
               bool nesterov, bool maximize, bool is_first_step";
    let adagrad = "Tensor(c!)[] state_sums, Tensor[] state_steps, *, LR lr, float lr_decay, float weight_decay, float eps, bool maximize";
    let optimizers: [(&str, &str, &str, MetaFn, [crate::ops::sample::Samples; 2]); 4] = [
        (
            "adam",
            "Takes an Adam step on a whole list of parameters and their moments, in place. Weight \
             decay is added to the gradient.",
            adam,
            |args| plan_adam(args, false),
            [|s| sample_adam(s, false), |s| sample_adam(s, true)],
        ),
        (
            "adamw",
            "Takes an AdamW step on a whole list of parameters and their moments, in place. \
             Weight decay shrinks the parameters directly.",
            adam,
            |args| plan_adam(args, true),
            [|s| sample_adam(s, false), |s| sample_adam(s, true)],
        ),
        (
            "sgd",
            "Takes a step of stochastic gradient descent, with momentum if asked, on a whole list \
             of parameters in place.",
            sgd,
            plan_sgd,
            [|s| sample_sgd(s, false), |s| sample_sgd(s, true)],
        ),
        (
            "adagrad",
            "Takes an Adagrad step on a whole list of parameters and their sums of squared \
             gradients, in place.",
            adagrad,
            plan_adagrad,
            [|s| sample_adagrad(s, false), |s| sample_adagrad(s, true)],
        ),
    ];
    for (name, meaning, arguments, meta_fn, samples) in optimizers {
        for ((overload, rate), samples) in
            [("", "float"), (".tensor_lr", "Tensor")].into_iter().zip(samples)
        {
            let arguments = arguments.replace("LR", rate);
            let schema = format!(
                "_fused_{name}_{overload}(Tensor(a!)[] self, Tensor(b!)[] grads, {arguments}, {SCALING}) -> ()"
            );
            table
                .define(schema.leak(), meta_fn, samples, Bound::Propagated)
                .means(meaning)
                .spanning_devices();
        }
    }
}

/// Adds L2 regularization to a gradient. A weight of 0 ignores even an infinite parameter.
fn decayed<'g>(step: &Before<'g>, weight_decay: f64) -> Expr<'g> {
    if weight_decay == 0.0 { step.grad } else { step.grad + step.param * weight_decay }
}

fn plan_adam(args: Args<'_>, decoupled: bool) -> Result<Plan<'_>> {
    let (rate, beta1, beta2, weight_decay, eps, amsgrad, maximize): (
        &Value,
        f64,
        f64,
        f64,
        f64,
        bool,
        bool,
    ) = args.skip(6).unpack()?;
    ensure!(
        beta1 >= 0.0 && beta2 >= 0.0,
        "beta1 and beta2 must not be negative, but are {beta1} and {beta2}"
    );
    let states = [("exp_avgs", true), ("exp_avg_sqs", true), ("max_exp_avg_sqs", amsgrad)];
    plan(args, &states, true, rate, maximize, move |step| {
        let (param, grad) = match decoupled {
            true if weight_decay != 0.0 => {
                (step.param * (1.0 - step.rate * weight_decay), step.grad)
            }
            true => (step.param, step.grad),
            false => (step.param, decayed(step, weight_decay)),
        };
        // `1 - beta^count` would keep few digits of f32 for a beta near 1.
        let correction = |beta: f64| -(step.count * beta.ln()).expm1();
        let (old, weight) = (step.states[0], 1.0 - beta1);
        let average =
            if weight < 0.5 { old + (grad - old) * weight } else { grad - (grad - old) * beta1 };
        let square = step.states[1] * beta2 + grad * grad * (1.0 - beta2);
        let peak = amsgrad.then(|| step.states[2].max(square));
        let spread = peak.unwrap_or(square).sqrt() * (1.0 / correction(beta2).sqrt()) + eps;
        let param = param - step.rate / correction(beta1) * (average / spread);
        After { param, states: [average, square].into_iter().chain(peak).collect() }
    })
}

fn plan_sgd(args: Args<'_>) -> Result<Plan<'_>> {
    let (weight_decay, momentum, rate, dampening, nesterov, maximize, first): (
        f64,
        f64,
        &Value,
        f64,
        bool,
        bool,
        bool,
    ) = args.skip(3).unpack()?;
    plan(args, &[("momentum_buffer_list", momentum != 0.0)], false, rate, maximize, move |step| {
        let grad = decayed(step, weight_decay);
        let velocity = step
            .states
            .first()
            .map(|&old| if first { grad } else { old * momentum + grad * (1.0 - dampening) });
        let direction = velocity
            .map_or(grad, |velocity| if nesterov { grad + velocity * momentum } else { velocity });
        After { param: step.param - step.rate * direction, states: velocity.into_iter().collect() }
    })
}

fn plan_adagrad(args: Args<'_>) -> Result<Plan<'_>> {
    let (rate, rate_decay, weight_decay, eps, maximize): (&Value, f64, f64, f64, bool) =
        args.skip(4).unpack()?;
    plan(args, &[("state_sums", true)], true, rate, maximize, move |step| {
        let grad = decayed(step, weight_decay);
        let sum = step.states[0] + grad * grad;
        let rate = step.rate / (1.0 + (step.count - 1.0) * rate_decay);
        After { param: step.param - rate * (grad / (sum.sqrt() + eps)), states: vec![sum] }
    })
}

fn sample_adam(s: &mut Sampler<'_>, tensor_rate: bool) -> Result<Vec<Value>> {
    let (amsgrad, betas) = (s.flag(), s.pick(&[(0.9, 0.999), (0.3, 0.9)]));
    sample(s, &[true, true, amsgrad], true, tensor_rate, |s, rate| {
        values![rate, betas.0, betas.1, s.pick(&[0.0, 0.1]), 1e-3, amsgrad, s.flag()]
    })
}

fn sample_sgd(s: &mut Sampler<'_>, tensor_rate: bool) -> Result<Vec<Value>> {
    let momentum = s.pick(&[0.0, 0.9]);
    sample(s, &[momentum != 0.0], false, tensor_rate, |s, rate| {
        values![
            s.pick(&[0.0, 0.1]),
            momentum,
            rate,
            s.pick(&[0.0, 0.1]),
            s.flag(),
            s.flag(),
            s.flag()
        ]
    })
}

fn sample_adagrad(s: &mut Sampler<'_>, tensor_rate: bool) -> Result<Vec<Value>> {
    sample(s, &[true], true, tensor_rate, |s, rate| {
        values![rate, s.pick(&[0.0, 0.1]), s.pick(&[0.0, 0.1]), 1e-3, s.flag()]
    })
}
