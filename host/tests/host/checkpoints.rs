//! Saving and loading safetensors.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use opdock::safetensors::{Checkpoint, save, save_sharded};
use opdock::{DType, Result, Tensor};

use crate::support::{counting, device, read, refused};

#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T>, file: &Path, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(file.to_str().unwrap()) && error.contains(cause), "{error}");
}

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn every_dtype_comes_back_from_one_file_or_from_shards() -> Result<()> {
    let (folder, source) = (tempfile::tempdir().unwrap(), counting(&device("core"), &[2, 3]));
    let each = DType::ALL.iter().map(|&it| Ok((it.name(), source.to_dtype(it)?.t()?)));
    let mut tensors = each.collect::<Result<Vec<_>>>()?;
    tensors.extend([("scalar", source.i((1, 1))?), ("empty", source.i(..0)?)]);
    let (whole, sharded) = (folder.path().join("one.safetensors"), folder.path().join("many"));
    let named = || tensors.iter().map(|(name, tensor)| (name, tensor));
    save(&whole, named())?;
    save_sharded(&sharded, named(), 40)?;
    assert!(sharded.join("model-00002-of-00007.safetensors").exists());
    for path in [&whole, &sharded] {
        let loaded = Checkpoint::open(path)?.load_all(&device("minimal"))?;
        assert_eq!(loaded.len(), tensors.len());
        for (name, saved) in named() {
            let facts = |it: &Tensor| (it.dtype(), it.shape().to_vec(), read(it));
            assert_eq!(facts(&loaded[*name]), facts(saved));
        }
    }
    assert_eq!(
        safetensors::SafeTensors::deserialize(&fs::read(&whole).unwrap()).unwrap().len(),
        12
    );
    fails(save_sharded(&sharded, named(), 40), &sharded, "already has");
    Ok(())
}

#[test]
fn a_save_that_fails_leaves_the_old_file() -> Result<()> {
    let (folder, x) = (tempfile::tempdir().unwrap(), counting(&device("cpu"), &[2]));
    let (path, plain) = (folder.path().join("model.safetensors"), folder.path().join("plain"));
    save(&path, [("x", &x)])?;
    fs::write(&plain, "").unwrap();
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode();
    assert_eq!(mode(&path), mode(&plain));
    let blank = Tensor::empty(x.device().meta()?, &[2], DType::F32)?;
    refused(save(&path, [("x", &(&x + 1)?), ("y", &blank)]), &["no data"]);
    refused(save(&path, [("x", &x), ("x", &x)]), &["two tensors"]);
    assert_eq!(read(&Checkpoint::open(folder.path())?.load("x", x.device())?), [0.0, 1.0]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    Ok(())
}

#[test]
fn a_bad_checkpoint_is_refused_with_its_file_and_its_cause() -> Result<()> {
    let (folder, device) = (tempfile::tempdir().unwrap(), device("cpu"));
    let path = folder.path().join("shard.safetensors");
    let header = r#"{"weight":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}"#;
    let damaged = [
        (file(header, &[0; 7]), "truncated"),
        (file(header, &[0; 8])[..20].to_vec(), "truncated"),
        (file(header, &[0; 9]), "1 bytes follow"),
        (file(&header.replace("[2]", "[3]"), &[0; 8]), "malformed"),
        (b"version https://git-lfs".to_vec(), "begins with \"version"),
        (Vec::new(), "0 bytes"),
    ];
    for (bytes, cause) in damaged {
        fs::write(&path, bytes).unwrap();
        fails(Checkpoint::open(&path), &path, cause);
    }
    fs::write(&path, file(&header.replace("F32", "U32"), &[0; 8])).unwrap();
    let checkpoint = Checkpoint::open(&path)?;
    fails(checkpoint.load("weight", &device), &path, "no dtype U32");
    fails(checkpoint.load("weights", &device), &path, "nearest is \"weight\"");
    fails(checkpoint.load_shaped("weight", &[2, 1], &device), &path, "[2], where [2, 1]");

    fails(Checkpoint::open(folder.path()), folder.path(), "neither");
    let index = |name: &str, shard: &str| {
        let text = format!("\u{feff}{{\"weight_map\":\r\n{{{name:?}: {shard:?}}}}}");
        fs::write(folder.path().join("model.safetensors.index.json"), text).unwrap();
        Checkpoint::open(folder.path())
    };
    assert!(index("weight", "shard.safetensors")?.contains("weight"));
    fails(index("bias", "shard.safetensors"), &path, "lacks bias");
    fails(index("weight", "gone.safetensors"), &folder.path().join("gone"), "No such file");
    fails(index("weight", "../shard.safetensors"), folder.path(), "not in its folder");
    Ok(())
}
