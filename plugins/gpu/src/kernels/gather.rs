//! `core::gather`.

use opdock_plugin::Result;

use super::view::{View, parameters};
use super::{Call, STRIDED, bits_of};
use crate::Backend;
use crate::geometry::Geometry;
use crate::source::{Source, divisor};
use crate::submission::Submission;

pub(super) fn run<B: Backend>(
    submission: &Submission<'_, B>,
    call: &Call<'_, B>,
    geometry: &Geometry,
) -> Result<()> {
    let [source, index] = [0, 1].map(|n| call.arguments.tensor(n).and_then(View::<_, 3>::of));
    let (source, out) = (source?, View::of(call.outputs.tensor(0)?)?);
    let ([_, extent, _], [_, middle, inner]) = (source.shape, out.shape);
    let (span, blocks) = geometry.spread(out.numel());
    let (index, places, mut words) = parameters(&[source, index?, out]);
    words.extend([extent, middle, inner, divisor(middle), divisor(inner), out.numel(), span]);
    let kernel =
        Source::new("opdock_gather", geometry.threads, &[STRIDED, include_str!("gather.c")])
            .index(index)
            .define("T", bits_of(source.dtype));
    submission.launch(&kernel, blocks, &places, &words)
}
