//! Connectionist temporal classification, after Graves, Fernández, Gomez and Schmidhuber (2006).
//!
//! The *states* of a target are its labels, with a blank before, between and after them. Each step
//! in time is one launch over all states of the batch, on logarithms of probabilities.

use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use super::{check_operand, wide};
use crate::ops::definitions::core::{gather, scatter};
use crate::ops::definitions::indexing::lines::{flat, take};
use crate::ops::definitions::indices::check_range;
use crate::ops::device::Purpose;
use crate::ops::program::{Builder, Expr, Reduction};
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{DType, Result, Tensor, Value};

const NEVER: f64 = f64::NEG_INFINITY;
/// A path moves on by at most this many states in a step.
const REACH: i64 = 2;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_ctc_loss(Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, int blank=0, bool zero_infinity=False) -> (Tensor, Tensor)",
            plan,
            sample,
            Bound::Sums,
        )
        .means(
            "Gives minus the logarithm of each target's probability, summed over its alignments \
             with log_probs, and the logarithm of the probability of each state at each time.",
        );
    table.define(
        "_ctc_loss_backward(Tensor grad, Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, Tensor neg_log_likelihood, Tensor log_alpha, int blank, bool zero_infinity=False) -> Tensor",
        plan_backward,
        sample_backward,
        Bound::Sums,
    );
}

#[derive(Clone)]
struct Alignment<'a> {
    /// `[steps, batch, classes]`.
    log_probs: &'a Tensor,
    /// One row for each example, or all of them end to end.
    targets: &'a Tensor,
    input_lengths: Dims,
    target_lengths: Dims,
    blank: i64,
    /// The steps, the batch, and the states of the longest target.
    shape: [i64; 3],
}

impl<'a> Alignment<'a> {
    /// `args` starts at `log_probs`.
    fn new(args: Args<'a>, blank: i64) -> Result<Self> {
        let (log_probs, targets, input_lengths, target_lengths): (&Tensor, &Tensor, Dims, Dims) =
            args.unpack()?;
        DTypes::FLOATS.check(log_probs.dtype(), "log_probs")?;
        DTypes::of(&[DType::I32, DType::I64]).check(targets.dtype(), "targets")?;
        let &[steps @ (1..), batch @ (1..), classes] = log_probs.shape() else {
            return Err(invalid!("log_probs ({log_probs:?}) must have rank 3, and elements"));
        };
        ensure!((0..classes).contains(&blank), "blank is {blank}, but there are {classes} classes");
        let room = match *targets.shape() {
            [total] => total,
            [rows, longest] if rows == batch => longest,
            _ => {
                return Err(invalid!(
                    "targets ({targets:?}) must be a vector, or have {batch} rows"
                ));
            }
        };
        for (lengths, name, most) in
            [(&input_lengths, "input", steps), (&target_lengths, "target", room)]
        {
            ensure!(
                lengths.len() as i64 == batch && lengths.iter().all(|it| (0..=most).contains(it)),
                "{name}_lengths {lengths:?} must be {batch} lengths from 0 to {most}"
            );
        }
        ensure!(
            targets.rank() == 2 || target_lengths.iter().sum::<i64>() == room,
            "target_lengths {target_lengths:?} do not add up to the length of targets ({targets:?})"
        );
        let shape = [steps, batch, 2 * target_lengths.iter().max().unwrap_or(&0) + 1];
        Ok(Self { log_probs, targets, input_lengths, target_lengths, blank, shape })
    }

    /// `[batch, 1]`.
    fn column(&self, numbers: &[i64]) -> Result<Tensor> {
        Tensor::from_slice(self.log_probs.device(), numbers, &[self.shape[1], 1])
    }

    /// `[batch, REACH + states + REACH]`: the class of each state, with blanks around.
    fn padded_classes(&self) -> Result<Tensor> {
        let (p, [_, batch, states]) = (Builder::new(self.targets.device()), self.shape);
        let row = self.targets.shape().get(1);
        let starts = self
            .target_lengths
            .iter()
            .scan(0, |end, length| Some(std::mem::replace(end, *end + row.unwrap_or(length))));
        let state = p.index(&[states + 2 * REACH]) - REACH;
        let last = 2 * p.load(&self.column(&self.target_lengths)?);
        let is_label = (state & 1).eq(1) & state.gt(0) & state.lt(last);
        let place = p.load(&self.column(&Vec::from_iter(starts))?) + (state >> 1);
        let places = flat(&p.map(is_label.select(place, -1), DType::I64)?)?;
        let labels = take(&flat(self.targets)?, 0, &places)?.view(&[batch, -1])?;
        p.map(is_label.select(p.load(&labels), self.blank), DType::I64)
    }

    fn check_labels(&self) -> Result<()> {
        check_range(&self.padded_classes()?, "targets", 0..self.log_probs.size(2)?, None)
    }

