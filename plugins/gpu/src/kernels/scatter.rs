//! `core::scatter`.

use std::fmt;

use opdock_plugin::Result;

use super::view::{View, parameters};
use super::{Call, STRIDED, bits_of};
use crate::geometry::Geometry;
use crate::source::{Source, divisor};
use crate::submission::Submission;
use crate::{Backend, Capabilities};

const FILES: &[&str] = &[STRIDED, include_str!("scatter.c")];

/// The columns that a serial block takes at once, so that it uses whole cache lines.
const SERIAL_STRIP: usize = 64;

pub(super) struct Variant {
    geometry: Geometry,
    /// Each element of the target belongs to one thread. That needs no atomics and gives the same
    /// sums every time, but a thread reads all the indices of its column.
    ordered: bool,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.ordered { "ordered" } else { "atomic" })
    }
}

impl super::Variant for Variant {
    fn within(&self, threads: usize) -> Self {
        Self { geometry: self.geometry.within(threads), ..*self }
    }
}

pub(super) fn variants(device: &Capabilities) -> Vec<Variant> {
    let geometry = Geometry::candidates(device)[0];
    let serial = geometry.is_serial();
    [serial, !serial].map(|ordered| Variant { geometry, ordered }).into()
}

pub(super) fn run<B: Backend>(
    submission: &Submission<'_, B>,
    call: &Call<'_, B>,
    &Variant { geometry, ordered }: &Variant,
) -> Result<()> {
    let view = |n| call.arguments.tensor(n).and_then(View::<_, 3>::of);
    let (target, index, reduction) = (view(0)?, view(1)?, call.arguments.reduction(3)?);
    let ([_, extent, _], [outer, middle, inner]) = (target.shape, index.shape);
    let (width, places, mut words) = parameters(&[target, index, view(2)?]);
    let lacks_atomics = target.dtype.size() == 8 && !submission.capabilities().atomics_64;
    let ordered = ordered || reduction.is_some() && lacks_atomics;
    let strip = if geometry.is_serial() { SERIAL_STRIP } else { 1 };

    let kernel = Source::new("opdock_scatter", geometry.threads, FILES)
        .index(width)
        .define("ORDERED", u8::from(ordered))
        .define("STRIP", strip);
    let ty = target.dtype.loads_as();
    let kernel = match reduction {
        None => kernel.define("T", bits_of(target.dtype)),
        Some(reduction) => (kernel.reduction("", reduction, ty)?)
            .define("T", ty)
            .define("Bits", bits_of(target.dtype))
            .alias("NATIVE_ATOMIC", format_args!("atomic_{reduction}_{ty}")),
    };
    let mut owners = 1;
    let (count, span) = if ordered {
        let lines = outer * inner.div_ceil(strip);
        while !geometry.is_serial()
            && 2 * owners <= extent
            && !geometry.is_filled_by(lines * owners)
        {
            owners *= 2;
        }
        let run = geometry.run(index.numel()) / (middle * strip.min(inner));
        (lines * owners, run.max(1) * geometry.threads)
    } else {
        (index.numel(), geometry.spread(index.numel()).0)
    };
    words.extend([extent, middle, inner, divisor(middle), divisor(inner), owners, count, span]);
    submission.launch(&kernel, count.div_ceil(span), &places, &words)
}
