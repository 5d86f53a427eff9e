//! A model's speed and accuracy.

use std::time::Instant;

use anyhow::{Result, ensure};
use opdock::Tensor;

use crate::decoder::Decoder;
use crate::llama::Llama;

/// The tokens that perplexity is measured on at a time.
const WINDOW: usize = 512;

/// Tokens a second, as llama.cpp's `llama-bench` counts them: a prompt gives only its last logits,
/// and decoding starts from an empty cache.
pub(crate) fn speed(model: &Llama, prompt: usize, new: usize) -> Result<serde_json::Value> {
    let rate = |length: usize, at_once: usize| -> Result<f64> {
        let mut decoder = Decoder::new(model, length)?;
        let tokens = Vec::from_iter((0..model.config.vocab_size).cycle().take(length));
        let start = Instant::now();
        for part in tokens.chunks(at_once) {
            decoder.next_token(part, 0.0)?;
        }
        Ok(length as f64 / start.elapsed().as_secs_f64())
    };
    // Once to warm up.
    rate(prompt, prompt).and(rate(new.min(4), 1))?;
    Ok(serde_json::json!({ "prompt": rate(prompt, prompt)?, "decode": rate(new, 1)? }))
}

/// The exponential of the mean loss in predicting each token from those before it in its window.
pub(crate) fn perplexity(model: &Llama, tokens: &[u32]) -> Result<f64> {
    ensure!(tokens.len() > 1, "the text has fewer than two tokens");
    let (mut loss, window) = (0.0, WINDOW.min(model.config.context()));
    for (inputs, targets) in
        tokens[..tokens.len() - 1].chunks(window).zip(tokens[1..].chunks(window))
    {
        let logits =
            model.logits(&model.forward_whole(inputs, inputs.len() as i64, |_, _| Ok(()))?)?;
        let targets = Vec::from_iter(targets.iter().map(|&token| i64::from(token)));
        let targets = Tensor::from_slice(logits.device(), &targets, &[targets.len() as i64])?;
        loss += logits.cross_entropy(&targets)?.item()?.to_f64() * inputs.len() as f64;
    }
    Ok((loss / (tokens.len() - 1) as f64).exp())
}