    /// The states' part of a padded tensor, moved by `shift` states.
    fn shifted(&self, padded: &Tensor, shift: i64) -> Result<Tensor> {
        padded.narrow(-1, REACH + shift, self.shape[2])
    }

    /// `[steps * batch, states, 1]`: the class of each state, as the index of a gather or scatter.
    fn index(&self, classes: &Tensor) -> Result<Tensor> {
        self.shifted(classes, 0)?.expand(&self.shape)?.reshape(&[-1, self.shape[2], 1])
    }

    /// `[steps, batch, states]`: the logarithm of the probability of each state's class.
    fn emissions(&self, index: &Tensor) -> Result<Tensor> {
        let lines = self.log_probs.reshape(&[-1, self.log_probs.size(2)?, 1])?;
        gather(&lines, index)?.view(&self.shape)
    }

    /// That many padded rows of states, none of which is reached.
    fn unreached(&self, steps: i64) -> Result<Tensor> {
        let shape = [steps, self.shape[1], self.shape[2] + 2 * REACH];
        Tensor::full(self.log_probs.device(), &shape, NEVER, wide(self.log_probs))
    }

    /// The sum over the neighbours of each state in the padded `row`, on the side of `direction`.
    /// A path may skip a blank, but only between two different labels.
    fn neighbours<'p>(
        &self,
        p: &'p Builder,
        row: &Tensor,
        classes: &Tensor,
        direction: i64,
    ) -> Result<Expr<'p>> {
        let at = |padded, distance: i64| {
            self.shifted(padded, direction * distance).map(|it| p.load(&it))
        };
        let skipped = at(classes, 0)?.ne(at(classes, 2)?).select(at(row, 2)?, NEVER);
        let terms = [at(row, 0)?, at(row, 1)?, skipped];
        let shift = finite_or_zero(terms[0].max(terms[1]).max(terms[2]));
        let [a, b, c] = terms.map(|term| (term - shift).exp());
        Ok((a + b + c).log() + shift)
    }

    fn longest_input(&self) -> i64 {
        self.input_lengths.iter().copied().max().unwrap_or(0)
    }

    fn forward(&self) -> Result<(Tensor, Tensor)> {
        let (device, [steps, batch, states]) = (self.log_probs.device(), self.shape);
        let classes = self.padded_classes()?;
        let emissions = self.emissions(&self.index(&classes)?)?;
        let (inputs, targets) =
            (self.column(&self.input_lengths)?, self.column(&self.target_lengths)?);
        // Before the first step, every path is at the first blank.
        let alpha = self.unreached(steps + 1)?;
        alpha.select(0, 0)?.select(1, REACH)?.zero_()?;
        for step in 0..self.longest_input() {
            let p = Builder::new(device);
            let arrived = self.neighbours(&p, &alpha.select(0, step)?, &classes, -1)?;
            let exists = p.load(&inputs).gt(step) & p.index(&[states]).le(2 * p.load(&targets));
            let value = exists.select(arrived + p.load(&emissions.select(0, step)?), NEVER);
            p.store(&[(value, &self.shifted(&alpha.select(0, step + 1)?, 0)?)])?;
        }
        // A path ends at the last label or at the blank after it.
        let (p, width) = (Builder::new(device), states + 2 * REACH);
        let row = p.load(&inputs) * batch + p.index(&[batch, 1]);
        let places =
            p.map(row * width + 2 * p.load(&targets) + REACH - p.index(&[2]), DType::I64)?;
        let ends = take(&flat(&alpha)?, 0, &flat(&places)?)?.view(&[batch, 2])?;
        let (a, b) = (p.load(&ends.select(1, 0)?), p.load(&ends.select(1, 1)?));
        let shift = finite_or_zero(a.max(b));
        let loss =
            p.map(-(((a - shift).exp() + (b - shift).exp()).log() + shift), alpha.dtype())?;
        Ok((loss, self.shifted(&alpha.narrow(0, 1, steps)?, 0)?.transpose(0, 1)?))
    }

    /// As ATen's, the gradient is that for the logits of a softmax that gave `log_probs`.
    fn backward(&self, [grad, loss, alpha]: [&Tensor; 3], zero_infinity: bool) -> Result<Tensor> {
        let (device, dtype) = (self.log_probs.device(), wide(self.log_probs));
        let classes = self.padded_classes()?;
        let index = self.index(&classes)?;
        let emissions = self.emissions(&index)?;
        let (inputs, targets) =
            (self.column(&self.input_lengths)?, self.column(&self.target_lengths)?);
        let (grad, loss) = (grad.unsqueeze(1)?, loss.unsqueeze(1)?);
        // The share of all paths that are in each state at each step.
        let shares = Tensor::zeros(device, &self.shape, dtype)?;
        let onwards = [self.unreached(1)?.select(0, 0)?, self.unreached(1)?.select(0, 0)?];
        for step in (0..self.longest_input()).rev() {
            let (p, turn) = (Builder::new(device), step as usize % 2);
            let (state, last) = (p.index(&self.shape[2..]), 2 * p.load(&targets));
            let ending = (state.le(last) & state.ge(last - 1)).select(0.0, NEVER);
            let later = self.neighbours(&p, &onwards[1 - turn], &classes, 1)?;
            let beta = p.load(&inputs).eq(step + 1).select(ending, later);
            let is_dead = beta.eq(NEVER);
            let share = (p.load(&alpha.select(1, step)?) + beta + p.load(&loss)).exp();
            p.store(&[
                (
                    is_dead.select(NEVER, beta + p.load(&emissions.select(0, step)?)),
                    &self.shifted(&onwards[turn], 0)?,
                ),
                (is_dead.select(0, share), &shares.select(0, step)?),
            ])?;
        }
        let sums = Tensor::zeros(device, self.log_probs.shape(), dtype)?;
        let lines = sums.view(&[index.size(0)?, -1, 1])?;
        scatter(&lines, &index, &shares.view(index.shape())?, Some(Reduction::Sum))?;
        let p = Builder::new(device);
        let value = (p.load(self.log_probs).exp() - p.load(&sums)) * p.load(&grad);
        let value = p
            .load(&loss)
            .eq(f64::INFINITY)
            .select(if zero_infinity { 0.0 } else { f64::NAN }, value);
        let exists = p.index(&[self.shape[0], 1, 1]).lt(p.load(&inputs));
        p.store(&[(exists.select(value, 0), &sums)]).map(|()| sums)
    }
}

