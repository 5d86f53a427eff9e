//! Gives a model's next token, with a cache of the keys and values of the earlier ones.

use anyhow::{Result, ensure};
use opdock::{DType, Replay, Tensor};

use crate::llama::Llama;

/// One recording serves this many positions. It attends to all of them, with a mask.
const WINDOW: i64 = 32;

pub(crate) struct Decoder<'a> {
    model: &'a Llama,
    /// Each layer's keys and values, as `[heads, capacity, features]`.
    cache: Vec<[Tensor; 2]>,
    length: i64,
    capacity: i64,
    /// The inputs of `step`: one token's embedding, and its position.
    embedded: Tensor,
    position: Tensor,
    step: Replay<Tensor>,
}

impl<'a> Decoder<'a> {
    /// With room for `capacity` tokens.
    pub(crate) fn new(model: &'a Llama, capacity: usize) -> Result<Self> {
        let (config, device, dtype) = (&model.config, model.device(), model.dtype());
        let context = config.context();
        ensure!(
            capacity <= context,
            "{capacity} tokens exceed the model's context, which config.json gives as {context}"
        );
        let capacity = capacity as i64;
        // Zeros, since a masked NaN would still spoil attention's sums.
        let half =
            || Tensor::zeros(device, &[config.key_heads(), capacity, config.head_size()], dtype);
        let cache = (0..config.num_hidden_layers).map(|_| Ok([half()?, half()?]));
        Ok(Self {
            model,
            cache: cache.collect::<Result<_>>()?,
            length: 0,
            capacity,
            embedded: Tensor::empty(device, &[1, config.hidden_size.into()], dtype)?,
            position: Tensor::empty(device, &[1], DType::I64)?,
            step: Replay::new(device),
        })
    }

    /// The token after `tokens`: the likeliest at a temperature of 0, and else a draw.
    pub(crate) fn next_token(&mut self, tokens: &[u32], temperature: f64) -> Result<u32> {
        ensure!(self.length == 0 || tokens.len() == 1, "only a prompt may have several tokens");
        let logits = if let [token] = *tokens { self.decode(token) } else { self.prefill(tokens) }?;
        self.length += tokens.len() as i64;
        let token = match temperature > 0.0 {
            true => (logits / temperature)?.softmax(0)?.multinomial(1, true)?,
            false => logits.argmax(0, false)?,
        };
        Ok(token.item()?.to_i64().try_into()?)
    }

    fn prefill(&self, prompt: &[u32]) -> opdock::Result<Tensor> {
        let hidden = self.model.forward_whole(prompt, |layer, new| {
            let mut halves = self.cache[layer].iter().zip(new);
            halves.try_for_each(|(half, new)| half.i((.., ..prompt.len() as i64))?.copy_(new))
        })?;
        self.model.logits(&hidden.i(-1)?)
    }

    /// Within a window only the values of tensors change, so the step can be replayed.
    fn decode(&mut self, token: u32) -> opdock::Result<Tensor> {
        let Self { model, cache, embedded, position, step, .. } = self;
        let start = self.length / WINDOW * WINDOW;
        let end = self.capacity.min(start + WINDOW);
        if start == self.length {
            *step = Replay::new(model.device());
        }
        embedded.copy_(&model.embed(&[token])?)?;
        position.fill_(self.length)?;
        let logits = step.run(|| {
            let places = Tensor::arange(model.device(), 0, end, 1, DType::I64)?;
            let is_seen = places.le(&*position)?.unsqueeze(0)?;
            let is_own = places.i(start..)?.eq(&*position)?.unsqueeze(1)?;
            let hidden = model.forward(embedded, position, |layer, query, new| {
                for (half, new) in cache[layer].iter().zip(new) {
                    let window = half.i((.., start..end))?;
                    window.copy_(&is_own.choose(new, &window)?)?;
                }
                let [keys, values] = cache[layer].each_ref().map(|half| half.i((.., ..end)));
                query.scaled_dot_product_attention(&keys?, &values?, Some(&is_seen), false, None)
            })?;
            model.logits(&hidden.i(0)?)
        });
        logits.cloned()
    }
}
