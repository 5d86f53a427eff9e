//! Finds a model's files, in a folder or on Hugging Face.
//!
//! `hf-hub` knows the hub's addresses and its cache. Its own download needs headers in the answer to
//! a range request, which mirrors of the hub leave out, so the files are fetched here.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiRepo};
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};

use crate::config::{Config, read_json};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The folder of that name if there is one, and else the cache's copy of that repository.
pub(crate) fn model_folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    } else if model.starts_with(['.', '/', '~']) || model.matches('/').count() != 1 {
        bail!("{model:?} is neither a folder nor a Hugging Face name of the form OWNER/MODEL");
    }
    let hub = Hub {
        repository: ApiBuilder::from_env().build()?.model(model.into()),
        cache: Cache::from_env(),
    };
    hub.download(model).with_context(|| format!("{model} is no folder, and cannot be downloaded"))
}

struct Hub {
    repository: ApiRepo,
    cache: Cache,
}

impl Hub {
    /// A model that is whole in the cache needs no network.
    fn download(&self, model: &str) -> Result<PathBuf> {
        let cached = self.cache.model(model.into());
        let folder = match cached.get("config.json") {
            Some(config) => config.with_file_name(""),
            None => {
                let answer =
                    self.request("HEAD", "config.json")?.context("it has no config.json")?;
                let commit = answer.header("x-repo-commit").context("the hub names no commit")?;
                ensure!(commit.bytes().all(|it| it.is_ascii_hexdigit()), "{commit:?} is no commit");
                cached.create_ref(commit)?;
                self.cache
                    .path()
                    .join(Repo::model(model.into()).folder_name())
                    .join("snapshots")
                    .join(commit)
            }
        };
        let need = |file: &str| {
            ensure!(self.fetch(&folder, file)?, "there is no {}", self.repository.url(file));
            Ok(folder.join(file))
        };
        // The weights of a model that cannot run are not worth fetching.
        Config::read(&need("config.json")?)?;
        need("tokenizer.json")?;
        if read_json::<serde_json::Value>(&need("tokenizer_config.json")?)?["chat_template"]
            .is_null()
            && ![WHOLE, INDEX].iter().any(|file| folder.join(file).exists())
        {
            self.fetch(&folder, "chat_template.jinja")?;
        }
        if folder.join(INDEX).exists() || !self.fetch(&folder, WHOLE)? {
            let index: serde_json::Value = read_json(&need(INDEX)?)?;
            let shards = index["weight_map"].as_object().into_iter().flat_map(|it| it.values());
            for shard in BTreeSet::from_iter(shards.filter_map(|it| it.as_str())) {
                ensure!(
                    !shard.contains('/'),
                    "{INDEX} names {shard:?}, which is not in its folder"
                );
                need(shard)?;
            }
        }
        Ok(folder)
    }

    /// Brings a file into the folder, whole or not at all, and tells whether the repository has it.
    fn fetch(&self, folder: &Path, file: &str) -> Result<bool> {
        if folder.join(file).exists() {
            return Ok(true);
        }
        let Some(answer) = self.request("GET", file)? else { return Ok(false) };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bytes = answer.header("content-length").and_then(|it| it.parse().ok());
        let bar =
            ProgressBar::new(bytes.unwrap_or(0)).with_style(style).with_message(file.to_owned());
        std::fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        std::io::copy(&mut bar.wrap_read(answer.into_reader()), &mut draft)
            .with_context(|| format!("cannot fetch {}", self.repository.url(file)))?;
        draft.persist(folder.join(file))?;
        Ok(true)
    }

    /// The answer, unless there is no such file.
    fn request(&self, method: &str, file: &str) -> Result<Option<ureq::Response>> {
        let request = ureq::builder()
            .try_proxy_from_env(true)
            .build()
            .request(method, &self.repository.url(file));
        let request = match self.cache.token() {
            Some(token) => request.set("authorization", &format!("Bearer {token}")),
            None => request,
        };
        match request.call() {
            Err(ureq::Error::Status(404, _)) => Ok(None),
            answer => Ok(Some(answer?)),
        }
    }
}
