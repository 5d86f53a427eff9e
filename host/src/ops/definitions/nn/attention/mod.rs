//! Scaled dot-product attention, in memory linear in the length.
//!
//! ATen's operator takes any ranks, broadcasts, and draws its own random numbers. This file brings
//! it to the one form of [`passes`], which a driver can claim, and which [`blocked`] computes.

mod blocked;
mod passes;
mod products;
mod samples;

use opdock_base::layout::{Dims, broadcast};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use crate::ops::batching::leading;
use crate::ops::value::read;
use crate::ops::{Args, Bound, OutputMeta, Plan, Table, call};
use crate::{Result, Tensor};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
            plan,
            samples::any_form,
            Bound::RoundedFactors,
        )
        .means("Computes attention: softmax(scale * query @ key.T + attn_mask) @ value.")
        .batched(&[leading::broadcast])
        .random_when(|values| read(values, 4).is_ok_and(|dropout_p: f64| dropout_p > 0.0));
    passes::define(table);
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
    let scores = [&heads[..], &[queries, keys]].concat();
    ensure!(mask.is_none() || !causal, "attn_mask and is_causal exclude each other");
    passes::check_rows([query, key, value], mask, &scores, dropout_p)?;
    let shape = [&heads[..], &[queries, value.size(-1)?]].concat();
    let layout = passes::output_layout([query, key, value], mask, dropout_p, &shape)?;
    Ok(Plan::new([OutputMeta::Tensor { layout, dtype }], move || {
        let (outer, heads) =
            heads.split_last().map_or((&[][..], 1), |(&last, outer)| (outer, last));
        // Heads that broadcast are a group too. Keys and values that differ have to be repeated.
        let shared = [key, value].map(|tensor| tensor.size(-3).unwrap_or(1));
        let groups = if shared[0] == shared[1] { shared[0] } else { heads };
        let mask = mask.map(|mask| {
            let mask = mask.padded_to(3)?;
            // A mask that the whole batch shares stays one mask.
            let is_shared = mask.shape()[..mask.rank() - 3].iter().all(|&extent| extent == 1);
            let ones = Dims::from_elem(1, outer.len());
            with_heads(&mask, if is_shared { &ones } else { outer }, mask.size(-3)?)
        });
        let (output, _): (Tensor, Tensor) = call!(
            "_attention",
            &with_heads(query, outer, heads)?,
            with_heads(key, outer, groups)?,
            with_heads(value, outer, groups)?,
            mask.transpose()?,
            dropout_p,
            causal,
            scale.unwrap_or((depth.max(1) as f64).sqrt().recip()),
            args.stream.seed as i64,
            args.stream.index as i64,
        )?;
        output.view(&shape)
    }))
}

/// The operand as `[batch, heads, rows, columns]`: broadcast to `outer`, which becomes the one
/// batch dimension, and with each of its own heads repeated.
fn with_heads(tensor: &Tensor, outer: &[i64], heads: i64) -> Result<Tensor> {
    let (own, matrix) = (tensor.size(-3).unwrap_or(1), &tensor.shape()[tensor.rank() - 2..]);
    let shape = [outer.iter().product(), heads, matrix[0], matrix[1]];
    if tensor.shape() == shape {
        return Ok(tensor.clone());
    }
    tensor.unsqueeze(-3)?.expand(&[outer, &[own, heads / own], matrix].concat())?.reshape(&shape)
}
