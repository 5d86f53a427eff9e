//! The sizes of a model, from its `config.json`, and the tokens that end its answers.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

#[derive(Clone, Deserialize)]
pub(crate) struct Config {
    pub(crate) vocab_size: u32,
    pub(crate) hidden_size: u32,
    pub(crate) intermediate_size: u32,
    pub(crate) num_hidden_layers: u32,
    pub(crate) num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: Option<NonZeroUsize>,
    rms_norm_eps: Option<f64>,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    rope_theta: Option<f64>,
    /// Where transformers 5 keeps `rope_theta`.
    #[serde(default)]
    rope_parameters: Json,
    #[serde(skip)]
    ends: Vec<u64>,
}

/// The settings that would change what a layer computes, each with the one value that is supported.
const FIXED: [(&str, &str); 6] = [
    ("/hidden_act", r#""silu""#),
    ("/attention_bias", "false"),
    ("/mlp_bias", "false"),
    ("/rope_parameters/type", r#""default""#),
    ("/rope_parameters/rope_type", r#""default""#),
    ("/quantization_config", "null"),
];

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = |text: String| Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?);
    let parsed = std::fs::read_to_string(path).map_err(anyhow::Error::from).and_then(parse);
    parsed.with_context(|| format!("cannot read {}", path.display()))
}

/// As [`read_json`], with null for a file that is absent.
pub(crate) fn read_optional_json(path: &Path) -> Result<Json> {
    if path.exists() { read_json(path) } else { Ok(Json::Null) }
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let files =
            [read_json(&path)?, read_optional_json(&folder.join("generation_config.json"))?];
        // Each names one token, or a list.
        let ends = files.iter().flat_map(|file| match &file["eos_token_id"] {
            Json::Array(ends) => ends.as_slice(),
            end => std::slice::from_ref(end),
        });
        let config =
            Self::from_json(&files[0]).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { ends: ends.filter_map(Json::as_u64).collect(), ..config })
    }

    fn from_json(json: &Json) -> Result<Self> {
        let kind = &json["model_type"];
        ensure!(kind == "llama", "its model_type is {kind}, and only \"llama\" is supported");
        for (key, supported) in FIXED {
            if let Some(value) = json.pointer(key).map(Json::to_string) {
                let key = &key[1..];
                ensure!(
                    value == supported,
                    "its {key} is {value}, and only {supported} is supported"
                );
            }
        }
        let scaling = &json["rope_scaling"];
        ensure!(
            scaling.is_null() || *scaling.get("rope_type").unwrap_or(&scaling["type"]) == "default",
            "its rope_scaling is {scaling}, and only null or the type \"default\" is supported"
        );
        let config = Self::deserialize(json)?;
        let (heads, groups) = (config.heads(), config.key_heads());
        ensure!(
            heads > 0 && groups > 0 && heads % groups == 0,
            "its {heads} attention heads cannot share {groups} heads of keys"
        );
        Ok(config)
    }

    pub(crate) fn heads(&self) -> i64 {
        self.num_attention_heads.into()
    }

    pub(crate) fn key_heads(&self) -> i64 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads).into()
    }

    pub(crate) fn head_size(&self) -> i64 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads).into()
    }

    /// The most tokens that it can attend to.
    pub(crate) fn context(&self) -> usize {
        self.max_position_embeddings.map_or(2048, NonZeroUsize::get)
    }

    pub(crate) fn norm_epsilon(&self) -> f64 {
        self.rms_norm_eps.unwrap_or(1e-6)
    }

    pub(crate) fn rope_theta(&self) -> f64 {
        self.rope_parameters["rope_theta"].as_f64().or(self.rope_theta).unwrap_or(10_000.0)
    }

    /// Whether a token ends the answer.
    pub(crate) fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token.into())
    }
}
