//! `_attention` and `_attention_backward`, which the header specifies. They take their random
//! stream as arguments, so both passes drop the same weights, and no mask has to be kept.

use opdock_base::layout::{Layout, count};
use opdock_base::promote::DTypes;
use opdock_base::{ensure, invalid};

use super::super::{check_operand, wide};
use super::samples;
use crate::ops::device::RandomStream;
use crate::ops::{Args, Bound, OutputMeta, Plan, Table};
use crate::{DType, MemoryFormat, Result, Tensor};

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, bool is_causal, float scale, int seed, int call) -> (Tensor output, Tensor logsumexp)",
            plan_forward,
            samples::forward,
            Bound::RoundedFactors,
        )
        .means(
            "Computes attention on [batch, heads, length, features], with the dropout that seed \
             and call decide. It also gives the log-sum-exp of each query's scores.",
        );
    table.define(
        "_attention_backward(Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, bool is_causal, float scale, int seed, int call, Tensor output, Tensor logsumexp, Tensor grad_output, bool[4] output_mask) -> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_mask)",
        plan_backward,
        samples::backward,
        Bound::RoundedFactors,
    );
}

/// The arguments that both passes begin with, validated.
pub(super) struct Attention<'a> {
    pub(super) query: &'a Tensor,
    pub(super) key: &'a Tensor,
    pub(super) value: &'a Tensor,
    pub(super) mask: Option<&'a Tensor>,
    pub(super) dropout_p: f64,
    pub(super) causal: bool,
    pub(super) scale: f64,
    pub(super) stream: RandomStream,
    /// `[batch, heads, queries, keys]`.
    pub(super) scores: [i64; 4],
}

impl<'a> Attention<'a> {
    fn new(args: Args<'a>) -> Result<Self> {
        let (query, key, value, mask): (&Tensor, &Tensor, &Tensor, Option<&Tensor>) =
            args.unpack()?;
        let (dropout_p, causal, scale, seed, call): (f64, bool, f64, i64, i64) =
            args.skip(4).unpack()?;
        let extents = |tensor: &Tensor, name: &str| {
            <[i64; 4]>::try_from(tensor.shape())
                .map_err(|_| invalid!("{name} ({tensor:?}) must have rank 4"))
        };
        let [batch, heads, queries, depth] = extents(query, "query")?;
        let ([_, groups, keys, _], [.., width]) = (extents(key, "key")?, extents(value, "value")?);
        DTypes::FLOATS.check(query.dtype(), "query")?;
        check_operand(key, "key", &[batch, groups, keys, depth], query.dtype())?;
        check_operand(value, "value", &[batch, groups, keys, width], query.dtype())?;
        ensure!(
            groups == heads || (groups > 0 && heads % groups == 0),
            "the heads of key ({key:?}) do not divide those of query ({query:?})"
        );
        mask.map(|mask| extents(mask, "mask")).transpose()?;
        let scores = [batch, heads, queries, keys];
        check_rows([query, key, value], mask, &scores, dropout_p)?;
        let stream = RandomStream { seed: seed as u64, index: call as u64 };
        Ok(Self { query, key, value, mask, dropout_p, causal, scale, stream, scores })
    }

    fn output_shape(&self) -> [i64; 4] {
        let [batch, heads, queries, _] = self.scores;
        [batch, heads, queries, self.value.shape()[3]]
    }
}

/// Checks what does not depend on the form of the batch.
pub(super) fn check_rows(
    [query, key, value]: [&Tensor; 3],
    mask: Option<&Tensor>,
    scores: &[i64],
    dropout_p: f64,
) -> Result<()> {
    ensure!(key.size(-1)? == query.size(-1)?, "key ({key:?}) must be as deep as query ({query:?})");
    ensure!(
        value.size(-2)? == key.size(-2)?,
        "value ({value:?}) must have a row for each of key ({key:?})"
    );
    ensure!((0.0..=1.0).contains(&dropout_p), "dropout_p is {dropout_p}, but must be from 0 to 1");
    count(scores)?;
    if let Some(mask) = mask {
        DTypes::of(&[DType::Bool, DType::F32, query.dtype()]).check(mask.dtype(), "the mask")?;
        ensure!(
            mask.layout().expand(scores).is_ok(),
            "the mask ({mask:?}) does not broadcast to the scores {scores:?}"
        );
    }
    Ok(())
}

/// The output lies as the queries do if ATen's fused kernel takes the call, and else contiguously.
pub(super) fn output_layout(
    operands @ [query, ..]: [&Tensor; 3],
    mask: Option<&Tensor>,
    dropout_p: f64,
    shape: &[i64],
) -> Result<Layout> {
    let rank = query.rank();
    let suits = |tensor: &Tensor| {
        tensor.rank() == rank
            && tensor.shape()[0] == query.shape()[0]
            && tensor.strides()[rank - 1] == 1
    };
    let is_fused = matches!(rank, 3 | 4)
        && shape == query.shape()
        && dropout_p == 0.0
        && operands.into_iter().all(suits)
        && mask.is_none_or(|mask| mask.rank() == 2 || mask.rank() == rank);
    if is_fused { query.layout().like(MemoryFormat::Preserve) } else { Layout::contiguous(shape) }
}

fn plan_forward(args: Args<'_>) -> Result<Plan<'_>> {
    let attention @ Attention { query, key, value, mask, dropout_p, scores, .. } =
        Attention::new(args)?;
    let layout = output_layout([query, key, value], mask, dropout_p, &attention.output_shape())?;
    let metas = [
        OutputMeta::Tensor { layout: layout.clone(), dtype: query.dtype() },
        OutputMeta::new(&scores[..3], wide(query))?,
    ];
    Ok(Plan::new(metas, move || {
        let output = Tensor::allocate(args.device, layout, query.dtype())?;
        let logsumexp = Tensor::empty(args.device, &scores[..3], wide(query))?;
        attention.forward(&output, &logsumexp).map(|()| (output, logsumexp))
    }))
}

fn plan_backward(args: Args<'_>) -> Result<Plan<'_>> {
    let attention @ Attention { query, key, value, mask, scores, .. } = Attention::new(args)?;
    let (output, logsumexp, grad, wanted): (&Tensor, &Tensor, &Tensor, Vec<bool>) =
        args.skip(9).unpack()?;
    check_operand(output, "output", &attention.output_shape(), query.dtype())?;
    check_operand(logsumexp, "logsumexp", &scores[..3], wide(query))?;
    check_operand(grad, "grad_output", output.shape(), query.dtype())?;
    ensure!(wanted.len() == 4, "output_mask {wanted:?} must have four flags");
    ensure!(
        !wanted[3] || mask.is_some_and(|mask| mask.dtype().is_float()),
        "output_mask asks for the gradient of the mask, which only a float mask has"
    );
    let operands = [Some(query), Some(key), Some(value), mask];
    let operands: [_; 4] = std::array::from_fn(|at| operands[at].filter(|_| wanted[at]));
    let metas = operands.iter().map(|operand| {
        operand.map_or(Ok(OutputMeta::Absent), |like| OutputMeta::like(like, like.dtype()))
    });
    Ok(Plan::new(metas.collect::<Result<Vec<_>>>()?, move || {
        let new = |like: &Tensor| like.empty_like(like.dtype(), MemoryFormat::Preserve);
        let [query, key, value, mask] = operands.map(|operand| operand.map(new).transpose());
        let grads = [query?, key?, value?, mask?];
        attention.backward(output, logsumexp, grad, &grads)?;
        let [query, key, value, mask] = grads;
        Ok((query, key, value, mask))
    }))
}
