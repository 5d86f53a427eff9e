//! Binary search: `searchsorted` and `isin`.

use opdock_base::promote::{DTypes, Priority, result_type};
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction};

use super::draw;
use super::lines::{flat, folded, single};
use crate::ops::batching::defined;
use crate::ops::definitions::core;
use crate::ops::definitions::indices::check_range;
use crate::ops::program::{Builder, Expr};
use crate::ops::sample::values;
use crate::ops::value::FromValue;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{Result, Scalar, Tensor, Value};

/// Up to this many test elements, one launch that compares with each beats a search.
const FEW_TESTS: i64 = 32;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False, \
             bool right=False, str? side=None, Tensor? sorter=None) -> Tensor",
            |args| Search::of(args)?.plan(),
            sample_searchsorted,
            Bound::Exact,
        )
        .means("Finds where each element of self would go in sorted_sequence to keep it in order.");
    table
        .define(
            "isin.Tensor_Tensor(Tensor elements, Tensor test_elements, *, bool assume_unique=False, \
             bool invert=False) -> Tensor",
            plan_isin,
            sample_isin,
            Bound::Exact,
        )
        .means("Tells whether each of elements occurs in test_elements.")
        .batched(&[defined]);
}

/// For each of `values [R, M, 1]`, the length of the prefix of its row of `sequences [R, N, 1]` in
/// which each element `precedes` it. All the searches take each step together.
fn bisect(
    sequences: &Tensor,
    values: &Tensor,
    precedes: for<'g> fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
) -> Result<Tensor> {
    let (device, length) = (values.device(), sequences.shape()[1]);
    // The middle and the width of what is left of each search. Its answer is the middle of nothing.
    let middles = Tensor::full(device, values.shape(), length / 2, DType::I64)?;
    let widths = Tensor::full(device, values.shape(), length, DType::I64)?;
    for _ in 0..i64::BITS - length.leading_zeros() {
        let (program, probes) = (Builder::new(device), core::gather(sequences, &middles)?);
        let [probe, value, middle, width] =
            [&probes, values, &middles, &widths].map(|x| program.load(x));
        let (onwards, below) = (precedes(probe, value) & width.gt(0), width >> 1);
        let start = onwards.select(middle + 1, middle - below);
        let width = onwards.select(width - below - 1, below);
        program.store(&[(start + (width >> 1), &middles), (width, &widths)])?;
    }
    Ok(middles)
}

/// The dtype in which two tensors are compared.
fn common_dtype(a: &Tensor, b: &Tensor) -> DType {
    let priority =
        |x: &Tensor| if x.rank() == 0 { Priority::ZeroDimensional } else { Priority::Dimensioned };
    result_type([a, b].map(|x| (priority(x), x.dtype()))).unwrap_or(a.dtype())
}

/// A call of `searchsorted`.
pub(super) struct Search<'a> {
    pub(super) sequence: &'a Tensor,
    /// A tensor or a number.
    pub(super) values: &'a Value,
    pub(super) out_int32: bool,
    pub(super) right: bool,
    pub(super) sorter: Option<&'a Tensor>,
}

impl<'a> Search<'a> {
    pub(super) fn of(args: Args<'a>) -> Result<Self> {
        let (sequence, values, out_int32, right): (_, _, _, bool) = args.unpack()?;
        let (side, sorter): (Option<&str>, Option<&Tensor>) = args.skip(4).unpack()?;
        let right = match side {
            None => right,
            Some("right") => true,
            Some("left") if !right => false,
            Some("left") => return Err(invalid!("side is \"left\", but right is set")),
            Some(side) => return Err(invalid!("side must be \"left\" or \"right\", not {side:?}")),
        };
        Ok(Self { sequence, values, out_int32, right, sorter })
    }

