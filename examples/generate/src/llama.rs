//! The Llama architecture, with a cache of keys and values.

use anyhow::{Result, ensure};
use opdock::quantized::QuantizedWeight;
use opdock::safetensors::Checkpoint;
use opdock::{DType, Device, Tensor};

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

    fn forward(&self, input: &Tensor) -> opdock::Result<Tensor> {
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
}

/// What a model keeps of the tokens that it has seen.
pub(crate) struct Cache {
    /// Each layer's keys and values, as `[heads, capacity, features]`.
    layers: Vec<[Tensor; 2]>,
    /// The cosines and sines of each position's angles.
    rotations: [Tensor; 2],
    length: i64,
}

impl Llama {
    pub(crate) fn load(
        config: Config,
        checkpoint: &Checkpoint,
        weights: Weights,
        device: &Device,
    ) -> Result<Self> {
        let [hidden, inner, vocabulary] =
            [config.hidden_size, config.intermediate_size, config.vocab_size].map(i64::from);
        let [queries, keys] =
            [config.heads(), config.key_heads()].map(|it| it * config.head_size());
        let load = |name: &str, shape: &[i64]| {
            checkpoint.load_shaped(&format!("{name}.weight"), shape, device)
        };
        let norm = |name: &str| load(name, &[hidden])?.to_dtype(weights.dtype());
        let layer = |index: u32| {
            let own = |name: &str| format!("model.layers.{index}.{name}");
            let stacked = |parts: &[(&str, i64)], inputs: i64| {
                let parts =
                    parts.iter().map(|&(name, outputs)| load(&own(name), &[outputs, inputs]));
                Linear::new(&Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?, weights)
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
        let head = match config.tie_word_embeddings {
            true => Linear::new(&embedding, head_weights)?,
            false => Linear::new(&load("lm_head", &[vocabulary, hidden])?, head_weights)?,
        };
        if let (true, Linear::Dense(shared)) = (config.tie_word_embeddings, &head) {
            embedding = shared.clone();
        }
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let norm = norm("model.norm")?;
        Ok(Self { config, embedding, layers, norm, head })
    }

    /// An empty cache for up to `capacity` tokens.
    pub(crate) fn cache(&self, capacity: usize) -> Result<Cache> {
        let (config, device, dtype) = (&self.config, self.norm.device(), self.norm.dtype());
        let context = config.max_position_embeddings;
        ensure!(
            capacity <= context,
            "{capacity} tokens exceed the model's context, which config.json gives as {context}"
        );
        let (capacity, features) = (capacity as i64, config.head_size());
        let pairs = Tensor::arange(device, 0, features, 2, DType::F32)?;
        let base = Tensor::full(device, &[], config.rope_theta(), DType::F32)?;
        let frequencies = base.pow(&(pairs / features)?)?.reciprocal()?;
        let positions = Tensor::arange(device, 0, capacity, 1, DType::F32)?;
        let angles = (positions.unsqueeze(1)? * frequencies)?;
        let half = || Tensor::empty(device, &[config.key_heads(), capacity, features], dtype);
        let layers = self.layers.iter().map(|_| Ok([half()?, half()?])).collect::<Result<_>>()?;
        Ok(Cache { layers, rotations: [angles.cos()?, angles.sin()?], length: 0 })
    }

    /// The hidden states `[tokens, hidden]` of a whole prompt, or of one token after those in the cache.
    pub(crate) fn forward(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor> {
        let (start, end) = (cache.length, cache.length + tokens.len() as i64);
        ensure!(start == 0 || tokens.len() == 1, "only the first call may have several tokens");
        let tokens = Vec::from_iter(tokens.iter().map(|&token| i64::from(token)));
        let tokens = Tensor::from_slice(self.norm.device(), &tokens, &[end - start])?;
        let (cos, sin) = (cache.rotations[0].i(start..end)?, cache.rotations[1].i(start..end)?);
        let (heads, key_heads) = (self.config.heads(), self.config.key_heads());

        let mut hidden = self.embedding.embedding(&tokens)?.to_dtype(self.norm.dtype())?;
        for (layer, [keys, values]) in self.layers.iter().zip(&cache.layers) {
            let projected =
                layer.query_key_value.forward(&self.normalize(&hidden, &layer.attention_norm)?)?;
            let by_head =
                projected.unflatten(1, &[-1, self.config.head_size()])?.transpose(0, 1)?;
            let rotated = by_head.i(..heads + key_heads)?.rotary_embedding(&cos, &sin, false)?;
            keys.i((.., start..end))?.copy_(&rotated.i(heads..)?)?;
            values.i((.., start..end))?.copy_(&by_head.i(heads + key_heads..)?)?;
            let (keys, values) = (keys.i((.., ..end))?, values.i((.., ..end))?);
            let attended = rotated.i(..heads)?.scaled_dot_product_attention(
                &keys,
                &values,
                None,
                start == 0,
                None,
            )?;
            hidden = (hidden + layer.output.forward(&attended.transpose(0, 1)?.flatten(1, 2)?))?;

            let halves = layer
                .gate_up
                .forward(&self.normalize(&hidden, &layer.feed_forward_norm)?)?
                .chunk(2, 1)?;
            let gated = (halves[0].silu()? * &halves[1])?;
            hidden = (hidden + layer.down.forward(&gated))?;
        }
        cache.length = end;
        Ok(hidden)
    }

    /// The scores, in f32, of the token that follows each hidden state.
    pub(crate) fn logits(&self, hidden: &Tensor) -> opdock::Result<Tensor> {
        self.head.forward(&self.normalize(hidden, &self.norm)?)?.to_dtype(DType::F32)
    }

    /// The token after `tokens`: the likeliest at a temperature of 0, and else a draw.
    pub(crate) fn next_token(
        &self,
        tokens: &[u32],
        cache: &mut Cache,
        temperature: f64,
    ) -> Result<u32> {
        let logits = self.logits(&self.forward(tokens, cache)?.i(-1)?)?;
        let token = match temperature > 0.0 {
            true => (logits / temperature)?.softmax(0)?.multinomial(1, true)?,
            false => logits.argmax(0, false)?,
        };
        Ok(token.item()?.to_i64().try_into()?)
    }

    fn normalize(&self, hidden: &Tensor, weight: &Tensor) -> opdock::Result<Tensor> {
        hidden.rms_norm(weight.shape(), Some(weight), self.config.rms_norm_eps)
    }
}
