//! The small case that a large call repeats, with data that show a fault in a long sum.
//!
//! The elements of a tensor that share their free indices are a *line*, such as a row of a product's
//! left factor. Lines take turns at kinds of data, so one case has every kind.

use std::ops::RangeInclusive;

use fastrand::Rng;
use opdock::DType;
use opdock::check::axes::{Axes, Selection};
use opdock::check::work::{factors, oracle_seconds};
use opdock_plugin::Reduction;

use super::calls::Outline;
use crate::case::{Argument, Call, Case, Large, Storage, View, row_major};
use crate::generate::data::poison;
use crate::generate::mix;

/// The oracle's seconds that are worth spending on more lines.
const PREFERRED_SECONDS: f64 = 0.015;

#[derive(Clone, Copy)]
enum Kind {
    /// Small integers, whose sums are exact.
    Integers,
    /// Positive ones, whose sums outgrow a narrow accumulator.
    Counts,
    /// One in sixteen is an integer and the rest zero, for a kernel whose sums need not be exact.
    Thin,
    /// A few have every digit in use and the rest are zero, so that the bound shows lost precision.
    Sparse,
    /// Reals, with a few large ones anywhere. Those decide a maximum, and force a rescaling.
    Peaks,
    Between(f64, f64),
    /// Indices below this.
    Below(i64),
    /// An attention mask, which shows each example one run of keys, and each of its queries a part of
    /// that. Logits after a filter are the same.
    Window,
}

use Kind::*;

/// Of the two factors of a product or a convolution, the one that gets every kind of line.
fn leader(call: &Call) -> Option<&'static str> {
    match call.kernel() {
        "convolution" => Some("weight"),
        "convolution_backward" => Some("grad_output"),
        op => factors(op).map(|[left, _]| left),
    }
}

/// A power of two for all of a tensor. Now and then it takes a factor far outside the range of f16,
/// as gradients and logits are, and that changes no digit of any sum.
fn scale(call: &Call, name: &str, dtype: DType, seed: u64) -> f64 {
    let has_range = dtype.is_float() && dtype != DType::F16 && leader(call) == Some(name);
    match mix((seed, name)) % 8 {
        0 if has_range => 2_f64.powi(-30),
        1 if has_range => 2_f64.powi(20),
        _ => 1.0,
    }
}

/// The kinds that the lines of a tensor take turns at.
fn kinds(call: &Call, name: &str) -> Vec<Kind> {
    let op = if let Call::Kernel { op, .. } = call { op.as_str() } else { "" };
    let extent = |name, dim: usize| call.tensor(name).map(|view| view.shape[dim]);
    let is_backward = call.tensor("grad_output").is_some();
    let leader = leader(call);
    let finds_maximum = match call {
        Call::Launch { program, .. } => {
            program.instructions().iter().any(|it| it.reduction() == Some(Reduction::Max))
        }
        _ => op.ends_with("softmax"),
    };
    match name {
        "rstd" | "running_var" | "save_invstd" => vec![Between(0.5, 2.0)],
        "mat2" if op == "_weight_int4pack_mm" || op == "w4a8_mm" => vec![Below(256)],
        "mat2" if op == "_weight_int8pack_mm" || op == "_int_mm" => vec![Between(-128.9, 127.9)],
        "scales" | "qScaleAndZeros" => vec![Between(-0.02, 0.02)],
        "logsumexp" => vec![Between(8.0, 10.0)],
        "mask" | "attn_mask" => vec![Window],
        // Its weights follow from a given `logsumexp`, and must not overflow f16.
        "query" if is_backward => vec![Between(-0.4, 0.4)],
        "key" => vec![Peaks],
        _ if call.tensor("key").is_some() => vec![Between(-3.0, 3.0)],
        "index" => Vec::from_iter(extent("target", 1).or(extent("source", 1)).map(Below)),
        "indices" => Vec::from_iter(
            extent("weight", 0).or(call.plain("num_weights").and_then(|it| it.as_i64())).map(Below),
        ),
        _ if leader.map_or(["weight", "bias"].contains(&name), |leader| leader != name) => {
            vec![Integers, Between(-2.0, 2.0)]
        }
        _ if finds_maximum => vec![Integers, Peaks, Window, Sparse, Counts],
        _ => vec![Integers, Peaks, Sparse, Thin, Counts],
    }
}

/// Where an element lies.
#[derive(Default)]
struct Place {
    /// The sum of its free indices.
    line: u64,
    /// Its index along the first dimension.
    example: i64,
    /// Its index in the line.
    index: i64,
    /// Its index along the line's longest dimension.
    along: i64,
}

/// One tensor's lines.
struct Lines {
    length: i64,
    longest: i64,
    seed: u64,
}

/// Some of a range, and often up to one of its ends.
fn part(range: RangeInclusive<i64>, seed: u64) -> RangeInclusive<i64> {
    let ((first, last), mut random) = (range.into_inner(), Rng::with_seed(seed));
    let (middle, length) = (random.i64(first..=last), last - first);
    let [before, after] = [(); 2].map(|()| random.i64(length / 4..=length * 3 / 4));
    first.max(middle - before)..=last.min(middle + after)
}

