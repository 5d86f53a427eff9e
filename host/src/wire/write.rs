//! Writes a reply.

use rustc_hash::FxHashMap;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value as Json;

use crate::{DType, Error, Result, Route, Scalar, Tensor, Value};
use opdock_base::element::decode;

/// A reply whose elements are all on the host, so that nothing fails once its line has begun.
pub(super) struct Reply {
    outcome: Result<(Vec<Output>, Route)>,
    /// `None` for a storage that a failure left undefined.
    storages: Vec<Option<Data>>,
}

#[derive(serde::Serialize)]
#[serde(untagged)]
enum Output {
    Tensor {
        dtype: &'static str,
        shape: Vec<i64>,
        data: Data,
        /// The index of the input storage that it is a view of.
        #[serde(skip_serializing_if = "Option::is_none")]
        storage: Option<usize>,
    },
    List(Vec<Output>),
    Plain(Json),
}

/// A tensor's elements in row-major order.
struct Data {
    dtype: DType,
    bytes: Vec<u8>,
}

impl Reply {
    /// For a line that was not read as a call.
    pub(super) fn refusal(error: Error) -> Self {
        Self { outcome: Err(error), storages: Vec::new() }
    }

    /// Whether it reports a mistake of the caller's.
    pub(super) fn is_invalid(&self) -> bool {
        matches!(self.outcome, Err(Error::Invalid { .. }))
    }

    /// For a call that has ended, with its input storages as they now are.
    pub(super) fn download(outcome: Result<(Vec<Value>, Route)>, storages: &[Tensor]) -> Self {
        let after: Vec<_> = storages.iter().map(Data::download).collect();
        let outcome = outcome.and_then(|(results, route)| {
            // Beside results, a storage that did not fit would pass for an undefined one.
            let mut errors = after.iter().filter_map(|data| data.as_ref().err());
            if let Some(error) = errors.find(|error| error.kind() == "memory") {
                return Err(error.clone());
            }
            let indices = storages.iter().map(|own| own.storage().id()).zip(0..).collect();
            Ok((Output::download_all(results, &indices)?, route))
        });
        Self { outcome, storages: after.into_iter().map(Result::ok).collect() }
    }
}

impl Serialize for Reply {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut reply = serializer.serialize_map(None)?;
        match &self.outcome {
            Ok((results, route)) => {
                reply.serialize_entry("results", results)?;
                reply.serialize_entry("storages", &self.storages)?;
                reply.serialize_entry("route", route.name())?;
            }
            Err(error) => {
                reply.serialize_entry("error", &format_args!("{error}"))?;
                reply.serialize_entry("kind", error.kind())?;
                reply.serialize_entry("storages", &self.storages)?;
            }
        }
        reply.end()
    }
}

impl Output {
    /// `indices` has the index of each input storage, by its id.
    fn download_all(values: Vec<Value>, indices: &FxHashMap<usize, usize>) -> Result<Vec<Self>> {
        let download = |value| match value {
            Value::Tensor(tensor) => Ok(Self::Tensor {
                dtype: tensor.dtype().name(),
                shape: tensor.shape().to_vec(),
                data: Data::download(&tensor)?,
                storage: indices.get(&tensor.storage().id()).copied(),
            }),
            Value::List(items) => Self::download_all(items, indices).map(Self::List),
            Value::Number(number) => Ok(Self::Plain(element(number, DType::F64))),
            _ => Ok(Self::Plain(Json::Null)),
        };
        values.into_iter().map(download).collect()
    }
}

impl Data {
    fn download(tensor: &Tensor) -> Result<Self> {
        Ok(Self { dtype: tensor.dtype(), bytes: tensor.to_bytes()? })
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let elements = self.bytes.chunks_exact(self.dtype.size());
        serializer.collect_seq(elements.map(|bytes| element(decode(self.dtype, bytes), self.dtype)))
    }
}

pub(super) fn element(number: Scalar, dtype: DType) -> Json {
    match number {
        Scalar::Bool(flag) => flag.into(),
        Scalar::Int(integer) => integer.into(),
        Scalar::Float(real) if !real.is_finite() => real.to_string().to_lowercase().into(),
        Scalar::Float(real) if dtype == DType::F64 => real.into(),
        // The shortest digits that give this f32 back, and not all those of the f64 that equals it.
        real => {
            let real = real.to_f64();
            format!("{:e}", real as f32).parse::<f64>().unwrap_or(real).into()
        }
    }
}
