//! Opening a checkpoint, and loading its tensors.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ::safetensors::tensor::{Metadata, TensorInfo};
use opdock_base::zeroed;

use super::{DTYPES, INDEX, Index, WHOLE};
use crate::ops::spelling::alike;
use crate::{Device, Error, Result, Tensor};

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

/// The tensors in a safetensors file, or in the shards that an index names.
///
/// Opening it reads only the headers. Each [`load`](Self::load) reads one tensor, so the memory in
/// use never exceeds the tensors that are kept by more than one.
pub struct Checkpoint {
    path: PathBuf,
    shards: BTreeMap<String, Arc<Shard>>,
}

struct Shard {
    path: PathBuf,
    file: File,
    header: Metadata,
    /// Where the tensors begin in the file.
    start: u64,
}

impl Shard {
    fn open(path: &Path) -> Result<Arc<Self>> {
        Self::read_header(path).map(Arc::new).map_err(|error| Error::load(path, error))
    }

    fn read_header(path: &Path) -> io::Result<Self> {
        let foreign = |why: String| io::Error::other(format!("it is no safetensors file: {why}"));
        let (file, mut first) = (File::open(path)?, [0; 9]);
        let length = file.metadata()?.len();
        let truncated = |needed: u64| {
            io::Error::other(format!("it is truncated: it has {length} of {needed} bytes"))
        };
        if length < 9 {
            return Err(foreign(format!("it has only {length} bytes")));
        }
        file.read_exact_at(&mut first, 0)?;
        let [header_bytes @ .., opening] = first;
        let header_bytes = u64::from_le_bytes(header_bytes);
        if opening != b'{' || header_bytes > LONGEST_HEADER {
            return Err(foreign(format!("it begins with \"{}\"", first.escape_ascii())));
        }
        let start = 8 + header_bytes;
        if start > length {
            return Err(truncated(start));
        }
        let mut text = vec![0; header_bytes as usize];
        file.read_exact_at(&mut text, 8)?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| foreign(format!("its header is malformed: {error}")))?;
        match start.saturating_add(header.data_len() as u64) {
            needed if needed > length => Err(truncated(needed)),
            needed if needed < length => {
                Err(foreign(format!("{} bytes follow its last tensor", length - needed)))
            }
            _ => Ok(Self { path: path.into(), file, header, start }),
        }
    }
}

impl Checkpoint {
    /// Opens a safetensors file, the JSON index of a sharded checkpoint, or a folder that holds
    /// `model.safetensors` or `model.safetensors.index.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            let refusal = |reason: String| Err(Error::load(path, reason));
            return match [WHOLE, INDEX].map(|name| path.join(name).exists()) {
                [true, false] => Self::open(path.join(WHOLE)),
                [false, true] => Self::open(path.join(INDEX)),
                [true, true] => {
                    refusal(format!("it has both {WHOLE} and {INDEX}; name one of them"))
                }
                [false, false] => refusal(format!("it has neither {WHOLE} nor {INDEX}")),
            };
        }
        let shards = if path.extension().is_some_and(|it| it == "json") {
            indexed_shards(path)?
        } else {
            let shard = Shard::open(path)?;
            shard.header.offset_keys().into_iter().map(|name| (name, shard.clone())).collect()
        };
        Ok(Self { path: path.into(), shards })
    }

    /// The names of its tensors, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.shards.keys().map(String::as_str)
    }

    /// Whether it has a tensor of that name.
    pub fn contains(&self, name: &str) -> bool {
        self.shards.contains_key(name)
    }

    /// Reads one tensor onto a device, in the dtype that it was saved in.
    pub fn load(&self, name: &str, device: &Device) -> Result<Tensor> {
        let (shard, info) = self.find(name)?;
        let refusal = |why: String| Error::load(&shard.path, format_args!("{name}: {why}"));
        let dtype = DTYPES.iter().find(|pair| pair.1 == info.dtype).map(|pair| pair.0);
        let dtype = dtype.ok_or_else(|| refusal(format!("opdock has no dtype {}", info.dtype)))?;
        let (first, end) = info.data_offsets;
        let mut bytes = zeroed(end - first)?;
        let read = shard.file.read_exact_at(&mut bytes, shard.start + first as u64);
        read.map_err(|error| refusal(error.to_string()))?;
        Tensor::from_bytes(device, &bytes, &extents(info), dtype).map_err(|error| match error {
            Error::Invalid { reason, .. } => refusal(reason),
            other => other,
        })
    }

    /// As [`load`](Self::load), but a tensor of another shape is an error.
    pub fn load_shaped(&self, name: &str, shape: &[i64], device: &Device) -> Result<Tensor> {
        let (shard, info) = self.find(name)?;
        if extents(info) != shape {
            let reason =
                format!("{name} has the shape {:?}, where {shape:?} is needed", info.shape);
            return Err(Error::load(&shard.path, reason));
        }
        self.load(name, device)
    }

    /// Reads all its tensors onto a device.
    pub fn load_all(&self, device: &Device) -> Result<BTreeMap<String, Tensor>> {
        self.names().map(|name| Ok((name.to_owned(), self.load(name, device)?))).collect()
    }

    fn find(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        let found = self.shards.get(name).and_then(|it| Some((&**it, it.header.info(name)?)));
        found.ok_or_else(|| {
            let nearest = alike(name, self.names());
            let hint = nearest.first().map(|it| format!("; the nearest is {it:?}"));
            let reason = format!("it has no tensor named {name:?}{}", hint.unwrap_or_default());
            Error::load(&self.path, reason)
        })
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} tensors in {}", self.shards.len(), self.path.display())
    }
}

fn extents(info: &TensorInfo) -> Vec<i64> {
    info.shape.iter().map(|&extent| extent as i64).collect()
}

/// For each tensor of a sharded checkpoint, the name of its file, which lies beside the `index`.
/// It reads no shard, so it also tells which ones to download.
pub fn read_index(index: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
    let path = index.as_ref();
    let text = std::fs::read_to_string(path).map_err(|error| Error::load(path, error))?;
    let Index { weight_map, .. } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::load(path, format_args!("it is no index of shards: {error}")))?;
    match weight_map.values().find(|file| Path::new(file).file_name() != Some(file.as_ref())) {
        Some(file) => {
            Err(Error::load(path, format_args!("the shard {file:?} is not in its folder")))
        }
        None => Ok(weight_map),
    }
}

fn indexed_shards(path: &Path) -> Result<BTreeMap<String, Arc<Shard>>> {
    let (mut opened, mut shards) = (BTreeMap::new(), BTreeMap::new());
    for (name, file) in read_index(path)? {
        let shard = match opened.entry(path.with_file_name(file)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => Shard::open(new.key()).map(|shard| new.insert(shard))?,
        };
        if shard.header.info(&name).is_none() {
            return Err(Error::load(
                &shard.path,
                format_args!("it lacks {name}, which its index lists"),
            ));
        }
        shards.insert(name, shard.clone());
    }
    Ok(shards)
}
