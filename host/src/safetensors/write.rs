//! Saving tensors.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;

use ::safetensors::tensor::{Metadata, TensorInfo};
use opdock_base::{Destination, ensure};

use super::{DTYPES, INDEX, Index, WHOLE};
use crate::{Error, Result, Tensor};

type Named<'a> = (String, &'a Tensor);

/// Writes named tensors, of any devices and strides, to one file. It is replaced whole or not at all.
pub fn save<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
) -> Result<()> {
    write_shard(path.as_ref(), &mut named(tensors)?)
}

/// Writes named tensors to a folder as transformers does, in shards of at most `shard_bytes` with an
/// index. A larger tensor has a shard of its own.
///
/// It refuses a folder that holds a checkpoint, since several files cannot be replaced at once.
pub fn save_sharded<'a>(
    folder: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    shard_bytes: usize,
) -> Result<()> {
    let (folder, tensors) = (folder.as_ref(), named(tensors)?);
    if let Some(name) = [WHOLE, INDEX].into_iter().find(|name| folder.join(name).exists()) {
        return Err(Error::save(folder, format_args!("it already has {name}")));
    }
    std::fs::create_dir_all(folder).map_err(|error| Error::save(folder, error))?;
    let total: usize = tensors.iter().map(|named| bytes(named.1)).sum();
    let (mut shards, mut filled) = (Vec::<Vec<Named<'_>>>::new(), 0);
    for named in tensors {
        filled += bytes(named.1);
        match shards.last_mut().filter(|_| filled <= shard_bytes) {
            Some(shard) => shard.push(named),
            None => filled = bytes(shards.push_mut(vec![named])[0].1),
        }
    }
    let (count, mut weight_map) = (shards.len(), BTreeMap::new());
    for (number, mut shard) in (1..).zip(shards) {
        let file = format!("model-{number:05}-of-{count:05}.safetensors");
        write_shard(&folder.join(&file), &mut shard)?;
        weight_map.extend(shard.into_iter().map(|(name, _)| (name, file.clone())));
    }
    // The index comes last, so a folder that has one is whole.
    let index = Index { metadata: serde_json::json!({ "total_size": total }), weight_map };
    replace(&folder.join(INDEX), |file| file.write_all(&serde_json::to_vec_pretty(&index)?))
}

fn named<'a>(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
) -> Result<Vec<Named<'a>>> {
    let mut seen = BTreeSet::new();
    let own = tensors.into_iter().map(|(name, tensor)| {
        let name = name.as_ref().to_owned();
        ensure!(name != "__metadata__", "safetensors keeps the name {name:?} for itself");
        ensure!(seen.insert(name.clone()), "two tensors are named {name:?}");
        Ok((name, tensor))
    });
    own.collect()
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.numel() as usize * tensor.dtype().size()
}

/// The crate's own writer cannot take a download that fails, so only the header is its work.
fn write_shard(path: &Path, tensors: &mut [Named<'_>]) -> Result<()> {
    // With the widest elements first, each tensor is aligned.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let mut end = 0;
    let infos = tensors.iter().map(|(name, tensor)| {
        let own = DTYPES.iter().find(|pair| pair.0 == tensor.dtype());
        let shape = tensor.shape().iter().map(|&extent| extent as usize).collect();
        let data_offsets = (end, end + bytes(tensor));
        end = data_offsets.1;
        (name.clone(), TensorInfo { dtype: own.expect("all are listed").1, shape, data_offsets })
    });
    // transformers wants to be told that the layout is PyTorch's.
    let header = Metadata::new(Some([("format".into(), "pt".into())].into()), infos.collect());
    let header = header.map_err(|error| Error::save(path, error))?;
    replace(path, |file| {
        let mut text = serde_json::to_vec(&header)?;
        text.resize(text.len().next_multiple_of(8), b' ');
        file.write_all(&[&(text.len() as u64).to_le_bytes()[..], &text].concat())?;
        let mut downloads = tensors.iter().map(|(_, it)| it.to_bytes().map_err(io::Error::other));
        downloads.try_for_each(|bytes| file.write_all(&bytes?))
    })
}

/// A failure of a device stays the error that it is.
fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written = Destination::open(path).and_then(|destination| destination.write_with(write));
    written.map_err(|error| error.downcast().unwrap_or_else(|error| Error::save(path, error)))
}
