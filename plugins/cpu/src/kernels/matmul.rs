//! `core::matmul` and `core::matmul_add`.

use opdock_plugin::{Error, Result};

use super::{Call, Tensor};
use crate::device::Cpu;
use crate::gemm::{Matrix, Product};
use crate::number::with_wide;

pub(super) fn run(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    multiply(cpu, call, None, call.outputs.tensor(0)?)
}

pub(super) fn run_added(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    multiply(cpu, call, call.arguments.optional_tensor(2)?, call.arguments.tensor(3)?)
}

fn multiply(cpu: &Cpu, call: &Call<'_>, addend: Option<Tensor<'_>>, out: Tensor<'_>) -> Result<()> {
    let (a, b) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let sums = a.dtype.loads_as().dtype();
    let (mut a, b, mut out) = (Batch::new(a)?, Batch::new(b)?, Batch::new(out)?);
    let mut addend = addend.map(Batch::new).transpose()?;
    // One `b` for the whole batch is then packed once.
    if b.strides[0] == 0 && [a, out].iter().chain(&addend).all(Batch::stacks) {
        (a, addend, out) = (a.stacked(), addend.map(Batch::stacked), out.stacked());
    }
    let product = |index| Product {
        a: a.matrix(index),
        b: b.matrix(index),
        addend: addend.map(|addend| addend.matrix(index)),
        out: out.matrix(index),
    };
    with_wide!(sums, |T| {
        // SAFETY: the ABI's promises for these kernels make the products valid.
        unsafe { cpu.gemms.multiply_batch::<T>(&cpu.pool, out.shape[0], product) };
        Ok(())
    })
}

/// A tensor of rank 3.
#[derive(Clone, Copy)]
struct Batch<'a> {
    tensor: Tensor<'a>,
    shape: [usize; 3],
    strides: [usize; 3],
}

impl<'a> Batch<'a> {
    fn new(tensor: Tensor<'a>) -> Result<Self> {
        let fixed = |list: &[i64]| match <[i64; 3]>::try_from(list) {
            Ok(list) => Ok(list.map(|number| number as usize)),
            Err(_) => Err(Error::declined("an operand's rank is not 3")),
        };
        Ok(Self { tensor, shape: fixed(tensor.shape)?, strides: fixed(tensor.strides)? })
    }

    fn matrix(&self, index: usize) -> Matrix {
        let ([_, shape @ ..], [outer, strides @ ..]) = (self.shape, self.strides);
        Matrix::of(&self.tensor, index * outer, shape, strides)
    }

    /// Whether the rows of all the matrices are evenly spaced.
    fn stacks(&self) -> bool {
        self.shape[1] == 1 || self.strides[0] == self.shape[1] * self.strides[1]
    }

    /// As one tall matrix.
    fn stacked(self) -> Self {
        let ([count, rows, columns], [outer, row, column]) = (self.shape, self.strides);
        let strides = [0, if rows == 1 { outer } else { row }, column];
        Self { shape: [1, count * rows, columns], strides, ..self }
    }
}
