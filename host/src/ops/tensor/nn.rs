//! The layers of transformers as methods. The backward passes are there
//! [by name](crate::Device::call).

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

    /// `softmax(scale * self @ key.T + mask) @ value`, for queries `[.., heads, length, features]`.
    ///
    /// `key` and `value` may have fewer heads, each of which serves a group of the queries' heads. A
    /// bool mask shows the keys where it is true. With `is_causal`, query `i` sees the keys up to `i`.
    /// The default scale is `1 / sqrt(features)`.
    ///
    /// ```
    /// # use opdock::{DType, Runtime, Tensor};
    /// # let device = Runtime::new().device("reference")?;
    /// let query = Tensor::zeros(&device, &[4, 3, 8], DType::F32)?;
    /// let key = Tensor::zeros(&device, &[2, 3, 8], DType::F32)?;
    /// let value = Tensor::arange(&device, 0, 6, 1, DType::F32)?.view(&[2, 3, 1])?;
    /// let output = query.scaled_dot_product_attention(&key, &value, None, true, None)?;
    /// assert_eq!(output.i((3, ..2))?.to_vec::<f32>()?, [3.0, 3.5]);
    /// # Ok::<(), opdock::Error>(())
    /// ```
    pub fn scaled_dot_product_attention(
        &self,
        key: &Self,
        value: &Self,
        mask: Option<&Self>,
        is_causal: bool,
        scale: Option<f64>,
    ) -> Result<Self> {
        let has_heads = |tensor: &Self| tensor.rank() > 2;
        let is_grouped = [self, key, value].into_iter().all(has_heads) && self.size(-3)? > 1;
        call!(
            "scaled_dot_product_attention",
            self,
            key,
            value,
            mask,
            0.0,
            is_causal,
            scale,
            is_grouped
        )
    }

    /// The approximation of [`gelu`](Self::gelu) by `tanh`, as in GPT-2.
    pub fn gelu_tanh(&self) -> Result<Self> {
        call!("gelu", self, "tanh")
    }

    /// The approximation of [`gelu`](Self::gelu) as `self * sigmoid(1.702 * self)`, as in CLIP.
    pub fn quick_gelu(&self) -> Result<Self> {
        self.mul(&self.mul(1.702)?.sigmoid()?)
    }

    /// `self` where it is positive, and else `alpha * (exp(self) - 1)`.
    pub fn elu(&self, alpha: f64) -> Result<Self> {
        call!("elu", self, alpha)
    }

    /// The mean negative log-probability of the classes `target [N]`, given logits `[N, classes]`.
    pub fn cross_entropy(&self, target: &Self) -> Result<Self> {
        let (mean, ignored) = (1, -100);
        call!("nll_loss_forward", &self.log_softmax(-1)?, target, None::<&Self>, mean, ignored)
    }

    /// The rows of this table at `indices`.
    pub fn embedding(&self, indices: &Self) -> Result<Self> {
        call!("embedding", self, indices)
    }
}
