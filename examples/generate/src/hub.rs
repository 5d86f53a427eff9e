//! Finds a model's files, in a folder or on Hugging Face.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};

use crate::config::{Config, read_json};

/// The folder of that name if there is one, and else the cache's copy of that repository.
pub(crate) fn model_folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    } else if model.starts_with(['.', '/', '~']) || model.matches('/').count() != 1 {
        bail!("{model:?} is neither a folder nor a Hugging Face name of the form OWNER/MODEL");
    }
    let repository = ApiBuilder::from_env().with_progress(true).build()?.model(model.into());
    download(&repository)
        .with_context(|| format!("there is no folder {model}, nor a whole copy in the cache"))
}

fn download(repository: &ApiRepo) -> Result<PathBuf> {
    let get = |file: &str| {
        repository.get(file).with_context(|| format!("cannot download {}", repository.url(file)))
    };
    let config = get("config.json")?;
    // The weights of a model that cannot run are not worth fetching.
    Config::read(&config)?;
    get("tokenizer.json")?;
    get("tokenizer_config.json")?;
    let folder = config.with_file_name("");
    let index = "model.safetensors.index.json";
    // The index is not asked for first, so that a whole model in the cache needs no network.
    let is_sharded = folder.join(index).exists()
        || get("model.safetensors")
            .map(|_| false)
            .or_else(|error| is_absent(error).map(|()| true))?;
    if is_sharded {
        let index: serde_json::Value = read_json(&get(index)?)?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|it| it.values());
        for shard in BTreeSet::from_iter(shards.filter_map(|it| it.as_str())) {
            get(shard)?;
        }
    }
    Ok(folder)
}

/// Passes on any error but that the repository has no such file.
fn is_absent(error: anyhow::Error) -> Result<()> {
    match error.downcast_ref() {
        Some(ApiError::RequestError(cause)) if matches!(**cause, ureq::Error::Status(404, _)) => {
            Ok(())
        }
        _ => Err(error),
    }
}
