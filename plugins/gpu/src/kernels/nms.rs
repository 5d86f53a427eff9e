//! `nms`: sorts and suppresses on the device, and reads back only how many boxes are left.

use opdock_plugin::{DType, Error, Result};

use super::sort::Sort;
use super::{Call, WIDE};
use crate::Backend;
use crate::geometry::Geometry;
use crate::memory::Place;
use crate::source::{Index, Source};
use crate::submission::Submission;

const COMMON: &str = include_str!("nms.c");

/// Boxes that are compared with each other at once. Memory grows with its square, not the input's.
const STRIPE: usize = 1024;
const WORDS: usize = STRIPE / 32;

pub(super) fn run<'a, B: Backend>(
    submission: &Submission<'a, B>,
    call: &Call<'a, B>,
    &geometry: &Geometry,
) -> Result<()> {
    let (boxes, scores) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    if !WIDE.contains(&scores.dtype) {
        return Err(Error::declined(format!("{} scores cannot be sorted", scores.dtype)));
    }
    let threshold = threshold_word(call.arguments.real(2)?, boxes.dtype);
    let length = scores.numel();
    let sorted = submission.scratch(length * scores.dtype.size())?;
    let order = submission.scratch(length * 8)?;
    let kept = submission.scratch((1 + length) * 8)?;
    let masks = submission.scratch(length.min(STRIPE) * 2 * WORDS * 4)?;
    let sort = Sort { geometry, dtype: scores.dtype, rows: 1, length, descending: true };
    sort.enqueue(submission, [Place::of(&scores), sorted, order])?;

    let kernel = |entry, files| {
        Source::new(entry, geometry.threads, files).index(Index::Narrow).define("STRIPE", STRIPE)
    };
    let resolve = kernel("opdock_nms_resolve", &[COMMON, include_str!("nms_resolve.c")]);
    let compare = kernel("opdock_nms_compare", &[COMMON, include_str!("nms_compare.c")])
        .define("T", boxes.dtype)
        .define(
            "DIVIDE(a, b)",
            if boxes.dtype == DType::F32 { "divide_f32(a, b)" } else { "a / b" },
        );
    for start in (0..length).step_by(STRIPE) {
        let size = STRIPE.min(length - start);
        let (span, blocks) = geometry.spread(size * WORDS);
        let places = [Place::of(&boxes), order, kept, masks];
        submission.launch(&compare, blocks, &places, &[start, size, threshold as usize, span])?;
        submission.launch(&resolve, 1, &places[1..], &[start, size])?;
    }

    let mut count = [0; 8];
    submission.gpu.read(kept, &mut count)?;
    let count = i64::from_ne_bytes(count);
    if !(1..=length as i64).contains(&count) {
        return Err(Error::failed(format!("the device kept {count} of {length} boxes")));
    }
    submission.wrote_only_scratch();
    let Some(output) = call.allocate_output(0, &[count])? else { return Ok(()) };
    submission.copy(
        Place::of(&output),
        Place { offset: kept.offset + 8, ..kept },
        8 * count as usize,
    )
}

/// The bits of the greatest number of that dtype that is not above `threshold`. Exceeding one is
/// then the same as exceeding the other.
fn threshold_word(threshold: f64, dtype: DType) -> u64 {
    let nearest = threshold as f32;
    match dtype {
        DType::F64 => threshold.to_bits(),
        _ if f64::from(nearest) > threshold => nearest.next_down().to_bits().into(),
        _ => nearest.to_bits().into(),
    }
}
