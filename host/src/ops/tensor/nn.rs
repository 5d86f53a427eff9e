//! The commonest layers of neural networks as methods. The others, and the backward passes, are
//! there [by name](crate::Device::call).

use crate::ops::call;
use crate::{Result, Tensor};

impl Tensor {
    /// The exponentials, scaled to sum to 1 along `dim`.
    pub fn softmax(&self, dim: i64) -> Result<Self> {
        call!("_softmax", self, dim, false)
    }

    /// The logarithm of the [`softmax`](Self::softmax), which stays finite where that underflows.
    pub fn log_softmax(&self, dim: i64) -> Result<Self> {
        call!("_log_softmax", self, dim, false)
    }

    /// Standardized over its last dimensions, which have `normalized_shape`, then scaled and shifted.
    pub fn layer_norm(
        &self,
        normalized_shape: &[i64],
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        call!("native_layer_norm", self, normalized_shape, weight, bias, eps)
    }

    /// Divided by the root of the mean square over its last dimensions, which have
    /// `normalized_shape`, then scaled. `eps` is added under the root.
    pub fn rms_norm(
        &self,
        normalized_shape: &[i64],
        weight: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        call!("rms_norm", self, normalized_shape, weight, eps)
    }

    /// With pairs of features along its last dimension rotated, which encodes their position.
    ///
    /// `cos` and `sin` have one angle for each pair, and broadcast over the other dimensions. With
    /// `n` angles, feature `i` pairs with `i + n`, as in Llama, or `2 * i` with `2 * i + 1` if
    /// `interleaved`, as in GPT-J. Features from `2 * n` on stay as they are.
    pub fn rotary_embedding(&self, cos: &Self, sin: &Self, interleaved: bool) -> Result<Self> {
        call!("rotary_embedding", self, cos, sin, interleaved)
    }

    /// Images `[N, C, H, W]` convolved with a weight `[filters, C / groups, height, width]`.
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

    /// The rows of this table at `indices`.
    pub fn embedding(&self, indices: &Self) -> Result<Self> {
        call!("embedding", self, indices)
    }
}
