//! Both passes of attention as products and programs, a block of queries at a time.
//!
//! A block holds whole rows of scores, so its softmax is one row program. The operands of every
//! product keep their dtype, which keeps half types on the matrix units. Tensors have the five
//! dimensions of [`products`](super::products).

use opdock_base::layout::Dims;
use opdock_plugin::Reduction;

use super::super::blocks::{Block, blocks, divide_up, scratch};
use super::super::wide;
use super::passes::Attention;
use super::products::{Target, factor, matrices, multiply, transposed, wide_products};
use crate::ops::definitions::random::dropout_factor;
use crate::ops::program::{Builder, Expr};
use crate::{DType, Result, Tensor};

/// The most queries in a block, which keeps the scratch linear in the length on any device.
const QUERIES: i64 = 512;
/// A causal block also computes the hidden half of its square on the diagonal, so it is shorter.
const CAUSAL_QUERIES: i64 = 256;

/// How one pass is cut.
struct Cut<'a> {
    attention: &'a Attention<'a>,
    groups: i64,
    sharers: i64,
    /// The bytes of scratch for each score.
    bytes: i64,
    /// The queries in a block.
    step: i64,
    /// The blocks along the queries.
    passes: i64,
}

/// The scores of some queries for all the keys that any of them sees.
struct Tile<'a> {
    cut: &'a Cut<'a>,
    /// Along the batch, the groups and the queries.
    block: Block,
    keys: i64,
}