    pub(super) fn plan(self) -> Result<Plan<'a>> {
        let Self { sequence, values, out_int32, right, sorter } = self;
        let (tensor, number) = (values.as_tensor(), Scalar::from_value(values).unwrap_or(0.into()));
        let shape = tensor.map_or(&[][..], Tensor::shape);
        let (&length, batch) = sequence
            .shape()
            .split_last()
            .ok_or_else(|| invalid!("sorted_sequence is 0-dimensional"))?;
        ensure!(
            batch.is_empty() || shape.split_last().is_some_and(|(_, own)| own == batch),
            "self of shape {shape:?} and sorted_sequence ({sequence:?}) differ before their last dims"
        );
        ensure!(
            !out_int32 || length < i32::MAX.into(),
            "sorted_sequence is too long for out_int32"
        );
        if let Some(sorter) = sorter {
            ensure!(
                (sorter.dtype(), sorter.shape()) == (DType::I64, sequence.shape()),
                "sorter ({sorter:?}) must be i64 {:?}",
                sequence.shape()
            );
        }
        let beside_number =
            [(Priority::Dimensioned, sequence.dtype()), (Priority::Number, number.default_dtype())];
        let dtype = tensor
            .map_or(result_type(beside_number).unwrap_or(sequence.dtype()), |tensor| {
                common_dtype(sequence, tensor)
            });
        DTypes::NUMBERS.check(dtype, "sorted_sequence or self")?;
        let meta = OutputMeta::new(shape, if out_int32 { DType::I32 } else { DType::I64 })?;
        let plan = Plan::new([meta], move || {
            let values = match tensor {
                Some(tensor) => tensor.to_dtype(dtype)?,
                None => Tensor::full(sequence.device(), &[], number.stored_as(dtype), dtype)?,
            };
            let rows = |x: &Tensor| x.reshape(&folded(x.shape(), batch.len()..x.rank()));
            let mut sequences = rows(sequence)?.to_dtype(dtype)?;
            if let Some(sorter) = sorter {
                sequences = core::gather(&sequences, &rows(sorter)?)?;
            }
            // Negated, so that NaN goes to the end.
            let places = match right {
                true => bisect(&sequences, &rows(&values)?, |probe, x| !probe.gt(x)),
                false => bisect(&sequences, &rows(&values)?, |probe, x| !probe.ge(x)),
            };
            places?.view(shape)
        });
        Ok(plan.checking(move || {
            sorter.map_or(Ok(()), |sorter| check_range(sorter, "sorter", 0..length, None))
        }))
    }
}

fn plan_isin(args: Args<'_>) -> Result<Plan<'_>> {
    let (elements, tests, (), invert): (&Tensor, &Tensor, _, bool) = args.unpack()?;
    DTypes::NUMBERS.check(elements.dtype(), "elements")?;
    DTypes::NUMBERS.check(tests.dtype(), "test_elements")?;
    let dtype = common_dtype(elements, tests);
    Ok(Plan::new([OutputMeta::new(elements.shape(), DType::Bool)?], move || {
        let (values, tests) = (single(elements)?.to_dtype(dtype)?, flat(tests)?.to_dtype(dtype)?);
        let program = Builder::new(args.device);
        let value = program.load(&values);
        let answers = if tests.numel() <= FEW_TESTS {
            let reduction = if invert { Reduction::Min } else { Reduction::Max };
            program.reduce(
                reduction,
                value.eq(program.load(&tests)) ^ invert,
                &[2],
                true,
                DType::Bool,
            )?
        } else {
            let sorted = single(&core::sort(&tests.unsqueeze(0)?, false)?.0)?;
            let places = bisect(&sorted, &values, |probe, x| probe.lt(x))?;
            let nearest = program.load(&core::gather(&sorted, &places)?);
            let found = value.eq(nearest) & program.load(&places).lt(tests.numel());
            program.map(found ^ invert, DType::Bool)?
        };
        answers.view(elements.shape())
    }))
}

fn sample_searchsorted(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(1..=3);
    let (last, length) = (shape.len() - 1, shape[shape.len() - 1]);
    let sorter = s.maybe(|s| draw::distinct(s, &[length], 0, 0..length, DType::I64))?;
    let mut row: Vec<Scalar> = vec![0.into(); length as usize];
    let places = sorter.as_ref().map(Tensor::to_vec::<i64>).transpose()?;
    for rank in 0..length {
        let place = places.as_ref().map_or(rank, |places| places[rank as usize]);
        row[place as usize] = (rank * 100 / length).into();
    }
    let rows = shape[..last].iter().product::<i64>() as usize;
    let sequence = Tensor::from_scalars(s.device, &row.repeat(rows), &shape, s.dtype)?;
    let sorter = places.map(|places| Tensor::from_slice(s.device, &places.repeat(rows), &shape));
    let queries = if last == 0 { s.shape(0..=3) } else { shape };
    let values = s.filled(&queries, s.dtype, |s| s.int(-2..=102).into())?;
    let side = s.pick(&[None, None, Some("right")]);
    Ok(values![sequence, values, s.flag(), s.flag(), side, sorter.transpose()?])
}

fn sample_isin(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, tests) = (s.shape(0..=3), s.shape(0..=2));
    let most = 2 * tests.iter().product::<i64>();
    let mut draw = |shape: &[i64]| s.filled(shape, s.dtype, |s| s.int(-most..=most).into());
    Ok(values![draw(&shape)?, draw(&tests)?, false, s.flag()])
}
