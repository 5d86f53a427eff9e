//! Between text and tokens.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, context};
use serde_json::Value as Json;
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Tokenizer};

use crate::config::read_json;

pub(crate) struct Vocabulary {
    tokenizer: Tokenizer,
    folder: PathBuf,
}

impl Vocabulary {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let tokenizer = tokenizers::from_file(&path)
            .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        Ok(Self { tokenizer, folder: folder.into() })
    }

    /// The tokens of a text that the model is to continue.
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    /// The tokens of a user's message, in the model's chat template if it has one.
    pub(crate) fn encode_message(&self, message: &str) -> Result<Vec<u32>> {
        let (path, own_file) =
            (self.folder.join("tokenizer_config.json"), self.folder.join("chat_template.jinja"));
        let settings: Json = if path.exists() { read_json(&path)? } else { Json::Null };
        let (template, source) = match settings["chat_template"].as_str() {
            _ if own_file.exists() => (std::fs::read_to_string(&own_file)?, own_file),
            Some(template) => (template.to_owned(), path),
            None => return self.encode(message),
        };
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        let special = |name: &str| settings[name].as_str().or(settings[name]["content"].as_str());
        let values = context! {
            messages => [context! { role => "user", content => message }],
            add_generation_prompt => true,
            bos_token => special("bos_token"),
            eos_token => special("eos_token"),
        };
        let text = jinja.render_str(&template, values).with_context(|| {
            format!("cannot use the chat template in {}; try --raw", source.display())
        })?;
        self.encode_with(&text, EncodeOptions::no_specials())
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let encoded = self.tokenizer.encode(text, &options.without_truncation()).wait();
        Ok(encoded.map_err(anyhow::Error::from_boxed)?[0].ids().to_vec())
    }

    /// Gives the text of the tokens after a prompt, as soon as it is whole characters.
    pub(crate) fn stream(self, prompt: &[u32]) -> DecodeStream {
        DecodeStream::new(self.tokenizer, prompt.to_vec(), DecodeOptions::default())
    }
}