/// What to subtract from logarithms whose greatest is that, before they are exponentiated.
fn finite_or_zero(greatest: Expr<'_>) -> Expr<'_> {
    greatest.eq(NEVER).select(0, greatest)
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let alignment = Alignment::new(args, args.skip(4).unpack::<(i64,)>()?.0)?;
    let ([steps, batch, states], dtype) = (alignment.shape, alignment.log_probs.dtype());
    let metas =
        [OutputMeta::new(&[batch], dtype)?, OutputMeta::new(&[batch, steps, states], dtype)?];
    let checked = alignment.clone();
    Ok(Plan::new(metas, move || alignment.forward()).checking(move || checked.check_labels()))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let (grad,): (&Tensor,) = args.unpack()?;
    let (loss, alpha, blank, zero_infinity): (&Tensor, &Tensor, i64, bool) =
        args.skip(5).unpack()?;
    let alignment = Alignment::new(args.skip(1), blank)?;
    let ([steps, batch, states], dtype) = (alignment.shape, alignment.log_probs.dtype());
    check_operand(grad, "grad", &[batch], dtype)?;
    check_operand(loss, "neg_log_likelihood", &[batch], dtype)?;
    check_operand(alpha, "log_alpha", &[batch, steps, states], dtype)?;
    Ok(Plan::new([OutputMeta::new(alignment.log_probs.shape(), dtype)?], move || {
        if dtype.is_narrow() {
            // Rounded to 16 bits, the saved logarithms are too coarse to subtract.
            let (loss, alpha) = alignment.forward()?;
            return alignment.backward([grad, &loss, &alpha], zero_infinity);
        }
        alignment.backward([grad, loss, alpha], zero_infinity)
    }))
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (batch, classes) = (s.int(1..=3), s.int(2..=5));
    let steps = s.int(1..=(s.size / batch / classes).clamp(1, 24));
    let inputs = Vec::from_iter((0..batch).map(|_| s.int(1..=steps)));
    let lengths = Vec::from_iter(inputs.iter().map(|&input| s.int(0..=(input + 1) / 2)));
    let shape = if s.flag() { vec![batch, steps] } else { vec![lengths.iter().sum()] };
    let targets = s.tensor_of(&shape, DType::I64, 1.0..classes as f64)?;
    Ok(values![s.tensor_in(&[steps, batch, classes], -3.0..0.0)?, targets, inputs, lengths])
}

fn sample_backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let forward = sample(s)?;
    let args = Args { device: s.device, values: &forward, stream: Default::default() };
    let (log_probs, (), (), lengths): (&Tensor, _, _, Dims) = args.unpack()?;
    let (steps, batch) = (log_probs.size(0)?, log_probs.size(1)?);
    let states = 2 * lengths.iter().max().unwrap_or(&0) + 1;
    // A kernel may rely on what the forward pass saved, so that is computed wherever it can be.
    let saved = match s.dtype.is_float() && s.device.purpose() == Purpose::Application {
        true => s.device.call("_ctc_loss", &forward)?,
        false => values![s.tensor(&[batch])?, s.tensor(&[batch, steps, states])?],
    };
    Ok([values![s.tensor_in(&[batch], -2.0..2.0)?], forward, saved, values![0]].concat())
}
