//! Sample calls of attention.

use opdock_base::layout::Dims;

use crate::ops::Sampler;
use crate::ops::sample::values;
use crate::{DType, Result, Tensor, Value};

/// The longest sequence that attends to one as long: past two tiles of 64, and one of 128.
const LONGEST_SQUARE: i64 = 140;
/// Past the deepest heads of real models.
const MOST_FEATURES: i64 = 260;

/// For `scaled_dot_product_attention`.
pub(super) fn any_form(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, dtype) = (s.shape(2..=4), s.dtype);
    let (batch, &[keys, depth]) = shape.split_last_chunk().expect("the rank is 2 or more");
    let queries = s.int(1..=keys.min(32) + 2);
    let width = s.int(1..=depth + 1);
    let (mut heads, grouped) = (Dims::from_slice(batch), !batch.is_empty() && s.flag());
    if let Some(heads) = heads.last_mut().filter(|_| grouped) {
        *heads *= 2;
    }
    let query = s.tensor_in(&[&heads[..], &[queries, depth]].concat(), -2.0..2.0)?;
    let key = s.tensor_in(&shape, -2.0..2.0)?;
    let value = s.tensor_in(&[batch, &[keys, width]].concat(), -8.0..8.0)?;
    let mask = s.maybe(|s| {
        let (dtype, shared) = (s.pick(&[DType::Bool, dtype]), s.int(0..=heads.len() as i64));
        s.tensor_of(&[&heads[shared as usize..], &[queries, keys]].concat(), dtype, -4.0..4.0)
    })?;
    let (causal, scale) = (mask.is_none() && s.flag(), s.pick(&[None, Some(0.125)]));
    Ok(values![query, key, value, mask, 0.0, causal, scale, grouped])
}

/// For `_attention`. The size goes to the keys, the queries, both, or the features, since a kernel
/// has tiles along each.
pub(super) fn forward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let long = s.shape(2..=2).into_iter().max().unwrap_or(1);
    let [mut queries, mut keys, mut depth, mut width] = [(); 4].map(|()| s.int(1..=5));
    let [mut batch, mut groups, mut sharers] = [2, 3, 3].map(|most| s.int(1..=most));
    match s.int(0..=4) {
        0 => keys = long,
        1 => queries = long,
        2 => [depth, width] = [long, s.pick(&[long, long / 2 + 1])].map(|n| n.min(MOST_FEATURES)),
        _ => [queries, keys] = [(); 2].map(|()| long.min(LONGEST_SQUARE) + s.pick(&[0, 0, 3])),
    }
    // Every score costs the oracle dearly, so long sequences have few heads.
    if queries * keys > 1000 {
        [batch, groups, sharers] = [1, 1, if queries * keys > 5000 { 1 } else { sharers }];
    }
    let scores = [batch, groups * sharers, queries, keys];
    let query = s.tensor_in(&[batch, scores[1], queries, depth], -2.0..2.0)?;
    let key = s.tensor_in(&[batch, groups, keys, depth], -2.0..2.0)?;
    let value = s.tensor_in(&[batch, groups, keys, width], -8.0..8.0)?;
    let (mask, causal) = (s.maybe(|s| mask(s, scores))?, s.flag());
    let dropout_p = s.pick(&[0.0, 0.0, 0.0, 0.0, 0.0, 0.1, 0.5, 0.5, 1.0]);
    let scale = s.pick(&[1.0, 1.0, 2.5, -0.75]) / (depth as f64).sqrt();
    let [seed, call] = [(); 2].map(|()| s.int(i64::MIN..=i64::MAX));
    Ok(values![query, key, value, mask, dropout_p, causal, scale, seed, call])
}

/// A mask that hides scattered keys, or the first of each row, or every key from some queries.
fn mask(s: &mut Sampler<'_>, scores: [i64; 4]) -> Result<Tensor> {
    let shape = scores.map(|extent| s.pick(&[extent, extent, 1]));
    let (dtype, keys) = (s.pick(&[DType::Bool, DType::F32, s.dtype]), shape[3]);
    let (mut columns, mut padding) = ((0..keys).cycle(), 0);
    s.filled(&shape, dtype, |s| {
        let column = columns.next().unwrap_or(0);
        if column == 0 {
            let some = s.int(0..=keys - 1);
            padding = s.pick(&[0, 0, 0, some, some, keys]);
        }
        match (column >= padding && s.int(0..=7) > 0, dtype) {
            (seen, DType::Bool) => seen.into(),
            (true, _) => s.real(-4.0..4.0).into(),
            (false, _) => f64::NEG_INFINITY.into(),
        }
    })
}

/// For `_attention_backward`, whose results follow from any output and any log-sum-exp.
pub(super) fn backward(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let leading = forward(s)?;
    let tensors: Vec<&Tensor> = leading.iter().flat_map(Value::tensors).collect();
    let (rows, value) = (&tensors[0].shape()[..3], tensors[2].shape());
    let (shape, least) = ([rows, &value[3..]].concat(), (value[2] as f64).ln() + 2.0);
    let (output, grad) = (s.tensor_in(&shape, -4.0..4.0)?, s.tensor_in(&shape, -2.0..2.0)?);
    let logsumexp = s.tensor_of(rows, s.dtype.loads_as().dtype(), least..least + 2.0)?;
    let mut wanted = [(); 4].map(|()| s.int(0..=4) > 0);
    wanted[3] &= s.flag() && tensors.get(3).is_some_and(|mask| mask.dtype().is_float());
    Ok([leading, values![output, logsumexp, grad, wanted]].concat())
}
