//! Between text and tokens.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use minijinja::{Environment, context};
use serde_json::Value as Json;
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Tokenizer};

use crate::config::read_optional_json;

pub(crate) struct Vocabulary {
    tokenizer: Tokenizer,
    folder: PathBuf,
    /// The tokens that the model knows.
    size: u32,
}

impl Vocabulary {
    pub(crate) fn read(folder: &Path, size: u32) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let tokenizer = tokenizers::from_file(&path)
            .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        Ok(Self { tokenizer, folder: folder.into(), size })
    }

    /// The tokens of a text that the model is to continue.
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    /// The tokens of a user's message, in the model's chat template if it has one.
    pub(crate) fn encode_message(&self, message: &str) -> Result<Vec<u32>> {
        let (path, own_file) =
            (self.folder.join("tokenizer_config.json"), self.folder.join("chat_template.jinja"));
        let settings = read_optional_json(&path)?;
        let (template, source) = match &settings["chat_template"] {
            _ if own_file.exists() => {
                (std::fs::read_to_string(&own_file).map_err(Into::into), own_file)
            }
            Json::Null => return self.encode(message),
            templates => (default_template(templates), path),
        };
        let mut jinja = Environment::new();
        // Templates call the methods of Python's strings.
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        let special = |name: &str| settings[name].as_str().or(settings[name]["content"].as_str());
        let values = context! {
            messages => [context! { role => "user", content => message }],
            add_generation_prompt => true,
            bos_token => special("bos_token"),
            eos_token => special("eos_token"),
        };
        let text = template.and_then(|template| Ok(jinja.render_str(&template, values)?));
        let text = text.with_context(|| {
            format!("cannot use the chat template in {}; try --raw", source.display())
        })?;
        self.encode_with(&text, EncodeOptions::no_specials())
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let (path, size) = (self.folder.join("tokenizer.json"), self.size);
        let encoded =
            self.tokenizer.encode(text, &options.without_truncation().without_padding()).wait();
        let encoded = encoded.map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?;
        if let Some(token) = encoded[0].ids().iter().find(|&&token| token >= size) {
            bail!(
                "{} gives the token {token}, but config.json has a vocab_size of {size}",
                path.display()
            );
        }
        Ok(encoded[0].ids().to_vec())
    }

    /// Gives the text of the tokens after a prompt, as soon as it is whole characters.
    pub(crate) fn stream(self, prompt: &[u32]) -> DecodeStream {
        DecodeStream::new(self.tokenizer, prompt.to_vec(), DecodeOptions::default())
    }
}

/// The one template that a tokenizer has, or that of several which is named `default`.
fn default_template(templates: &Json) -> Result<String> {
    let named = templates.as_array().and_then(|all| all.iter().find(|it| it["name"] == "default"));
    let template = named.map_or(templates, |it| &it["template"]);
    Ok(template.as_str().context("it has none named \"default\"")?.into())
}
