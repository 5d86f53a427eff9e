//! Scaled dot-product attention, a block of queries at a time, so that the scores of a long
//! sequence never exist all at once.

use opdock_base::layout::{Dims, Layout, broadcast};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};
use opdock_plugin::{DType, Reduction};

use super::blocks::{Block, blocks};
use super::wide;
use crate::ops::batching::leading;
use crate::ops::definitions::core::matmul;
use crate::ops::definitions::random::dropout_factor;
use crate::ops::device::RandomStream;
use crate::ops::program::Builder;
use crate::ops::sample::values;
use crate::ops::value::read;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table};
use crate::{MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
            plan,
            sample,
            Bound::Sums,
        )
        .means("Computes attention: softmax(scale * query @ key.T + attn_mask) @ value.")
        .batched(&[leading::broadcast])
        .random_when(|values| read(values, 4).is_ok_and(|dropout_p: f64| dropout_p > 0.0));
}

/// The operands have one batch shape. A *group* is the heads of queries that share their keys.
struct Attention {
    /// `[batch..., group, queries, depth]`.
    query: Tensor,
    /// `[batch..., keys, depth]`.
    key: Tensor,
    /// `[batch..., keys, width]`.
    value: Tensor,
    /// `[batch..., group, queries, keys]`, as the scores are.
    mask: Option<Tensor>,
    scores: Layout,
    scale: f64,
    causal: bool,
    dropout: Option<(f64, RandomStream)>,
}

fn batch(tensor: &Tensor) -> &[i64] {
    &tensor.shape()[..tensor.rank() - 2]
}

/// The batch shape that `tensor` stands for, once each of its heads is repeated to match `query`.
fn repeated_batch(tensor: &Tensor, name: &str, query: &Tensor) -> Result<Dims> {
    let (Some((&own, outer)), Some(&heads)) = (batch(tensor).split_last(), batch(query).last())
    else {
        return Err(invalid!(
            "enable_gqa needs heads in query ({query:?}) and {name} ({tensor:?})"
        ));
    };
    ensure!(
        own == heads || (own > 0 && heads % own == 0),
        "the heads of {name} ({tensor:?}) do not divide those of query ({query:?})"
    );
    Ok([outer, &[heads]].concat().into())
}

