//! The Llama architecture.

use anyhow::ensure;
use opdock::quantized::QuantizedWeight;
use opdock::safetensors::Checkpoint;
use opdock::{DType, Device, Result, Tensor};

use crate::config::Config;

/// How many 4-bit weights share a scale.
const GROUP_SIZE: i64 = 32;

/// How the weights of the linear layers are kept.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Weights {
    F32,
    Bf16,
    Int8,
    Int4,
}

impl Weights {
    /// The dtype of the activations.
    fn dtype(self) -> DType {
        if self == Self::Bf16 { DType::BF16 } else { DType::F32 }
    }
}

enum Linear {
    Dense(Tensor),
    Quantized(QuantizedWeight),
}

impl Linear {
    fn new(weight: &Tensor, weights: Weights) -> Result<Self> {
        let weight = weight.to_dtype(weights.dtype())?;
        Ok(match weights {
            Weights::F32 | Weights::Bf16 => Self::Dense(weight),
            Weights::Int8 => Self::Quantized(QuantizedWeight::int8(&weight)?),
            Weights::Int4 => Self::Quantized(QuantizedWeight::int4(&weight, GROUP_SIZE)?),
        })
    }

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(weight) => input.linear(weight, None),
            Self::Quantized(weight) => weight.linear(input),
        }
    }
}

/// Projections that share an input are stacked into one, so that they take one launch.
struct Layer {
    attention_norm: Tensor,
    query_key_value: Linear,
    output: Linear,
    feed_forward_norm: Tensor,
    gate_up: Linear,
    down: Linear,
}

pub(crate) struct Llama {
    pub(crate) config: Config,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Linear,
    /// For each pair of a head's features, the angle by which one position turns it.
    frequencies: Tensor,
}

impl Llama {
    pub(crate) fn load(
        config: Config,
        checkpoint: &Checkpoint,
        weights: Weights,
        device: &Device,
    ) -> anyhow::Result<Self> {
        let [hidden, inner, vocabulary] =
            [config.hidden_size, config.intermediate_size, config.vocab_size].map(i64::from);
        let [queries, keys] =
            [config.heads(), config.key_heads()].map(|it| it * config.head_size());
        ensure!(
            weights != Weights::Int4
                || [hidden, inner, queries].iter().all(|it| it % GROUP_SIZE == 0),
            "int4 needs widths that are multiples of {GROUP_SIZE}, but config.json gives {hidden}, \
             {inner} and {queries}; try --weights int8"
        );
        let load = |name: &str, shape: &[i64]| {
            checkpoint.load_shaped(&format!("{name}.weight"), shape, device)
        };
        let norm = |name: &str| load(name, &[hidden])?.to_dtype(weights.dtype());
        let layer = |index: u32| {
            let own = |name: &str| format!("model.layers.{index}.{name}");
            let stacked = |parts: &[(&str, i64)], inputs: i64| {
                let parts =
                    parts.iter().map(|&(name, outputs)| load(&own(name), &[outputs, inputs]));
                Linear::new(&Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?, weights)
            };
            let projections = [
                ("self_attn.q_proj", queries),
                ("self_attn.k_proj", keys),
                ("self_attn.v_proj", keys),
            ];
            Ok(Layer {
                attention_norm: norm(&own("input_layernorm"))?,
                query_key_value: stacked(&projections, hidden)?,
                output: stacked(&[("self_attn.o_proj", hidden)], queries)?,
                feed_forward_norm: norm(&own("post_attention_layernorm"))?,
                gate_up: stacked(&[("mlp.gate_proj", inner), ("mlp.up_proj", inner)], hidden)?,
                down: stacked(&[("mlp.down_proj", hidden)], inner)?,
            })
        };
        let mut embedding = load("model.embed_tokens", &[vocabulary, hidden])?;
        // The logits suffer most from rounding, so the head keeps 8 bits.
        let head_weights = if weights == Weights::Int4 { Weights::Int8 } else { weights };
        // As in transformers, a checkpoint's own head outweighs the config.
        let is_tied = config.tie_word_embeddings && !checkpoint.contains("lm_head.weight");
        let head = match is_tied {
            true => Linear::new(&embedding, head_weights)?,
            false => Linear::new(&load("lm_head", &[vocabulary, hidden])?, head_weights)?,
        };
        if let (true, Linear::Dense(shared)) = (is_tied, &head) {
            embedding = shared.clone();
        }
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let norm = norm("model.norm")?;
        let pairs = Tensor::arange(device, 0, config.head_size(), 2, DType::F32)?;
        let base = Tensor::full(device, &[], config.rope_theta(), DType::F32)?;
        let frequencies = base.pow(&(pairs / config.head_size())?)?.reciprocal()?;
        Ok(Self { config, embedding, layers, norm, head, frequencies })
    }

