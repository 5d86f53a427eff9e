//! Batches of matrices as stacks `[B, rows, columns]`, and the steps that all factorizations share.

use std::ops::Range;

use opdock_base::layout::{Dims, Layout, broadcast, count};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use crate::ops::OutputMeta;
use crate::ops::definitions::core::{gather, matmul_into, wide};
use crate::ops::program::{Builder, Expr, Reduction};
use crate::{DType, MemoryFormat, Result, Tensor};

/// The leading dimensions and the dtype of a call's matrices.
#[derive(Clone)]
pub(super) struct Batch {
    pub(super) shape: Dims,
    pub(super) dtype: DType,
}

impl Batch {
    /// With the rows and the columns of each matrix.
    pub(super) fn of(matrices: &Tensor, name: &str) -> Result<(Self, i64, i64)> {
        DTypes::FLOATS.check(matrices.dtype(), name)?;
        let &[ref shape @ .., rows, columns] = matrices.shape() else {
            return Err(invalid!("{name} ({matrices:?}) must have at least 2 dimensions"));
        };
        Ok((Self { shape: shape.into(), dtype: matrices.dtype() }, rows, columns))
    }

    /// With the order of each matrix.
    pub(super) fn of_square(matrices: &Tensor, name: &str) -> Result<(Self, i64)> {
        let (batch, rows, columns) = Self::of(matrices, name)?;
        ensure!(rows == columns, "{name} ({matrices:?}) must hold square matrices");
        Ok((batch, rows))
    }

    /// That of the solution of `A X = B`, or unless `left` of `X A = B`, with its rows and columns.
    pub(super) fn of_system(
        (a, a_name): (&Tensor, &str),
        (b, b_name): (&Tensor, &str),
        left: bool,
    ) -> Result<(Self, i64, i64)> {
        let ((own, order), (other, rows, columns)) =
            (Self::of_square(a, a_name)?, Self::of(b, b_name)?);
        ensure!(
            own.dtype == other.dtype && order == if left { rows } else { columns },
            "{b_name} ({b:?}) does not suit {a_name} ({a:?}) in the equation {}",
            if left { "A X = B" } else { "X A = B" }
        );
        Ok((Self { shape: broadcast(&own.shape, &other.shape)?, ..own }, rows, columns))
    }

    /// Its shape, followed by those extents.
    pub(super) fn with(&self, extents: &[i64]) -> Dims {
        [&self.shape, extents].concat().into()
    }

    /// A contiguous result with those extents for each matrix.
    pub(super) fn meta(&self, extents: &[i64]) -> Result<OutputMeta> {
        OutputMeta::new(&self.with(extents), self.dtype)
    }

    /// Pivots or a status for each matrix.
    pub(super) fn integers(&self, extents: &[i64]) -> Result<OutputMeta> {
        OutputMeta::new(&self.with(extents), DType::I32)
    }

    /// Matrices in LAPACK's order, which ATen's results have.
    pub(super) fn column_major(&self, rows: i64, columns: i64) -> Result<OutputMeta> {
        let layout = Layout::contiguous(&self.with(&[columns, rows]))?.transpose(-2, -1)?;
        Ok(OutputMeta::Tensor { layout, dtype: self.dtype })
    }

    /// What ATen gives for a result that was not asked for.
    pub(super) fn unwanted(&self) -> Result<OutputMeta> {
        OutputMeta::new(&[0], self.dtype)
    }

    /// Matrices that broadcast to it as a stack, in the dtype that they are computed in.
    pub(super) fn stack(&self, matrices: &Tensor) -> Result<Tensor> {
        let extents = &matrices.shape()[matrices.rank() - 2..];
        let whole = matrices.to_dtype(wide(matrices.dtype()))?.expand(&self.with(extents))?;
        whole.reshape(&[count(&self.shape)?, extents[0], extents[1]])
    }

    /// Likewise for vectors, which become `[B, length]`.
    pub(super) fn stack_vectors(&self, vectors: &Tensor) -> Result<Tensor> {
        self.stack(&vectors.unsqueeze(-2)?)?.select(1, 0)
    }

