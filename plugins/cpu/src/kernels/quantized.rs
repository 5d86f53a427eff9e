//! `_weight_int8pack_mm` and `_weight_int4pack_mm`, on contiguous tensors.

use opdock_plugin::Result;

use super::{Call, Tensor};
use crate::buffer::Shared;
use crate::device::Cpu;
use crate::gemm::{Matrix, QuantizedProduct};

pub(super) fn int8(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let scales = call.arguments.tensor(2)?;
    multiply(cpu, call, None, matrix(&scales, 1))
}

pub(super) fn int4(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let (group, scales) = (call.arguments.integer(2)? as usize, call.arguments.tensor(3)?);
    multiply(cpu, call, Some(group), matrix(&scales, scales.shape[0]))
}

fn multiply(cpu: &Cpu, call: &Call<'_>, group: Option<usize>, scales: Matrix) -> Result<()> {
    let (inputs, codes) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    let product = QuantizedProduct {
        inputs: matrix(&inputs, inputs.shape[0]),
        codes: Shared::new(codes.buffer.start().wrapping_add(codes.offset as usize)),
        group,
        scales,
        out: matrix(&call.outputs.tensor(0)?, inputs.shape[0]),
    };
    // SAFETY: the ABI's promises for these kernels make the product valid.
    unsafe { cpu.gemms.multiply_quantized(&cpu.pool, product) };
    Ok(())
}

/// All the elements, in that many rows.
fn matrix(tensor: &Tensor<'_>, rows: i64) -> Matrix {
    let columns = (tensor.shape.iter().product::<i64>() / rows) as usize;
    Matrix::of(tensor, 0, [rows as usize, columns], [columns, 1])
}
