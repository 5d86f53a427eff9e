//! ATen's composite operators that only arrange a call of others, such as `conv2d` and `flatten`.
//!
//! They can be [called](crate::Device::call) by name, but are not in the table: a driver claims the
//! operators that they come down to, and PyTorch breaks them down before they reach a device.

use std::sync::LazyLock;

use opdock_base::invalid;
use opdock_base::layout::Dims;

use super::schema::Schema;
use super::value::IntoValues;
use super::{Args, call, table};
use crate::{DType, Device, Result, Tensor, Value};

type Shorthand = (Schema, fn(Args<'_>) -> Result<Vec<Value>>);

/// Each schema, with the leading arguments that its body takes. The body gives a `Result`.
macro_rules! shorthands {
    ($($schema:literal |$($name:ident: $type:ty),*| $body:expr;)*) => {
        vec![$((table::schema($schema), |args| {
            let ($($name,)*): ($($type,)*) = args.unpack()?;
            $body.map(IntoValues::into_values)
        })),*]
    };
}

static SHORTHANDS: LazyLock<Vec<Shorthand>> = LazyLock::new(|| {
    shorthands! {
        "reshape(Tensor self, SymInt[] shape) -> Tensor"
            |x: &Tensor, shape: Dims| x.reshape(&shape);
        "flatten.using_ints(Tensor self, int start_dim=0, int end_dim=-1) -> Tensor"
            |x: &Tensor, start: i64, end: i64| x.flatten(start, end);
        "unflatten.int(Tensor self, int dim, SymInt[] sizes) -> Tensor"
            |x: &Tensor, dim: i64, sizes: Dims| x.unflatten(dim, &sizes);
        "narrow(Tensor self, int dim, SymInt start, SymInt length) -> Tensor"
            |x: &Tensor, dim: i64, start: i64, length: i64| x.narrow(dim, start, length);
        "chunk(Tensor self, int chunks, int dim=0) -> Tensor[]"
            |x: &Tensor, chunks: i64, dim: i64| x.chunk(chunks, dim);
        "unbind.int(Tensor self, int dim=0) -> Tensor[]"
            |x: &Tensor, dim: i64| x.unbind(dim);
        "contiguous(Tensor self) -> Tensor"
            |x: &Tensor| x.contiguous();
        "to.dtype(Tensor self, ScalarType dtype) -> Tensor"
            |x: &Tensor, dtype: DType| x.to_dtype(dtype);
        "repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None) -> Tensor"
            |x: &Tensor, repeats: i64, dim: Option<i64>| match dim {
                Some(dim) => x.repeat_interleave(repeats, dim),
                None => x.flatten(0, -1)?.repeat_interleave(repeats, 0),
            };
        "einsum(str equation, Tensor[] tensors) -> Tensor"
            |equation: &str, tensors: Vec<&Tensor>| Tensor::einsum(equation, &tensors);
        "softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"
            |x: &Tensor, dim: i64, dtype: Option<DType>| x.to_dtype(dtype.unwrap_or(x.dtype()))?.softmax(dim);
        "log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"
            |x: &Tensor, dim: i64, dtype: Option<DType>| x.to_dtype(dtype.unwrap_or(x.dtype()))?.log_softmax(dim);
        "dropout(Tensor input, float p, bool train) -> Tensor"
            |x: &Tensor, p: f64, train: bool| if train { x.dropout(p).map(|it| it.0) } else { Ok(x.clone()) };
        "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True) -> Tensor"
            |x: &Tensor, shape: Dims, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64| x.layer_norm(&shape, weight, bias, eps);
        "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, bool cudnn_enabled=True) -> Tensor"
            |x: &Tensor, groups: i64, weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f64| x.group_norm(groups, weight, bias, eps);
        "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float momentum, float eps, bool cudnn_enabled=True) -> Tensor"
            |x: &Tensor, weight: &Value, bias: &Value, mean: &Value, variance: &Value, training: bool, momentum: f64, eps: f64|
            tensor(call!("native_batch_norm", x, weight.clone(), bias.clone(), mean.clone(), variance.clone(), training, momentum, eps));
        "conv1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=1, SymInt[1] padding=0, SymInt[1] dilation=1, SymInt groups=1) -> Tensor"
            |x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, stride: Dims, padding: Dims, dilation: Dims, groups: i64|
            x.conv1d(weight, bias, each::<1>(&stride)?[0], each::<1>(&padding)?[0], each::<1>(&dilation)?[0], groups);
        "conv2d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=1, SymInt[2] padding=0, SymInt[2] dilation=1, SymInt groups=1) -> Tensor"
            |x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, stride: Dims, padding: Dims, dilation: Dims, groups: i64|
            x.conv2d(weight, bias, each(&stride)?, each(&padding)?, each(&dilation)?, groups);
        "max_pool2d(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> Tensor"
            |x: &Tensor, size: &Value, stride: &Value, padding: &Value, dilation: &Value, ceil: bool|
            tensor(call!("max_pool2d_with_indices", x, size.clone(), stride.clone(), padding.clone(), dilation.clone(), ceil));
        "adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor"
            |x: &Tensor, size: Dims| x.adaptive_avg_pool2d(each(&size)?);
    }
});

/// Reads just the first of an operator's results.
fn tensor(first: Result<Tensor>) -> Result<Tensor> {
    first
}

/// A number for each of `N` dimensions, where one stands for all.
fn each<const N: usize>(numbers: &[i64]) -> Result<[i64; N]> {
    match *numbers {
        [all] => Ok([all; N]),
        _ => numbers.try_into().map_err(|_| invalid!("{numbers:?} must have 1 or {N} numbers")),
    }
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    SHORTHANDS.iter().map(|(schema, _)| schema.name)
}

/// Runs the shorthand of that name, if there is one.
pub(super) fn call(
    device: &Device,
    name: &str,
    arguments: &[Value],
    named: &[(&str, Value)],
) -> Option<Result<Vec<Value>>> {
    let (schema, body) = SHORTHANDS.iter().find(|it| it.0.name == table::bare_name(name))?;
    let values = schema.bind(arguments.to_vec(), named, false);
    let results =
        values.and_then(|it| body(Args { device, values: &it, stream: Default::default() }));
    Some(results.map_err(|error| error.in_operator(schema.name)))
}
