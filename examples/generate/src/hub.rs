//! Finds a model's files, in a folder or on Hugging Face.
//!
//! `hf-hub` knows the hub's addresses and its cache. Its own download needs headers in the answer to
//! a range request, which mirrors of the hub leave out, so the files are fetched here.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiRepo};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::{ProgressBar, ProgressStyle};
use opdock::safetensors::read_index;

use crate::config::Config;

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 3] =
    ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];
/// How long a connection may be silent.
const PATIENCE: Duration = Duration::from_secs(60);

/// The folder of that name if there is one, and else the cache's copy of that repository.
pub(crate) fn model_folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    } else if Path::new(model).exists() {
        bail!("{model} is a file; give the folder that holds the model's files");
    } else if model.starts_with(['.', '/', '~']) || model.matches('/').count() != 1 {
        bail!("{model:?} is neither a folder nor a Hugging Face name of the form OWNER/MODEL");
    }
    let downloaded = Snapshot::find(model).and_then(Snapshot::download);
    downloaded.with_context(|| format!("{model} is no folder, and cannot be downloaded"))
}

/// One commit of a repository, and its folder in the cache.
struct Snapshot {
    repository: ApiRepo,
    folder: PathBuf,
}

impl Snapshot {
    /// The commit that the cache has, and else the latest.
    fn find(model: &str) -> Result<Self> {
        let (api, cache) = (ApiBuilder::from_env().build()?, Cache::from_env());
        let home = cache.path().join(Repo::model(model.into()).folder_name());
        let commit = fs::read_to_string(home.join("refs/main")).or_else(|_| {
            let answer = request("HEAD", &api.model(model.into()).url("config.json"))?;
            let answer = answer.context("it has no config.json")?;
            anyhow::Ok(answer.header("x-repo-commit").context("the hub names no commit")?.into())
        })?;
        ensure!(commit.bytes().all(|it| it.is_ascii_hexdigit()), "{commit:?} is no commit");
        if !home.join("refs/main").exists() {
            cache.model(model.into()).create_ref(&commit)?;
        }
        let folder = home.join("snapshots").join(&commit);
        let repository = api.repo(Repo::with_revision(model.into(), RepoType::Model, commit));
        Ok(Self { repository, folder })
    }

    /// A model that is whole in the cache needs no network.
    fn download(self) -> Result<PathBuf> {
        let folder = &self.folder;
        let need = |file: &str| {
            ensure!(self.fetch(file)?, "there is no {}", self.repository.url(file));
            Ok(folder.join(file))
        };
        need("config.json")?;
        // The weights of a model that cannot run are not worth fetching.
        Config::read(folder)?;
        need("tokenizer.json")?;
        OPTIONAL.iter().try_for_each(|file| self.fetch(file).map(drop))?;
        if folder.join(INDEX).exists() || !self.fetch(WHOLE)? {
            for shard in BTreeSet::from_iter(read_index(need(INDEX)?)?.into_values()) {
                need(&shard)?;
            }
        }
        Ok(self.folder)
    }

    /// Brings a file into the folder, whole or not at all, and tells whether the repository has it.
    fn fetch(&self, file: &str) -> Result<bool> {
        let (folder, url) = (&self.folder, self.repository.url(file));
        let path = folder.join(file);
        // The cache's own way to remember that a commit lacks a file.
        let absences = folder.join("../../.no_exist").join(folder.file_name().unwrap_or_default());
        if path.exists() || absences.join(file).exists() {
            return Ok(path.exists());
        }
        fs::create_dir_all(folder)?;
        let Some(answer) = request("GET", &url)? else {
            fs::create_dir_all(&absences)?;
            return Ok(fs::write(absences.join(file), "").map(|()| false)?);
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bytes = answer.header("content-length").and_then(|it| it.parse().ok());
        let bar =
            ProgressBar::new(bytes.unwrap_or(0)).with_style(style).with_message(file.to_owned());
        // A later try overwrites what an interrupted one left, and two at once take turns.
        let partial = path.with_added_extension("incomplete");
        let mut draft = File::options().create(true).append(true).open(&partial)?;
        draft.lock()?;
        if !path.exists() {
            draft.set_len(0)?;
            std::io::copy(&mut bar.wrap_read(answer.into_reader()), &mut draft)
                .with_context(|| format!("cannot fetch {url}"))?;
            fs::rename(partial, path)?;
        }
        Ok(true)
    }
}

/// The answer, unless there is no such file.
fn request(method: &str, url: &str) -> Result<Option<ureq::Response>> {
    let agent = ureq::builder().try_proxy_from_env(true).timeout_read(PATIENCE).build();
    let request = match Cache::from_env().token() {
        Some(token) => agent.request(method, url).set("authorization", &format!("Bearer {token}")),
        None => agent.request(method, url),
    };
    match request.call() {
        Err(ureq::Error::Status(404, _)) => Ok(None),
        Err(error @ ureq::Error::Status(401 | 403, _)) => Err(error).context(
            "the name is wrong, or the model is private or gated and needs `hf auth login`",
        ),
        answer => Ok(Some(answer?)),
    }
}
