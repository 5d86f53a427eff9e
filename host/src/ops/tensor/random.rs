//! Random numbers as methods. [`Runtime::set_seed`](crate::Runtime::set_seed) restarts them.

use crate::ops::{call, call_on};
use crate::{DType, Device, Result, Tensor};

impl Tensor {
    /// A tensor of uniform numbers in `0..1`.
    pub fn rand(device: &Device, shape: &[i64], dtype: DType) -> Result<Self> {
        call_on!(device, "rand", shape, dtype)
    }

    /// A tensor of standard normal numbers.
    pub fn randn(device: &Device, shape: &[i64], dtype: DType) -> Result<Self> {
        call_on!(device, "randn", shape, dtype)
    }

    /// An i64 tensor of uniform integers in `low..high`.
    pub fn randint(device: &Device, low: i64, high: i64, shape: &[i64]) -> Result<Self> {
        call_on!(device, "randint.low", low, high, shape)
    }

    /// The i64 integers of `0..n` in a random order.
    pub fn randperm(device: &Device, n: i64) -> Result<Self> {
        call_on!(device, "randperm", n)
    }

    /// Overwrites it with uniform numbers in `from..to`.
    pub fn uniform_(&self, from: f64, to: f64) -> Result<()> {
        call!("uniform_", self, from, to)
    }

    /// Overwrites it with normal numbers.
    pub fn normal_(&self, mean: f64, std: f64) -> Result<()> {
        call!("normal_", self, mean, std)
    }

    /// Sets each element to 1 with the probability `p`, and else to 0.
    pub fn bernoulli_(&self, p: f64) -> Result<()> {
        call!("bernoulli_.float", self, p)
    }

    /// Zeroes each element with the probability `p` and scales the rest by `1 / (1 - p)`. It also
    /// gives the mask of those that it kept.
    pub fn dropout(&self, p: f64) -> Result<(Self, Self)> {
        call!("native_dropout", self, p, true)
    }

    /// For each row of weights, the indices of `num_samples` draws.
    pub fn multinomial(&self, num_samples: i64, replacement: bool) -> Result<Self> {
        call!("multinomial", self, num_samples, replacement)
    }
}
