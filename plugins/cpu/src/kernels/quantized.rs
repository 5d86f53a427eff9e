//! `_weight_int8pack_mm`, `_weight_int4pack_mm` and `w4a8_mm`, on contiguous tensors.

use opdock_plugin::Result;

use super::{Call, Tensor};
use crate::buffer::Shared;
use crate::device::Cpu;
use crate::gemm::{Matrix, QuantizedProduct};

pub(super) fn int8(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    let product = product(call, None, matrix(&call.arguments.tensor(2)?, 1))?;
    // SAFETY: the ABI's promises for this kernel make the product valid.
    unsafe { cpu.gemms.multiply_quantized(&cpu.pool, product) };
    Ok(())
}

pub(super) fn int4(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above.
    unsafe { cpu.gemms.multiply_quantized(&cpu.pool, int4_product(call)?) };
    Ok(())
}

pub(super) fn w4a8(cpu: &Cpu, call: &Call<'_>) -> Result<()> {
    // SAFETY: as above, and they settle the dtypes.
    unsafe { cpu.gemms.multiply_w4a8(&cpu.pool, int4_product(call)?) };
    Ok(())
}

fn int4_product(call: &Call<'_>) -> Result<QuantizedProduct> {
    let (group, scales) = (call.arguments.integer(2)? as usize, call.arguments.tensor(3)?);
    product(call, Some(group), matrix(&scales, scales.shape[0]))
}

fn product(call: &Call<'_>, group: Option<usize>, scales: Matrix) -> Result<QuantizedProduct> {
    let (inputs, codes) = (call.arguments.tensor(0)?, call.arguments.tensor(1)?);
    Ok(QuantizedProduct {
        inputs: matrix(&inputs, inputs.shape[0]),
        codes: Shared::new(codes.buffer.start().wrapping_add(codes.offset as usize)),
        group,
        scales,
        out: matrix(&call.outputs.tensor(0)?, inputs.shape[0]),
    })
}

/// All the elements, in that many rows.
fn matrix(tensor: &Tensor<'_>, rows: i64) -> Matrix {
    let columns = (tensor.shape.iter().product::<i64>() / rows) as usize;
    Matrix::of(tensor, 0, [rows as usize, columns], [columns, 1])
}
