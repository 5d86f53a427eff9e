//! Simpler windows that together do the work of one: pieces without padding, and the phases of
//! its adjoint.

use std::iter::successors;
use std::ops::Range;

use super::{Axis, Window};
use crate::ops::definitions::nn::blocks::{Block, divide_up, scratch};
use crate::{Result, Tensor};

/// A launch costs about as much as copying one part in this many of a device's [`scratch`].
const LAUNCHES_PER_SCRATCH: i64 = 128;

/// A block of a window's outputs, and the taps of theirs that count.
pub(in super::super) struct Piece {
    pub(in super::super) outputs: Block,
    pub(in super::super) taps: Block,
    /// Of just those outputs and taps, over the same input.
    pub(in super::super) window: Window,
}

/// The inputs that are whole strides apart. The same taps fall on all of them, from successive
/// outputs, so what they get back from the outputs is itself a sum over windows.
pub(in super::super) struct Phase {
    /// It slides over the outputs in steps of 1, and gives the phase's inputs.
    pub(in super::super) window: Window,
    inputs: Vec<Progression>,
    /// For each axis, the taps that the window's own stand for. They run backwards.
    pub(in super::super) taps: Vec<Progression>,
}

/// `first`, `first + step` and so on.
#[derive(Clone, Copy)]
pub(in super::super) struct Progression {
    pub(in super::super) first: i64,
    pub(in super::super) step: i64,
}

impl Axis {
    fn part(&self, outputs: &Range<i64>, taps: &Range<i64>) -> Self {
        Self {
            output: outputs.end - outputs.start,
            kernel: taps.end - taps.start,
            padding: self.padding - outputs.start * self.stride - taps.start * self.dilation,
            ..*self
        }
    }

    /// The taps of an output that fall on the input.
    fn taps_inside(&self, output: i64) -> Range<i64> {
        let reaching = |input: i64| {
            let distance = input + self.padding - output * self.stride;
            divide_up(distance.max(0), self.dilation).min(self.kernel)
        };
        reaching(0)..reaching(self.input)
    }

    /// Runs of outputs with the same [`taps_inside`](Self::taps_inside): all those that touch no
    /// padding, and each other one alone.
    fn runs(&self) -> impl Iterator<Item = Range<i64>> {
        let last_whole = (self.input + self.padding - self.span()).div_euclid(self.stride);
        let run = move |start: i64| {
            let is_whole = self.taps_inside(start) == (0..self.kernel);
            let last = if is_whole { last_whole } else { start };
            (start < self.output).then(|| start..self.output.min(last + 1))
        };
        successors(run(0), move |previous| run(previous.end))
    }

    /// The distance between two taps that fall on the same phase.
    fn period(&self) -> i64 {
        let (mut divisor, mut rest) = (self.stride, self.dilation);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        self.stride / divisor
    }

    /// How many phases some tap falls on.
    fn phase_count(&self) -> i64 {
        self.period().min(self.kernel)
    }

    /// The phase that begins with that tap: its window, its inputs and its taps.
    fn phase(&self, first_tap: i64) -> (Self, Progression, Progression) {
        let (period, shift) = (self.period(), first_tap * self.dilation - self.padding);
        let (first, kernel) =
            (shift.rem_euclid(self.stride), divide_up(self.kernel - first_tap, period));
        let dilation = period * self.dilation / self.stride;
        let axis = Self {
            input: self.output,
            output: divide_up((self.input - first).max(0), self.stride),
            kernel,
            stride: 1,
            padding: (kernel - 1) * dilation + shift.div_euclid(self.stride),
            dilation,
        };
        let taps = Progression { first: first_tap + (kernel - 1) * period, step: -period };
        (axis, Progression { first, step: self.stride }, taps)
    }
}

impl Window {
    /// The window of just those outputs, over the same input.
    pub(in super::super) fn part(&self, outputs: &[Range<i64>]) -> Self {
        let part = |(axis, outputs): (&Axis, _)| axis.part(outputs, &(0..axis.kernel));
        Self(self.0.iter().zip(outputs).map(part).collect())
    }

    /// Pieces that cover the outputs, for a launch each. Where those launches cost less than a
    /// padded copy of `input`, no piece has a tap on the padding. Else the whole is one piece.
    pub(in super::super) fn pieces(&self, input: &Tensor) -> Vec<Piece> {
        let most = input.numel() / (scratch(input.device()) / LAUNCHES_PER_SCRATCH).max(1);
        let runs = |axis: &Axis| {
            let runs = axis.runs().take(most as usize + 1);
            runs.map(|outputs| (axis.taps_inside(outputs.start), outputs)).collect::<Vec<_>>()
        };
        let mut runs: Vec<_> = self.0.iter().map(runs).collect();
        let count = runs.iter().map(|runs| runs.len() as i64).fold(1, i64::saturating_mul);
        if count > most || runs.iter().flatten().any(|(taps, _)| taps.is_empty()) {
            runs = self.0.iter().map(|axis| vec![(0..axis.kernel, 0..axis.output)]).collect();
        }
        let piece = |runs: Vec<(Range<i64>, Range<i64>)>| {
            let axes = self.0.iter().zip(&runs);
            let window =
                Self(axes.map(|(axis, (taps, outputs))| axis.part(outputs, taps)).collect());
            let (taps, outputs) = runs.into_iter().unzip();
            Piece { outputs: Block(outputs), taps: Block(taps), window }
        };
        combinations(&runs).map(piece).collect()
    }

    /// The phases that some tap falls on, unless [`fold`](Self::fold) takes fewer launches.
    pub(in super::super) fn phases(&self) -> Option<Vec<Phase>> {
        let total = |count: fn(&Axis) -> i64| self.0.iter().map(count).fold(1, i64::saturating_mul);
        if total(Axis::phase_count) > total(Axis::passes) {
            return None;
        }
        let phases = |axis: &Axis| {
            let phases = (0..axis.phase_count()).map(|tap| axis.phase(tap));
            phases.filter(|(axis, ..)| axis.output > 0).collect::<Vec<_>>()
        };
        let phase = |axes: Vec<_>| {
            let (axes, inputs, taps) = axes.into_iter().collect();
            Phase { window: Self(axes), inputs, taps }
        };
        Some(combinations(&self.0.iter().map(phases).collect::<Vec<_>>()).map(phase).collect())
    }

    /// Whether some inputs are in none of the [`phases`](Self::phases).
    pub(in super::super) fn skips_phases(&self) -> bool {
        self.0.iter().any(|axis| axis.phase_count() < axis.stride)
    }
}

impl Piece {
    /// Its part of `[..., outputs...]`, in the shape of a reduction over its taps.
    pub(in super::super) fn of_outputs(&self, outputs: &Tensor) -> Result<Tensor> {
        self.window.for_every_tap(&self.window.crop(outputs, &self.outputs)?)
    }
}

impl Phase {
    /// Its part of `[..., inputs...]`.
    pub(in super::super) fn of_inputs(&self, inputs: &Tensor) -> Result<Tensor> {
        let mut axes = self.inputs.iter().zip(-(self.window.rank() as i64)..);
        axes.try_fold(inputs.clone(), |part, (own, dim)| {
            part.slice(dim, own.first, i64::MAX, own.step)
        })
    }
}

/// Every way to take one item of each list.
fn combinations<T: Clone>(lists: &[Vec<T>]) -> impl Iterator<Item = Vec<T>> {
    (0..lists.iter().map(Vec::len).product()).map(|mut index: usize| {
        let item = |list: &Vec<T>| {
            let own = index % list.len();
            index /= list.len();
            list[own].clone()
        };
        lists.iter().map(item).collect()
    })
}