fn plan(args: Args<'_>) -> Result<Plan<'_>> {
    let (query, key, value, mask): (&Tensor, &Tensor, &Tensor, Option<&Tensor>) = args.unpack()?;
    let (dropout_p, causal, scale, grouped): (f64, bool, Option<f64>, bool) =
        args.skip(4).unpack()?;
    let dtype = query.dtype();
    DTypes::FLOATS.check(dtype, "query")?;
    let mut heads = Dims::new();
    for (name, tensor) in [("query", query), ("key", key), ("value", value)] {
        ensure!(
            tensor.rank() >= 2 && tensor.dtype() == dtype,
            "{name} ({tensor:?}) must be {dtype}, of rank 2 or more"
        );
        let repeats = grouped && name != "query";
        let own = if repeats { repeated_batch(tensor, name, query)? } else { batch(tensor).into() };
        heads = broadcast(&heads, &own)?;
    }
    let (queries, keys, depth) = (query.size(-2)?, key.size(-2)?, query.size(-1)?);
    ensure!(key.size(-1)? == depth, "key ({key:?}) must be as deep as query ({query:?})");
    ensure!(value.size(-2)? == keys, "value ({value:?}) must have a row for each of key ({key:?})");
    ensure!((0.0..=1.0).contains(&dropout_p), "dropout_p is {dropout_p}, but must be from 0 to 1");
    let scores = [&heads[..], &[queries, keys]].concat();
    if let Some(mask) = mask {
        ensure!(!causal, "attn_mask and is_causal exclude each other");
        DTypes::of(&[DType::Bool, DType::F32, dtype]).check(mask.dtype(), "attn_mask")?;
        ensure!(
            mask.layout().expand(&scores).is_ok(),
            "attn_mask ({mask:?}) does not broadcast to the scores {scores:?}"
        );
    }
    let shape = [&heads[..], &[queries, value.size(-1)?]].concat();
    let layout =
        match shape == query.shape() && dropout_p == 0.0 && is_fused(query, key, value, mask) {
            true => query.layout().like(MemoryFormat::Preserve)?,
            false => Layout::contiguous(&shape)?,
        };
    Ok(Plan::new([OutputMeta::Tensor { layout: layout.clone(), dtype }], move || {
        if keys == 0 {
            return Tensor::zeros(args.device, &shape, dtype);
        }
        let (mut batch, mut group) = (heads.clone(), 1);
        if let Some(last) = batch.last_mut() {
            // Heads that broadcast are a group too. Keys and values that differ have to be repeated.
            let shared = [key.size(-3), value.size(-3)].map(|heads| heads.unwrap_or(1));
            let kept = if shared[0] == shared[1] { shared[0] } else { *last };
            (group, *last) = (*last / kept, kept);
        }
        let in_groups = |tensor: &Tensor, columns: i64| {
            let expanded = tensor.expand(&[&heads[..], &[queries, columns]].concat())?;
            expanded.view(&[&batch[..], &[group, queries, columns]].concat())
        };
        let attention = Attention {
            query: in_groups(query, depth)?,
            key: with_batch(key, &batch)?,
            value: with_batch(value, &batch)?,
            mask: mask.map(|mask| in_groups(mask, keys)).transpose()?,
            scores: Layout::contiguous(&[&batch[..], &[group, queries, keys]].concat())?,
            scale: scale.unwrap_or((depth.max(1) as f64).sqrt().recip()),
            causal,
            dropout: (dropout_p > 0.0).then_some((dropout_p, args.stream)),
        };
        let output = Tensor::allocate(args.device, layout, dtype)?;
        attention.run(&in_groups(&output, value.size(-1)?)?).map(|()| output)
    }))
}

/// Whether ATen's fused kernel takes these operands. Its result is laid out as the queries are.
fn is_fused(query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<&Tensor>) -> bool {
    let rank = query.rank();
    let suits = |tensor: &Tensor| {
        tensor.rank() == rank
            && tensor.shape()[0] == query.shape()[0]
            && tensor.strides()[rank - 1] == 1
    };
    matches!(rank, 3 | 4)
        && [query, key, value].into_iter().all(suits)
        && mask.is_none_or(|mask| mask.rank() == 2 || mask.rank() == rank)
}

/// Keys or values with that batch shape: broadcast, or with each head repeated.
fn with_batch(tensor: &Tensor, shape: &[i64]) -> Result<Tensor> {
    let matrix = &tensor.shape()[tensor.rank() - 2..];
    match (shape.split_last(), batch(tensor).last()) {
        (Some((&heads, outer)), Some(&own)) => {
            let repeated =
                tensor.unsqueeze(-3)?.expand(&[outer, &[own, heads / own], matrix].concat())?;
            repeated.reshape(&[shape, matrix].concat())
        }
        _ => tensor.expand(&[shape, matrix].concat()),
    }
}

impl Attention {
    fn run(&self, output: &Tensor) -> Result<()> {
        let (rows, keys) = (&self.query.shape()[..self.query.rank() - 1], self.key.size(-2)?);
        let (width, sharing) =
            (self.value.size(-1)?, rows[rows.len() - 2..].iter().product::<i64>());
        // Keys and values are copied if they are narrow or strided, which counts with few queries.
        let features = self.query.size(-1)? + width;
        let cost = (keys.saturating_mul(features) / sharing).saturating_add(keys + features);
        blocks(output.device(), rows, cost)
            .try_for_each(|block| self.attend(&block, &block.of(output, 0..)?))
    }

    fn attend(&self, block: &Block, output: &Tensor) -> Result<()> {
        let (p, wide) = (Builder::new(output.device()), wide(output));
        let (rows, batch_rank) = (&output.shape()[..output.rank() - 1], self.key.rank() as i64 - 2);
        let (queries, keys) = (&block.0[rows.len() - 1], self.key.size(-2)?);
        let visible = if self.causal { keys.min(queries.end) } else { keys };
        let shape = [rows, &[visible]].concat();
        let matrices = |tensor: &Tensor| {
            let (batch, rest) = tensor.shape().split_at(batch_rank as usize);
            let (columns, rows) = (rest[rest.len() - 1], rest[..rest.len() - 1].iter().product());
            tensor.to_dtype(wide)?.reshape(&[batch.iter().product(), rows, columns])
        };
        let seen = |tensor| matrices(&block.of(tensor, 0..batch_rank)?.narrow(-2, 0, visible)?);

        let query = matrices(&block.of(&self.query, 0..)?)?;
        let products = matmul(&query, &seen(&self.key)?.transpose(1, 2)?)?.view(&shape)?;
        let mut score = p.load(&products) * self.scale;
        if let Some(mask) = &self.mask {
            let (flags, mask) = (mask.dtype() == DType::Bool, p.load(&block.of(mask, 0..)?));
            score =
                score + if flags { mask.select(score.like(0), f64::NEG_INFINITY) } else { mask };
        } else if self.causal {
            let ahead = p.position(&shape[shape.len() - 2..], &[-1, 1], -queries.start);
            score = ahead.gt(0).select(f64::NEG_INFINITY, score);
        }
        let greatest = p.load(&p.reduce(Reduction::Max, score, &[-1], true, wide)?);
        // A query that sees no key has weights of zero, and so a result of zero.
        let weight = (score - greatest.eq(f64::NEG_INFINITY).select(0, greatest)).exp();
        p.store(&[(weight, &products)])?;
        let total = p.load(&p.reduce(Reduction::Sum, p.load(&products), &[-1], true, wide)?);
        if let Some((dropout_p, stream)) = self.dropout {
            let strides = self.scores.strides();
            let first = block.0.iter().zip(strides).map(|(range, stride)| range.start * stride);
            let index = p.position(&shape, strides, first.sum());
            let (factor, _) = dropout_factor(index, stream, dropout_p, wide.loads_as())?;
            p.store(&[(p.load(&products) * factor, &products)])?;
        }
        let sums = matmul(&matrices(&products)?, &seen(&self.value)?)?.view(output.shape())?;
        p.store(&[(p.load(&sums) / total.eq(0).select(1, total), output)])
    }
}

fn sample(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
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
