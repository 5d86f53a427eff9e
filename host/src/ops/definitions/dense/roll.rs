//! `roll`: along each dimension, the two parts on either side of a cut change places.

use std::ops::Range;

use opdock_base::ensure;
use opdock_base::layout::{Dims, Layout};

use crate::ops::batching::defined;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    let roll = "roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor";
    table
        .define(roll, plan, sample, Bound::Exact)
        .means("Shifts the elements along dims, or in row-major order, and wraps them around.")
        .batched(&[defined]);
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (tensor, shifts, dims): (&Tensor, Dims, Dims) = args.unpack()?;
    let (shape, dtype) = (tensor.shape(), tensor.dtype());
    ensure!(
        shifts.len() == dims.len().max(1),
        "shifts {shifts:?} must have one value for each of dims {dims:?}, or one for none"
    );
    if dims.is_empty() {
        let flat = move || rolled(&tensor.reshape(&[-1])?, shifts[0], 0)?.view(shape);
        return Ok(Plan::new([OutputMeta::new(shape, dtype)?], flat));
    }
    ensure!(tensor.rank() > 0, "self is 0-dimensional, and has no dims {dims:?}");
    // As in ATen, each step lays its result out as `cat` does its two parts.
    let mut layout = tensor.layout().like(MemoryFormat::Preserve)?;
    for (&shift, &dim) in shifts.iter().zip(&dims).filter(|_| tensor.numel() > 0) {
        let parts = parts(tensor.size(dim)?, shift);
        let [end, start] = parts.map(|part| layout.slice(dim, part.start, part.end, 1));
        let format = end?.suggested_format();
        let shared = format == start?.suggested_format();
        layout = Layout::in_format(shape, if shared { format } else { MemoryFormat::Contiguous })?;
    }
    Ok(Plan::new([OutputMeta::Tensor { layout, dtype }], move || {
        let mut steps = shifts.into_iter().zip(dims);
        steps.try_fold(tensor.clone(), |tensor, (shift, dim)| rolled(&tensor, shift, dim))
    }))
}

/// The two parts of a line, in their new order.
fn parts(length: i64, shift: i64) -> [Range<i64>; 2] {
    let cut = (length - shift.rem_euclid(length)) % length;
    [cut..length, 0..cut]
}

fn rolled(tensor: &Tensor, shift: i64, dim: i64) -> Result<Tensor> {
    let [end, start] =
        parts(tensor.size(dim)?, shift).map(|part| tensor.slice(dim, part.start, part.end, 1));
    Tensor::cat(&[end?, start?], dim)
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let shape = s.shape(0..=4);
    let dims: Vec<i64> = (0..s.int(0..=shape.len() as i64)).map(|_| s.dim(shape.len())).collect();
    let shifts: Value = (0..dims.len().max(1)).map(|_| s.int(-s.size..=s.size)).collect();
    Ok(values![s.tensor(&shape)?, shifts, dims])
}
