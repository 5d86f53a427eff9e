//! The forms of `searchsorted` that take a number, or their operands the other way round.

use opdock_base::ensure;

use super::search::Search;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, Plan, Sampler, Table};
use crate::{Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table.define(
        "searchsorted.Scalar(Tensor sorted_sequence, Scalar self, *, bool out_int32=False, bool right=False, str? side=None, Tensor? sorter=None) -> Tensor",
        |args| Search::of(args)?.plan(),
        |s| Ok(values![sample_boundaries(s)?, s.number(), s.flag(), s.flag()]),
        Bound::Exact,
    );
    table
        .define(
            "bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
            plan_bucketize,
            |s| {
                let shape = s.shape(0..=3);
                Ok(values![s.tensor(&shape)?, sample_boundaries(s)?, s.flag(), s.flag()])
            },
            Bound::Exact,
        )
        .means("Finds the bucket of each element of self among the sorted boundaries.");
    table.define(
        "bucketize.Scalar(Scalar self, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
        plan_bucketize,
        |s| Ok(values![s.number(), sample_boundaries(s)?, s.flag(), s.flag()]),
        Bound::Exact,
    );
}

fn plan_bucketize(args: Args<'_>) -> Result<Plan<'_>> {
    let (values, sequence, out_int32, right): (&Value, &Tensor, bool, bool) = args.unpack()?;
    ensure!(sequence.rank() == 1, "boundaries ({sequence:?}) must have rank 1");
    Search { sequence, values, out_int32, right, sorter: None }.plan()
}

fn sample_boundaries(s: &mut Sampler<'_>) -> Result<Tensor> {
    let (length, mut rank) = (s.shape(1..=1)[0], -1);
    s.filled(&[length], s.dtype, |_| {
        rank += 1;
        (rank * 8 / length).into()
    })
}
