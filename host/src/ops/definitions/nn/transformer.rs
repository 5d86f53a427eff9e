//! The whole layers that PyTorch's attention modules call in inference. Sequences are `[B, L, E]`.

use opdock_base::ensure;
use opdock_base::layout::Dims;
use opdock_base::promote::DTypes;
use opdock_plugin::DType;

use super::check_operand;
use crate::ops::batching::defined;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call};
use crate::{Result, Tensor, Value};

/// The `mask_type` of a mask `[B, L]`, which hides keys from all queries.
const PADDING_MASK: i64 = 1;

pub(super) fn define(table: &mut Table) {
    table
        .define(
            "_native_multi_head_attention(Tensor query, Tensor key, Tensor value, int embed_dim, int num_head, Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, Tensor? mask=None, bool need_weights=True, bool average_attn_weights=True, int? mask_type=None) -> (Tensor, Tensor)",
            plan_attention,
            sample_attention,
            Bound::RoundedFactors,
        )
        .means("Projects query, key and value, attends in each head to the keys that mask does not hide, and projects the result.")
        .batched(&[defined]);
    table
        .define(
            "_transformer_encoder_layer_fwd(Tensor src, int embed_dim, int num_heads, Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, bool use_gelu, bool norm_first, float eps, Tensor norm_weight_1, Tensor norm_bias_1, Tensor norm_weight_2, Tensor norm_bias_2, Tensor ffn_weight_1, Tensor ffn_bias_1, Tensor ffn_weight_2, Tensor ffn_bias_2, Tensor? mask=None, int? mask_type=None) -> Tensor",
            plan_encoder,
            sample_encoder,
            Bound::RoundedFactors,
        )
        .means("Applies self-attention and then a feed-forward network, each with a residual connection and a layer norm.")
        .batched(&[defined]);
}

type Affine<'a> = (&'a Tensor, &'a Tensor);

/// The weight and the bias that `args` start with. The bias has an element for each row.
fn affine<'a>(args: Args<'a>, name: &str, shape: &[i64], dtype: DType) -> Result<Affine<'a>> {
    let (weight, bias) = args.unpack()?;
    check_operand(weight, &name.replace('*', "weight"), shape, dtype)?;
    check_operand(bias, &name.replace('*', "bias"), &shape[..1], dtype).map(|()| (weight, bias))
}

struct Attention<'a> {
    /// `[B, heads, L, L]`.
    scores: [i64; 4],
    qkv: Affine<'a>,
    projection: Affine<'a>,
    /// It broadcasts to the scores, and hides those where it is not zero.
    mask: Option<Tensor>,
}

impl<'a> Attention<'a> {
    /// `args` start with `embed_dim`.
    fn new(
        input: &Tensor,
        args: Args<'a>,
        mask: Option<&Tensor>,
        kind: Option<i64>,
    ) -> Result<Self> {
        let ((width, heads), dtype): ((i64, i64), _) = (args.unpack()?, input.dtype());
        DTypes::FLOATS.check(dtype, "the input")?;
        ensure!(
            input.rank() == 3 && input.shape()[2] == width,
            "the input ({input:?}) must have rank 3, and end in embed_dim {width}"
        );
        ensure!(
            width > 0 && heads > 0 && width % heads == 0,
            "{heads} heads cannot share embed_dim {width}"
        );
        let scores = [input.shape()[0], heads, input.shape()[1], input.shape()[1]];
        let mask = match mask {
            Some(mask) if kind == Some(PADDING_MASK) && mask.rank() == 2 => {
                Some(mask.unsqueeze(1)?.unsqueeze(1)?)
            }
            _ => mask.cloned(),
        };
        if let Some(mask) = &mask {
            ensure!(
                mask.expand(&scores).is_ok(),
                "mask ({mask:?}) does not suit scores {scores:?}"
            );
        }
        let qkv = affine(args.skip(2), "qkv_*", &[width.saturating_mul(3), width], dtype)?;
        Ok(Self {
            scores,
            qkv,
            projection: affine(args.skip(4), "proj_*", &[width; 2], dtype)?,
            mask,
        })
    }

    /// The output, and the weights of each head if they are needed or come at no cost.
    fn apply(&self, inputs: [&Tensor; 3], need_weights: bool) -> Result<(Tensor, Option<Tensor>)> {
        let ([batch, heads, length, _], width) = (self.scores, inputs[0].shape()[2]);
        let project = |part: usize| {
            let rows = |tensor: &Tensor| tensor.narrow(0, part as i64 * width, width);
            let projected = inputs[part].linear(&rows(self.qkv.0)?, Some(&rows(self.qkv.1)?))?;
            projected.view(&[batch, length, heads, width / heads])?.transpose(1, 2)
        };
        let (query, key, value) = (project(0)?, project(1)?, project(2)?);
        let (mixed, weights): (Tensor, _) = if self.mask.is_none() && !need_weights {
            (call!("scaled_dot_product_attention", &query, key, value)?, None)
        } else {
            let scale = ((width / heads) as f64).sqrt().recip();
            let mut scores = query.mul(scale)?.matmul(&key.transpose(2, 3)?)?;
            if let Some(mask) = &self.mask {
                scores = scores.masked_fill(&mask.to_dtype(DType::Bool)?, f64::NEG_INFINITY)?;
            }
            let weights = scores.softmax(-1)?;
            (weights.matmul(&value)?, Some(weights))
        };
        let joined = mixed.transpose(1, 2)?.reshape(inputs[0].shape())?;
        Ok((joined.linear(self.projection.0, Some(self.projection.1))?, weights))
    }
}