impl Attention<'_> {
    /// Fills in the two results.
    pub(super) fn forward(&self, output: &Tensor, logsumexp: &Tensor) -> Result<()> {
        if self.scores.contains(&0) {
            return output.zero_().and_then(|()| logsumexp.zero_());
        }
        let cut = Cut::new(self, 1);
        let [query, key, value] = cut.factors()?;
        let output = Target::new(cut.by_query(output)?, output.dtype(), cut.passes)?;
        let logsumexp = cut.by_query(&logsumexp.unsqueeze(3)?)?;
        for tile in cut.tiles() {
            let (p, products) = (Builder::new(query.device()), tile.products(&query, &key)?);
            let score = tile.score(&p, &products)?;
            // A query that sees no key gets weights and a logarithm of zero.
            let greatest = score.over_row(Reduction::Max);
            let shift = greatest.eq(f64::NEG_INFINITY).select(0, greatest);
            let power = (score - shift).exp();
            let total = power.over_row(Reduction::Sum);
            let total = total.eq(0).select(1, total);
            let (weight, weights) = (power * (1.0 / total), tile.narrowed(&products)?);
            let kept = tile.dropout(&p)?.map_or(weight, |factor| weight * factor);
            let logarithms = tile.of_queries(&logsumexp)?;
            p.store_rows(&[4], &[(kept, &weights), (shift + total.log(), &logarithms)])?;
            let values = matrices(&tile.of_keys(&value)?)?;
            multiply(&matrices(&weights)?, &values, &tile.of_queries(&output.sums)?, false)?;
        }
        output.finish()
    }

    /// Fills in those that are given of the gradients of the query, key, value and mask.
    pub(super) fn backward(
        &self,
        output: &Tensor,
        logsumexp: &Tensor,
        grad: &Tensor,
        grads: &[Option<Tensor>; 4],
    ) -> Result<()> {
        let ([.., queries, keys], device) = (self.scores, grad.device());
        if self.scores.contains(&0) {
            return grads.iter().flatten().try_for_each(Tensor::zero_);
        }
        let cut = Cut::new(self, 2);
        let [query, key, value] = cut.factors()?;
        let (grad, logsumexp) = (cut.by_query(grad)?, cut.by_query(&logsumexp.unsqueeze(3)?)?);
        // The mean of the weights' gradients under the weights, without a pass over either.
        let p = Builder::new(device);
        let term = p.load(&grad) * p.load(&cut.by_query(output)?);
        let means = p.reduce(Reduction::Sum, term, &[4], true, wide(output))?;
        let grad = factor(grad, cut.passes)?;

        let [grad_query, grad_key, grad_value, grad_mask] = grads.each_ref().map(Option::as_ref);
        let (summed, has_unseen) = (
            if cut.passes > 1 { wide(output) } else { output.dtype() },
            self.causal && keys > queries,
        );
        let target = |result: Tensor, dtype, zeroed: bool| {
            let target = Target::new(result, dtype, cut.passes)?;
            if zeroed { target.sums.zero_().map(|()| target) } else { Ok(target) }
        };
        let by_key = |grad: &Tensor| target(grad.unsqueeze(3)?, summed, has_unseen);
        let targets = [
            grad_query.map(|grad| target(cut.by_query(grad)?, grad.dtype(), false)).transpose()?,
            grad_key.map(by_key).transpose()?,
            grad_value.map(by_key).transpose()?,
            grad_mask.map(|grad| target(cut.by_query(grad)?, wide(output), true)).transpose()?,
        ];
        let [grad_query, grad_key, grad_value, grad_mask] =
            targets.each_ref().map(|target| target.as_ref().map(|target| &target.sums));

        for tile in cut.tiles() {
            let (p, products) = (Builder::new(device), tile.products(&query, &key)?);
            let grad_products = tile.products(&grad, &value)?;
            let [logarithm, mean] = [tile.of_queries(&logsumexp)?, tile.of_queries(&means)?];
            let weight = (tile.score(&p, &products)? - p.load(&logarithm)).exp();
            let factor = tile.dropout(&p)?;
            let [kept, grad_weight] =
                [weight, p.load(&grad_products)].map(|x| factor.map_or(x, |factor| x * factor));
            let grad_score = weight * (grad_weight - p.load(&mean));
            if let Some(sums) = grad_mask {
                let part = tile.of_mask(sums)?;
                let shared: Dims = (0..5).filter(|&dim| part.shape()[dim as usize] == 1).collect();
                part.add_(&p.reduce(Reduction::Sum, grad_score, &shared, true, part.dtype())?)?;
            }
            let (weights, grad_scores) =
                (tile.narrowed(&products)?, tile.narrowed(&grad_products)?);
            p.store(&[(kept, &weights), (grad_score * self.scale, &grad_scores)])?;
            if let Some(sums) = grad_query {
                let keys = matrices(&tile.of_keys(&key)?)?;
                multiply(&matrices(&grad_scores)?, &keys, &tile.of_queries(sums)?, false)?;
            }
            // The last queries come first, and see every key that any does.
            let adds = tile.block.0[2].end < queries;
            for (sums, by_score, by_query) in
                [(grad_key, &grad_scores, &query), (grad_value, &weights, &grad)]
            {
                let Some(sums) = sums else { continue };
                let rows = matrices(&tile.of_queries(by_query)?)?;
                multiply(&transposed(by_score)?, &rows, &tile.of_keys(sums)?, adds)?;
            }
        }
        targets.into_iter().flatten().try_for_each(Target::finish)
    }
}

impl<'a> Cut<'a> {
    /// For a pass that holds that many matrices of scores at once, each wide and perhaps narrowed.
    fn new(attention: &'a Attention<'a>, matrices: i64) -> Self {
        let Attention { query, key, scores: [_, heads, queries, keys], causal, .. } = *attention;
        let (groups, most) = (key.shape()[1], if causal { CAUSAL_QUERIES } else { QUERIES });
        let narrowed = if query.dtype().is_narrow() { query.dtype().size() } else { 0 };
        let (sharers, bytes) = (heads / groups, matrices * (wide(query).size() + narrowed) as i64);
        let fitting = scratch(query.device()) * 4 / bytes / sharers / keys;
        let step = divide_up(queries, divide_up(queries, fitting.clamp(1, most)));
        Self { attention, groups, sharers, bytes, step, passes: divide_up(queries, step) }
    }

    /// A view of `[batch, heads, queries, columns]`, whose heads may be one that broadcasts.
    fn by_query(&self, tensor: &Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        let [groups, sharers] = if shape[1] == 1 { [1, 1] } else { [self.groups, self.sharers] };
        tensor.view(&[shape[0], groups, sharers, shape[2], shape[3]])?.transpose(2, 3)
    }

