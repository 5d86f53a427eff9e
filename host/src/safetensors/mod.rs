//! Reading and writing safetensors checkpoints, one tensor at a time.
//!
//! ```
//! use opdock::safetensors::{self, Checkpoint};
//! use opdock::{DType, Runtime, Tensor};
//!
//! let (device, folder) = (Runtime::new().device("reference")?, tempfile::tempdir()?);
//! let weight = Tensor::ones(&device, &[2, 3], DType::BF16)?;
//! safetensors::save(folder.path().join("model.safetensors"), [("weight", &weight)])?;
//!
//! let checkpoint = Checkpoint::open(folder.path())?;
//! assert_eq!(checkpoint.load("weight", &device)?.shape(), [2, 3]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod read;
mod write;

use std::collections::BTreeMap;

use ::safetensors::Dtype;
use serde::{Deserialize, Serialize};

pub use read::{Checkpoint, read_index};
pub use write::{save, save_sharded};

use crate::DType;

/// The names that transformers gives a checkpoint of one file, and the index of a sharded one.
const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

const DTYPES: [(DType, Dtype); 10] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

#[derive(Serialize, Deserialize)]
struct Index {
    #[serde(default)]
    metadata: serde_json::Value,
    /// For each tensor, the name of its shard.
    weight_map: BTreeMap<String, String>,
}