fn plan_attention(args: Args<'_>) -> Result<Plan<'_>> {
    let (query, key, value): (&Tensor, &Tensor, &Tensor) = args.unpack()?;
    let (mask, need_weights, average, kind): (_, bool, bool, _) = args.skip(9).unpack()?;
    let (attention, dtype) = (Attention::new(query, args.skip(3), mask, kind)?, query.dtype());
    check_operand(key, "key", query.shape(), dtype)?;
    check_operand(value, "value", query.shape(), dtype)?;
    let mut shape = Dims::from_slice(&attention.scores);
    if average {
        shape.remove(1);
    }
    let weights = if need_weights { OutputMeta::new(&shape, dtype)? } else { OutputMeta::Absent };
    Ok(Plan::new([OutputMeta::new(query.shape(), dtype)?, weights], move || {
        Ok(match attention.apply([query, key, value], need_weights)? {
            (output, Some(each)) if need_weights && average => {
                (output, Some(each.mean(&[1], false)?))
            }
            results => results,
        })
    }))
}

fn plan_encoder(args: Args<'_>) -> Result<Plan<'_>> {
    let (input, width): (&Tensor, i64) = args.unpack()?;
    let (gelu, norm_first, eps): (bool, bool, f64) = args.skip(7).unpack()?;
    let ((mask, kind), (widening,)): (_, (&Tensor,)) =
        (args.skip(18).unpack()?, args.skip(14).unpack()?);
    let attention = Attention::new(input, args.skip(1), mask, kind)?;
    let (dtype, hidden) = (input.dtype(), widening.size(0)?);
    let first_norm = affine(args.skip(10), "norm_*_1", &[width], dtype)?;
    let second_norm = affine(args.skip(12), "norm_*_2", &[width], dtype)?;
    let widen = affine(args.skip(14), "ffn_*_1", &[hidden, width], dtype)?;
    let narrow = affine(args.skip(16), "ffn_*_2", &[width, hidden], dtype)?;
    Ok(Plan::new([OutputMeta::new(input.shape(), dtype)?], move || {
        let residual = |x: &Tensor, norm: Affine<'_>, block: &dyn Fn(&Tensor) -> Result<Tensor>| {
            let normalized = |x: &Tensor| x.layer_norm(&[width], Some(norm.0), Some(norm.1), eps);
            if norm_first {
                x.add(&block(&normalized(x)?)?)
            } else {
                normalized(&x.add(&block(x)?)?)
            }
        };
        let attended = residual(input, first_norm, &|x| Ok(attention.apply([x; 3], false)?.0))?;
        residual(&attended, second_norm, &|x| {
            let wide = x.linear(widen.0, Some(widen.1))?;
            if gelu { wide.gelu()? } else { wide.relu()? }.linear(narrow.0, Some(narrow.1))
        })
    }))
}

/// A weight of each shape, with its bias.
fn sample_affines(s: &mut Sampler<'_>, shapes: &[&[i64]]) -> Result<Vec<Value>> {
    let shapes = shapes.iter().flat_map(|&shape| [shape, &shape[..1]]);
    shapes.map(|shape| s.tensor_in(shape, -0.5..0.5).map(Value::from)).collect()
}

/// The input's shape, the arguments from `embed_dim` to `proj_bias`, and the mask with its type.
fn sample_layer(s: &mut Sampler<'_>) -> Result<([i64; 3], Vec<Value>, [Value; 2])> {
    let (batch, length, heads) = (s.int(1..=2), s.int(1..=s.size.isqrt()), s.int(1..=3));
    let (width, kind) = (heads * s.pick(&[4, 8]), s.int(0..=2));
    let shapes: [&[i64]; 3] = [&[length; 2], &[batch, length], &[batch, heads, length, length]];
    // The first key stays visible, so that no row of weights is NaN.
    let mut keys = (0..length).cycle();
    let mask = s.maybe(|s| {
        s.filled(shapes[kind as usize], DType::Bool, |s| {
            (keys.next() != Some(0) && s.flag()).into()
        })
    })?;
    let weights = sample_affines(s, &[&[3 * width, width], &[width; 2]])?;
    let kind = mask.is_some().then_some(kind);
    Ok((
        [batch, length, width],
        [values![width, heads], weights].concat(),
        [mask.into(), kind.into()],
    ))
}

fn sample_attention(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let (shape, layer, [mask, kind]) = sample_layer(s)?;
    let [query, key, value] = [(); 3].map(|()| s.tensor_in(&shape, -1.0..1.0));
    Ok([values![query?, key?, value?], layer, values![mask, s.flag(), s.flag(), kind]].concat())
}

fn sample_encoder(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    let ((shape @ [.., width], layer, mask), hidden) = (sample_layer(s)?, s.int(1..=16));
    let rest = sample_affines(s, &[&[width], &[width], &[hidden, width], &[width, hidden]])?;
    let input = values![s.tensor_in(&shape, -1.0..1.0)?];
    Ok([input, layer, values![s.flag(), s.flag(), 1e-5], rest, mask.into()].concat())
}