    /// The query, the key and the value.
    fn factors(&self) -> Result<[Tensor; 3]> {
        let Attention { query, key, value, .. } = self.attention;
        let [query, key, value] = [self.by_query(query)?, key.unsqueeze(3)?, value.unsqueeze(3)?]
            .map(|tensor| factor(tensor, self.passes));
        Ok([query?, key?, value?])
    }

    /// From the last queries to the first, without the keys that causality hides from a whole tile.
    fn tiles(&self) -> impl Iterator<Item = Tile<'_>> {
        let Attention { query, scores: [batch, _, queries, keys], causal, .. } = *self.attention;
        (0..self.passes).rev().flat_map(move |pass| {
            let rows = pass * self.step..queries.min((pass + 1) * self.step);
            let keys = if causal { keys.min(rows.end) } else { keys };
            let cost = (self.step * self.sharers * keys).saturating_mul(self.bytes) / 4;
            blocks(query.device(), &[batch, self.groups], cost).map(move |mut block| {
                block.0.push(rows.clone());
                Tile { cut: self, block, keys }
            })
        })
    }
}

impl Tile<'_> {
    fn shape(&self) -> Dims {
        self.block.shape().into_iter().chain([self.cut.sharers, self.keys]).collect()
    }

    fn of_queries(&self, tensor: &Tensor) -> Result<Tensor> {
        self.block.of(tensor, 0..3)
    }

    fn of_keys(&self, tensor: &Tensor) -> Result<Tensor> {
        self.block.of(tensor, 0..2)?.narrow(2, 0, self.keys)
    }

    /// Its part of a tensor that broadcasts to the scores.
    fn of_mask(&self, tensor: &Tensor) -> Result<Tensor> {
        let ranges = (0..).zip(self.block.0.iter().cloned()).chain([(4, 0..self.keys)]);
        let mut own = ranges.filter(|&(dim, _)| tensor.shape()[dim as usize] > 1);
        own.try_fold(tensor.clone(), |part, (dim, range)| {
            part.narrow(dim, range.start, range.end - range.start)
        })
    }

    /// The wide dot products of its queries' rows of one tensor with its keys' rows of another.
    fn products(&self, by_query: &Tensor, by_key: &Tensor) -> Result<Tensor> {
        let (rows, columns) = (self.of_queries(by_query)?, self.of_keys(by_key)?);
        wide_products(&matrices(&rows)?, &transposed(&columns)?, &self.shape())
    }

    /// Room in the operands' dtype for what a program makes of `products`: in place, if possible.
    fn narrowed(&self, products: &Tensor) -> Result<Tensor> {
        match self.cut.attention.query.dtype() {
            dtype if dtype == products.dtype() => Ok(products.clone()),
            dtype => Tensor::empty(products.device(), products.shape(), dtype),
        }
    }

    fn score<'p>(&self, p: &'p Builder, products: &Tensor) -> Result<Expr<'p>> {
        let Attention { mask, causal, scale, .. } = *self.cut.attention;
        let mut score = p.load(products) * scale;
        if let Some(mask) = mask {
            let term = p.load(&self.of_mask(&self.cut.by_query(mask)?)?);
            score = score
                + match mask.dtype() {
                    DType::Bool => term.select(score.like(0), f64::NEG_INFINITY),
                    _ => term.cast(score.ty()),
                };
        }
        if causal {
            let ahead = p.position(&self.shape()[2..], &[-1, 0, 1], -self.block.0[2].start);
            score = ahead.gt(0).select(f64::NEG_INFINITY, score);
        }
        Ok(score)
    }

    /// What dropout multiplies each weight by. A weight's place among all decides, and no tile.
    fn dropout<'p>(&self, p: &'p Builder) -> Result<Option<Expr<'p>>> {
        let Attention { query, dropout_p, stream, scores: [_, heads, queries, keys], .. } =
            *self.cut.attention;
        if dropout_p == 0.0 {
            return Ok(None);
        }
        let head = queries * keys;
        let strides = [heads * head, self.cut.sharers * head, keys, head, 1];
        let first = self.block.0.iter().zip(strides).map(|(range, stride)| range.start * stride);
        let index = p.position(&self.shape(), &strides, first.sum());
        Ok(Some(dropout_factor(index, stream, dropout_p, query.dtype().loads_as())?.0))
    }
}
