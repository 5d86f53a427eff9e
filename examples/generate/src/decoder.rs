//! Gives a model's next token, with a cache of the keys and values of the earlier ones.

use anyhow::{Result, ensure};
use opdock::{DType, Replay, Tensor};

use crate::llama::Llama;

/// One recording serves this many positions. It attends to all of them, with a mask.
const WINDOW: i64 = 32;

pub(crate) struct Decoder<'a> {
    model: &'a Llama,
    /// `[layers, keys or values, heads, 1 + capacity, features]`. Attention does not mind their
    /// order, so a step writes its own to slot 0, whatever its position. After the step they are
    /// copied to slot `1 + position`.
    cache: Tensor,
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
        let layers = config.num_hidden_layers.into();
        let shape = [layers, 2, config.key_heads(), 1 + capacity, config.head_size()];
        Ok(Self {
            model,
            // Zeros, since a masked NaN would still spoil attention's sums.
            cache: Tensor::zeros(device, &shape, dtype)?,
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
        let slots = self.cache.narrow(3, 1, prompt.len() as i64)?;
        let keep = |layer, new: [&Tensor; 2]| store(&slots.i(layer)?, new);
        self.model.logits(&self.model.forward_whole(prompt, 1, keep)?.i(0)?)
    }

    /// Within a window only the values of tensors change, so the step can be replayed.
    fn decode(&mut self, token: u32) -> opdock::Result<Tensor> {
        let Self { model, cache, embedded, position, step, .. } = self;
        if self.length % WINDOW == 0 {
            *step = Replay::new(model.device());
        }
        let window = cache.narrow(3, 0, self.capacity.min((self.length / WINDOW + 1) * WINDOW))?;
        let own = cache.narrow(3, 0, 1)?;
        embedded.copy_(&model.embed(&[token])?)?;
        position.fill_(self.length)?;
        let logits = step.run(|| {
            let slots = Tensor::arange(model.device(), 0, window.size(3)?, 1, DType::I64)?;
            let is_seen = slots.le(&*position)?.unsqueeze(0)?;
            let hidden = model.forward(embedded, position, 1, |layer, query, new| {
                store(&own.i(layer)?, new)?;
                let (keys, values) = (window.i((layer, ..1))?, window.i((layer, 1..))?);
                query.scaled_dot_product_attention(&keys, &values, Some(&is_seen), false, None)
            })?;
            model.logits(&hidden.i(0)?)
        })?;
        cache.narrow(3, 1 + self.length, 1)?.copy_(&own)?;
        Ok(logits.clone())
    }
}

/// Writes a layer's keys and values to its slots.
fn store(slots: &Tensor, [keys, values]: [&Tensor; 2]) -> opdock::Result<()> {
    slots.i(..1)?.copy_(keys)?;
    slots.i(1..)?.copy_(values)
}