    /// A tensor `[B, ...]` with its leading dimensions again.
    pub(super) fn unstack(&self, stack: &Tensor) -> Result<Tensor> {
        stack.reshape(&self.with(&stack.shape()[1..]))
    }
}

pub(super) fn extents(stack: &Tensor) -> [i64; 3] {
    [0, 1, 2].map(|dim| stack.shape()[dim])
}

pub(super) fn transposed(matrices: &Tensor) -> Result<Tensor> {
    matrices.transpose(-2, -1)
}

pub(super) fn transposed_if(condition: bool, matrices: &Tensor) -> Result<Tensor> {
    if condition { transposed(matrices) } else { Ok(matrices.clone()) }
}

pub(super) fn rows(stack: &Tensor, range: &Range<i64>) -> Result<Tensor> {
    stack.narrow(1, range.start, range.end - range.start)
}

pub(super) fn part(stack: &Tensor, down: &Range<i64>, across: &Range<i64>) -> Result<Tensor> {
    rows(stack, down)?.narrow(2, across.start, across.end - across.start)
}

/// The element in that row and column of each matrix, as `[B, 1]`.
pub(super) fn element(stack: &Tensor, row: i64, column: i64) -> Result<Tensor> {
    stack.select(1, row)?.narrow(1, column, 1)
}

/// `0..length` in two parts, of which the first is a multiple of `unit`.
pub(super) fn halves(length: i64, unit: i64) -> [Range<i64>; 2] {
    let middle = (length / unit + 1) / 2 * unit;
    [0..middle, middle..length]
}

/// A contiguous copy to work in.
pub(super) fn scratch_copy(stack: &Tensor) -> Result<Tensor> {
    stack.converted(stack.dtype(), MemoryFormat::Contiguous)
}

/// Each element's row and column in a stack of that shape.
pub(super) fn coordinates<'p>(p: &'p Builder, shape: &[i64]) -> [Expr<'p>; 2] {
    [1, 2].map(|dim| p.coordinate(shape, dim))
}

/// Identity matrices, as many as `like` has and in its dtype.
pub(super) fn identity(like: &Tensor, height: i64, width: i64) -> Result<Tensor> {
    let p = Builder::new(like.device());
    let [row, column] = coordinates(&p, &[like.size(0)?, height, width]);
    p.map(row.eq(column), like.dtype())
}

/// `out -= a @ b`.
pub(super) fn subtract_product(a: &Tensor, b: &Tensor, out: &Tensor) -> Result<()> {
    match a.numel() < b.numel() {
        true => matmul_into(&a.neg()?, b, Some(out), out),
        false => matmul_into(a, &b.neg()?, Some(out), out),
    }
}

/// The rows of each matrix at the i64 positions `[B, count]`.
pub(super) fn take_rows(stack: &Tensor, positions: &Tensor) -> Result<Tensor> {
    gather(stack, &positions.unsqueeze(2)?.expand(&[-1, -1, stack.size(2)?])?)
}

/// LAPACK's `info`: the first place on each diagonal that `fails`, counted from 1, or else 0.
pub(super) fn first_failure(stack: &Tensor, fails: fn(Expr<'_>) -> Expr<'_>) -> Result<Tensor> {
    let (p, diagonal) = (Builder::new(stack.device()), stack.diagonal(0, 1, 2)?);
    let length = diagonal.size(1)?;
    let place = fails(p.load(&diagonal)).select(p.index(&[length]), length);
    let first = p.load(&p.reduce(Reduction::Min, place, &[1], false, DType::I32)?);
    p.map(first.lt(length).select(first + 1, 0), DType::I32)
}

/// Reads whether an `info` is not 0, and then refuses the call with what `describe` says of it.
pub(super) fn check_info(info: &Tensor, describe: fn(i64) -> String) -> Result<()> {
    if info.numel() == 0 {
        return Ok(());
    }
    let worst = info.amax(&[], false)?.peek()?[0].to_i64();
    ensure!(worst == 0, "{}", describe(worst));
    Ok(())
}

pub(super) fn singular(place: i64) -> String {
    format!("a matrix is singular: element {place} on the diagonal of its factor is zero")
}