    pub(crate) fn device(&self) -> &Device {
        self.norm.device()
    }

    /// That of the activations.
    pub(crate) fn dtype(&self) -> DType {
        self.norm.dtype()
    }

    pub(crate) fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let tokens = Vec::from_iter(tokens.iter().map(|&token| i64::from(token)));
        let tokens = Tensor::from_slice(self.device(), &tokens, &[tokens.len() as i64])?;
        self.embedding.embedding(&tokens)?.to_dtype(self.dtype())
    }

    /// As [`forward`](Self::forward), for a whole text. `keep` is shown each layer's keys and values.
    pub(crate) fn forward_whole(
        &self,
        tokens: &[u32],
        wanted: i64,
        keep: impl Fn(i64, [&Tensor; 2]) -> Result<()>,
    ) -> Result<Tensor> {
        let positions = Tensor::arange(self.device(), 0, tokens.len() as i64, 1, DType::I64)?;
        self.forward(&self.embed(tokens)?, &positions, wanted, |layer, query, [keys, values]| {
            keep(layer, [keys, values])?;
            query.scaled_dot_product_attention(keys, values, None, true, None)
        })
    }

    /// The hidden states of the last `wanted` of the embedded tokens at those positions. `attend`
    /// gives a layer's attention from queries, keys and values, each `[1, heads, tokens, features]`.
    pub(crate) fn forward(
        &self,
        embedded: &Tensor,
        positions: &Tensor,
        wanted: i64,
        attend: impl Fn(i64, &Tensor, [&Tensor; 2]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let angles = (positions.unsqueeze(1)? * &self.frequencies)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let (heads, key_heads) = (self.config.heads(), self.config.key_heads());

        let mut hidden = embedded.clone();
        for (index, layer) in (0..).zip(&self.layers) {
            let projected =
                layer.query_key_value.forward(&self.normalize(&hidden, &layer.attention_norm)?)?;
            let by_head = projected
                .view(&[1, projected.size(0)?, -1, self.config.head_size()])?
                .transpose(1, 2)?;
            let rotated =
                by_head.i((.., ..heads + key_heads))?.rotary_embedding(&cos, &sin, false)?;
            let (keys, values) = (rotated.i((.., heads..))?, by_head.i((.., heads + key_heads..))?);
            let attended = attend(index, &rotated.i((.., ..heads))?, [&keys, &values])?;
            let mut attended = attended.transpose(1, 2)?.reshape(&[hidden.size(0)?, -1])?;
            if index + 1 == self.layers.len() as i64 {
                (hidden, attended) = (hidden.i(-wanted..)?, attended.i(-wanted..)?);
            }
            hidden = (hidden + layer.output.forward(&attended))?;

            let halves = layer
                .gate_up
                .forward(&self.normalize(&hidden, &layer.feed_forward_norm)?)?
                .chunk(2, 1)?;
            let gated = (halves[0].silu()? * &halves[1])?;
            hidden = (hidden + layer.down.forward(&gated))?;
        }
        Ok(hidden)
    }

    /// The scores, in f32, of the token that follows each hidden state.
    pub(crate) fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.normalize(hidden, &self.norm)?)?.to_dtype(DType::F32)
    }

    fn normalize(&self, hidden: &Tensor, weight: &Tensor) -> Result<Tensor> {
        hidden.rms_norm(weight.shape(), Some(weight), self.config.norm_epsilon())
    }
}
