//! The layers of convolutional networks as methods. Images are `[N, C, H, W]`, with any strides.

use opdock_base::ensure;

use super::shaping::named;
use crate::ops::call;
use crate::{Result, Tensor};

impl Tensor {
    /// Sequences `[N, C, L]` convolved with a weight `[filters, C / groups, length]`.
    pub fn conv1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        stride: i64,
        padding: i64,
        dilation: i64,
        groups: i64,
    ) -> Result<Self> {
        call!(
            "convolution",
            self,
            weight,
            bias,
            [stride],
            [padding],
            [dilation],
            false,
            [0],
            groups
        )
    }

    /// Images `[N, C, H, W]` convolved with a weight `[filters, C / groups, height, width]`.
    ///
    /// ```
    /// # use opdock::{DType, Runtime, Tensor};
    /// # let device = Runtime::new().device("reference")?;
    /// let images = Tensor::ones(&device, &[1, 3, 8, 8], DType::F32)?;
    /// let weight = Tensor::ones(&device, &[4, 3, 3, 3], DType::F32)?;
    /// let features = images.conv2d(&weight, None, [1, 1], [1, 1], [1, 1], 1)?.relu()?;
    /// let pooled = features.max_pool2d([2, 2], [2, 2], [0, 0])?.adaptive_avg_pool2d([1, 1])?;
    /// assert_eq!(pooled.flatten(1, -1)?.to_vec::<f32>()?, [27.0; 4]);
    /// # Ok::<(), opdock::Error>(())
    /// ```
    pub fn conv2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        stride: [i64; 2],
        padding: [i64; 2],
        dilation: [i64; 2],
        groups: i64,
    ) -> Result<Self> {
        call!("convolution", self, weight, bias, stride, padding, dilation, false, [0, 0], groups)
    }

    /// The transposed convolution, which enlarges images, with a weight
    /// `[C, filters / groups, height, width]`.
    pub fn conv_transpose2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        stride: [i64; 2],
        padding: [i64; 2],
        output_padding: [i64; 2],
        groups: i64,
    ) -> Result<Self> {
        call!(
            "convolution",
            self,
            weight,
            bias,
            stride,
            padding,
            [1, 1],
            true,
            output_padding,
            groups
        )
    }

    /// The greatest element of each window.
    pub fn max_pool2d(&self, size: [i64; 2], stride: [i64; 2], padding: [i64; 2]) -> Result<Self> {
        call!("max_pool2d_with_indices", self, size, stride, padding)
    }

    /// The mean of each window, in which the padding counts as zeros.
    pub fn avg_pool2d(&self, size: [i64; 2], stride: [i64; 2], padding: [i64; 2]) -> Result<Self> {
        call!("avg_pool2d", self, size, stride, padding)
    }

    /// The means of as many windows as give that height and width.
    pub fn adaptive_avg_pool2d(&self, output_size: [i64; 2]) -> Result<Self> {
        call!("_adaptive_avg_pool2d", self, output_size)
    }

    /// Resized to that height and width, with the nearest pixel for each.
    pub fn upsample_nearest2d(&self, output_size: [i64; 2]) -> Result<Self> {
        call!("upsample_nearest2d", self, output_size)
    }

    /// Resized to that height and width, by interpolating between four pixels for each.
    pub fn upsample_bilinear2d(&self, output_size: [i64; 2], align_corners: bool) -> Result<Self> {
        call!("upsample_bilinear2d", self, output_size, align_corners)
    }

    /// Each channel standardized by its stored mean and variance, as in inference, then scaled and
    /// shifted.
    pub fn batch_norm(
        &self,
        running_mean: &Self,
        running_var: &Self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        call!("native_batch_norm", self, weight, bias, running_mean, running_var, false, 0.0, eps)
    }

    /// Each example standardized within each group of channels, then scaled and shifted by channel.
    pub fn group_norm(
        &self,
        groups: i64,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        named("group_norm", || {
            ensure!(self.rank() >= 2, "input ({self:?}) must have a batch and channels");
            let (shape, pixels) = (self.shape(), self.shape()[2..].iter().product::<i64>());
            call!("native_group_norm", self, weight, bias, shape[0], shape[1], pixels, groups, eps)
        })
    }
}
