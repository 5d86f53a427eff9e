//! Defects of `convolution_backward`.

use std::iter::zip;

use opdock_plugin::Result;

use super::Fault::*;
use super::Kind::*;
use super::{Defect, defect};
use crate::call::{Argument, Call, output_mask};
use crate::view::View;

const BACKWARD: &str = "convolution_backward";

/// Its results.
const INPUT: usize = 0;
const WEIGHT: usize = 1;
const BIAS: usize = 2;

#[rustfmt::skip]
pub(super) const DEFECTS: &[Defect] = &[
    defect(StridedInputReadAsDense, BACKWARD, "the gradient of the output is taken to be contiguous",
        Before(|c| if c[0].is_dense() { c[0].ignore_strides() })),
    defect(OutputLeftUnwritten, BACKWARD, "an input that no window covers gets no zero",
        Instead(skip_uncovered)),
    defect(IgnoredOperandRead, BACKWARD, "the weight's gradient is added to what its buffer held",
        Instead(accumulate)),
    defect(TailOrVectorBody, BACKWARD, "the weight's gradient takes images in pairs, and loses an odd last one",
        Instead(|c| redo(c, WEIGHT, |c| { let n = c[0].shape[0]; if n > 1 { keep_images(c, n & !1) } }))),
    defect(LaunchLimit, BACKWARD, "the bias's gradient sums the first image alone",
        Instead(|c| redo(c, BIAS, |c| keep_images(c, 1)))),
    defect(RankOrDimension, BACKWARD, "the input's gradient has the last axis's dilation along all",
        Instead(|c| redo(c, INPUT, |c| if let Argument::Integers(all) = &mut c.arguments[6] { all.drain(..all.len() - 1); }))),
    defect(Numerics, BACKWARD, "the weight's gradient uses TF32, which is not declared",
        Instead(|c| redo(c, WEIGHT, |c| c[1].map(|x: f64| f64::from_bits(x.to_bits() & !0 << 42))))),
];

/// One of the results, if it is wanted.
fn result(call: &Call, which: usize) -> Option<&View> {
    let wanted = output_mask(&call.arguments)?;
    wanted[which].then(|| &call.outputs[wanted[..which].iter().filter(|&&it| it).count()])
}

/// Runs the call, and then again for one result alone, after a change.
fn redo(mut call: Call, which: usize, change: fn(&mut Call)) -> Result<()> {
    call.run()?;
    let Some(target) = result(&call, which).cloned() else { return Ok(()) };
    let flags = (0..3).map(|index| Argument::Integer((index == which).into()));
    (call.arguments[10], call.outputs) = (Argument::List(flags.collect()), vec![target]);
    change(&mut call);
    call.run()
}

fn keep_images(call: &mut Call, count: i64) {
    (0..2).for_each(|argument| call[argument].limit(0, count));
}

/// Runs the call, and makes each element of one result from what it held and its right value.
fn mix(call: &Call, which: usize, mixed: impl Fn(usize, f64, f64) -> f64) -> Result<()> {
    let Some(target) = result(call, which) else { return call.run() };
    let held = target.read::<f64>();
    call.run()?;
    let pairs = zip(held, target.read()).enumerate();
    target.write(&pairs.map(|(at, (held, right))| mixed(at, held, right)).collect::<Vec<_>>());
    Ok(())
}

fn accumulate(call: Call) -> Result<()> {
    mix(&call, WEIGHT, |_, held, right| held + right)
}

fn skip_uncovered(call: Call) -> Result<()> {
    let mut counting = call.clone();
    [0, 2].into_iter().for_each(|argument| counting[argument].map(|_: f64| 1.0));
    counting.outputs.iter_mut().for_each(|output| *output = output.like(output.dtype));
    counting.run()?;
    let counts = result(&counting, INPUT).map_or_else(Vec::new, View::read::<f64>);
    mix(&call, INPUT, |at, held, right| if counts[at] == 0.0 { held } else { right })
}