impl Kind {
    fn value(
        self,
        random: &mut Rng,
        lines: &Lines,
        &Place { line, example, index, along }: &Place,
    ) -> f64 {
        let is_end = index == 0 || index + 1 == lines.length;
        let sign = if random.bool() { 1.0 } else { -1.0 };
        match self {
            Integers => random.i32(-3..=3).into(),
            Counts => random.i32(1..=2).into(),
            Thin if is_end || random.u8(..16) == 0 => sign * f64::from(random.i32(1..=3)),
            Sparse if is_end || random.i64(0..lines.length) < 12 => sign * (1.0 + random.f64()),
            Thin | Sparse => 0.0,
            Peaks => {
                let is_peak = along == 0
                    || along + 1 == lines.longest
                    || mix((lines.seed, line, along)) % (lines.longest as u64) < 3;
                sign * 4.0 * (random.f64() + if is_peak { 2.0 } else { 0.0 })
            }
            Between(low, high) => low + (high - low) * random.f64(),
            Below(end) if is_end => (end - 1) as f64,
            Below(end) => random.i64(0..end) as f64,
            Window => {
                let unpadded = part(0..=lines.longest - 1, mix((lines.seed, example)));
                let run = part(unpadded, mix((lines.seed, line, index / lines.longest)));
                if run.contains(&along) { sign * random.f64() } else { f64::NEG_INFINITY }
            }
        }
    }
}

fn elements(
    view: &View,
    dtype: DType,
    is_free: impl Fn(usize) -> bool,
    (kinds, scale): (&[Kind], f64),
    seed: u64,
) -> Storage {
    let dims = view.nested();
    let coupled = || dims.iter().copied().filter(|&dim| !is_free(dim));
    let longest = coupled().max_by_key(|&dim| view.shape[dim]);
    let length = coupled().map(|dim| view.shape[dim]).product();
    let lines = Lines { length, longest: longest.map_or(1, |dim| view.shape[dim]), seed };
    let mut random = Rng::with_seed(seed);
    let words = (0..view.distinct()).map(|position| {
        let mut place = Place { line: seed >> 8, ..Place::default() };
        for &dim in &dims {
            let coordinate = position as i64 / view.strides[dim] % view.shape[dim];
            match is_free(dim) {
                true => place.line += coordinate as u64,
                false => place.index = place.index * view.shape[dim] + coordinate,
            }
            place.example = if dim == 0 { coordinate } else { place.example };
            place.along = if Some(dim) == longest { coordinate } else { place.along };
        }
        let value = kinds[place.line as usize % kinds.len()].value(&mut random, &lines, &place);
        match dtype {
            DType::Bool => (value != 0.0 && value.is_finite()).into(),
            _ if dtype.is_float() => (value * scale).to_bits(),
            _ if value.is_finite() => value as i64 as u64,
            _ => 0,
        }
    });
    Storage::from_words(dtype, words)
}

/// The call's axes and its small call, if the oracle can do one in that many seconds.
pub(super) fn small_call(call: &Call, seconds: f64) -> Option<(Axes, Call)> {
    let axes = Axes::of(call);
    let kept = match axes.is_positional {
        true => (oracle_seconds(call) <= seconds).then(Selection::new)?,
        false => axes.select(call, PREFERRED_SECONDS, seconds)?,
    };
    let small = axes.cut(call, &kept);
    Some((axes, small))
}

/// The same outline and seed give the same case, so a file needs to hold no more than those.
pub(crate) fn drawn(Outline { call, dtypes }: Outline, seed: u64) -> Option<Case> {
    let (axes, mut small) =
        (0..10).find_map(|doublings| small_call(&call, 0.15 * f64::from(1 << doublings)))?;
    for view in small.views_mut() {
        let stored = view
            .shape
            .iter()
            .zip(&view.strides)
            .map(|(&extent, &it)| if it == 0 { 1 } else { extent });
        let strides = row_major(&Vec::from_iter(stored));
        view.strides =
            strides.into_iter().zip(&view.strides).map(|(new, &old)| new * old.signum()).collect();
        view.offset = 0;
    }
    // The name of each view that is read, and none for an output.
    let read: Vec<&str> = match &small {
        Call::Kernel { args, .. } => args
            .iter()
            .filter(|it| matches!(it.1, Argument::Tensor(_)))
            .map(|it| it.0.as_str())
            .collect(),
        Call::Launch { program, .. } => vec![""; program.inputs().len()],
    };
    let storage = |(storage, &dtype): (usize, &DType)| {
        let (index, view) =
            small.views().into_iter().enumerate().find(|it| it.1.storage == storage)?;
        let seed = mix((seed, storage));
        Some(match read.get(index).map(|name| kinds(&small, name)) {
            Some(kinds) if kinds.is_empty() => return None,
            Some(kinds) => {
                let scale = scale(&small, read[index], dtype, seed);
                elements(view, dtype, |dim| axes.is_free(index, dim), (&kinds, scale), seed)
            }
            None => poison(&mut Rng::with_seed(seed), dtype, view.distinct(), true),
        })
    };
    let storages = dtypes.iter().enumerate().map(storage).collect::<Option<_>>()?;
    let large = Some(Large { seed: Some(seed), ..Large::new(call) });
    Some(Case { storages, calls: vec![small], large, ..Case::default() })
}
