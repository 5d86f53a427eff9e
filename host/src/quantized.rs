//! The weights of linear layers in 8 or 4 bits, which take less memory and less time to read.
//!
//! ```
//! use opdock::quantized::QuantizedWeight;
//! use opdock::{DType, Runtime, Tensor};
//!
//! let device = Runtime::new().device("reference")?;
//! let weight = Tensor::randn(&device, &[16, 64], DType::F32)?;
//! let input = Tensor::randn(&device, &[3, 64], DType::F32)?;
//!
//! let error = (QuantizedWeight::int8(&weight)?.linear(&input)? - input.linear(&weight, None))?;
//! assert!(error.abs()?.amax(&[], false)?.item()?.to_f64() < 0.5);
//! # Ok::<(), opdock::Error>(())
//! ```

use opdock_base::ensure;
use opdock_base::promote::DTypes;

use crate::ops::definitions::quantized::int4;
use crate::ops::{call, op};
use crate::{DType, Result, Tensor};

/// A weight `[outputs, inputs]`, rounded to integer codes that are scaled when they are used.
///
/// Its products are the operators `_weight_int8pack_mm`, and `w4a8_mm` if the driver has that, or
/// else `_weight_int4pack_mm`. On a driver that has none, the host decodes a block at a time.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    codes: Tensor,
    scales: Tensor,
    /// How many 4-bit codes share a scale. A whole row of 8-bit ones does.
    group_size: Option<i64>,
    dtype: DType,
    rounds_inputs: bool,
}

impl QuantizedWeight {
    /// One byte for each weight, and a scale for each row.
    pub fn int8(weight: &Tensor) -> Result<Self> {
        let wide = widened(weight)?;
        let scales = wide.abs()?.amax(&[1], true)?.div(127)?.to_dtype(weight.dtype())?;
        let codes = steps(&wide, &scales)?.clamp(-127, 127)?.to_dtype(DType::I8)?.contiguous()?;
        Ok(Self {
            codes,
            scales: scales.flatten(0, -1)?,
            group_size: None,
            dtype: weight.dtype(),
            rounds_inputs: false,
        })
    }

    /// Half a byte for each weight. Each `group_size` neighbours in a row, which is 32, 64, 128 or
    /// 256, have 16 even steps from their least to their greatest. Smaller groups are more accurate.
    ///
    /// On a driver with `w4a8_mm`, a product also rounds its input to 8 bits, which loses far less.
    pub fn int4(weight: &Tensor, group_size: i64) -> Result<Self> {
        let (wide, dtype) = (widened(weight)?, weight.dtype());
        int4::check_group_size(group_size, wide.size(1)?)?;
        let rounds_inputs =
            weight.device().claim(op!("w4a8_mm").kernel).is_some_and(|it| it.takes(dtype));
        let stored = if rounds_inputs { int4::narrowest_scales(dtype) } else { dtype };
        let groups = wide.unflatten(1, &[-1, group_size])?;
        let (least, greatest) = (groups.amin(&[2], true)?, groups.amax(&[2], true)?);
        // Code 8 stands for the zero. The steps are fitted to it as it is stored, to reach both ends.
        let zeros = least.add(&greatest.sub(&least)?.mul(8.0 / 15.0)?)?.to_dtype(stored)?;
        let (below, above) = (zeros.sub(&least)?.div(8)?, greatest.sub(&zeros)?.div(7)?);
        let scales = below.maximum(&above)?.to_dtype(stored)?;
        let codes = steps(&groups.sub(&zeros)?, &scales)?.clamp(-8, 7)?.add(8)?.flatten(1, 2)?;
        let [even, odd] = [0, 1].map(|first| codes.slice(1, first, i64::MAX, 2));
        Ok(Self {
            codes: even?.mul(16)?.add(&odd?)?.to_dtype(DType::U8)?.contiguous()?,
            scales: Tensor::cat(&[scales, zeros], 2)?.transpose(0, 1)?.contiguous()?,
            group_size: Some(group_size),
            dtype,
            rounds_inputs,
        })
    }

    /// `[outputs, inputs]`.
    pub fn shape(&self) -> [i64; 2] {
        let per_byte = if self.group_size.is_some() { 2 } else { 1 };
        [self.codes.shape()[0], self.codes.shape()[1] * per_byte]
    }

    /// That of the weight that it was made from, and so of its inputs and outputs.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// `input` times the transpose of this weight, as [`Tensor::linear`] without a bias.
    pub fn linear(&self, input: &Tensor) -> Result<Tensor> {
        let ([outputs, inputs], dtype) = (self.shape(), self.dtype());
        ensure!(
            input.shape().last() == Some(&inputs) && input.dtype() == dtype,
            "input ({input:?}) must be {dtype} with a last extent of {inputs}, to suit a quantized \
             weight [{outputs}, {inputs}]"
        );
        let (rows, Self { codes, scales, .. }) = (&input.reshape(&[-1, inputs])?, self);
        let product: Tensor = match self.group_size {
            None => call!("_weight_int8pack_mm", rows, codes, scales)?,
            Some(size) if self.rounds_inputs => call!("w4a8_mm", rows, codes, size, scales)?,
            Some(size) => call!("_weight_int4pack_mm", rows, codes, size, scales)?,
        };
        product.view(&[&input.shape()[..input.rank() - 1], &[outputs]].concat())
    }

    /// The weights that the codes stand for.
    pub fn dequantize(&self) -> Result<Tensor> {
        match self.group_size {
            None => self.codes.mul(&self.scales.unsqueeze(1)?),
            Some(size) => int4::decode(&self.codes, size, &self.scales)?.to_dtype(self.dtype()),
        }
    }
}

fn widened(weight: &Tensor) -> Result<Tensor> {
    DTypes::FLOATS.check(weight.dtype(), "weight")?;
    ensure!(
        weight.rank() == 2 && weight.numel() > 0,
        "weight ({weight:?}) must be a matrix with elements"
    );
    weight.to_dtype(weight.dtype().loads_as().dtype())
}

/// The nearest whole multiples of the scales. Where a scale is 0, any will do.
fn steps(values: &Tensor, scales: &Tensor) -> Result<Tensor> {
    values.div(&scales.masked_fill(&scales.eq(0)?, 1)?)?.round()
}
