//! Reads a call.

use std::collections::BTreeMap;

use opdock_base::element::encode;
use opdock_base::{ensure, invalid};
use serde::Deserialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::format::{self, VERSION, View, fold, parsed};
use super::memory;
use crate::{DType, Device, Error, MemoryFormat, Operator, Result, Scalar, Tensor, Value};

/// The elements stay text until the dtype is known, since its key may come after them.
type Storage<'a> = format::Storage<&'a RawValue>;

/// A call whose arguments are still text, so that it can run on several devices' storages.
pub(super) struct Call<'a> {
    op: String,
    /// In the order of the line.
    args: Vec<(String, &'a RawValue)>,
}

/// Arguments by their names in the schema.
type Named<'a> = Vec<(&'a str, Value)>;

/// A call, and its storages on the device.
pub(super) fn call<'a>(device: &Device, line: &'a [u8]) -> Result<(Call<'a>, Vec<Tensor>)> {
    memory::check(line)?;
    let call: format::Call<Vec<Storage<'a>>, BTreeMap<String, &RawValue>> =
        parsed(serde_json::from_slice(line))?;
    let version = call.version.unwrap_or(1);
    ensure!(
        version <= VERSION,
        "the call has version {version}, and this release reads up to {VERSION}"
    );
    let storages = call.storages.iter().enumerate().map(|(index, storage)| {
        upload(storage, device).map_err(within(format!("storage {index}")))
    });
    let storages = storages.collect::<Result<_>>()?;
    let mut args = Vec::from_iter(call.args);
    args.sort_by_key(|(_, text)| text.get().as_ptr());
    Ok((Call { op: call.op, args }, storages))
}

fn within(part: String) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Invalid { reason, .. } => invalid!("{part}: {reason}"),
        other => other,
    }
}

impl Call<'_> {
    /// Its operator, and its arguments with views of these storages.
    pub(super) fn arguments(
        &self,
        device: &Device,
        storages: &[Tensor],
    ) -> Result<(&'static Operator, Named<'_>)> {
        let operator = device.operator(&self.op)?;
        let arguments = self.args.iter().map(|(name, text)| {
            Ok((name.as_str(), argument(text, storages).map_err(within(name.clone()))?))
        });
        let arguments =
            arguments.collect::<Result<_>>().map_err(|error| error.in_operator(operator.name()))?;
        Ok((operator, arguments))
    }

    pub(super) fn run(&self, device: &Device, storages: &[Tensor]) -> Result<Vec<Value>> {
        let (operator, arguments) = self.arguments(device, storages)?;
        operator.call(device, Vec::new(), &arguments)
    }
}

fn upload(storage: &Storage<'_>, device: &Device) -> Result<Tensor> {
    let (dtype, mut bytes) = (dtype(&storage.dtype)?, Vec::new());
    let most_elements = storage.data.get().split(',').count();
    memory::reserve(&mut bytes, most_elements * dtype.size(), "for a storage")?;
    let append = |so_far: Result<()>, json: Json| {
        so_far.and_then(|()| element(&json, dtype)).map(|number| encode(dtype, number, &mut bytes))
    };
    parsed(fold(storage.data, Ok(()), append))??;
    Tensor::from_bytes(device, &bytes, &[(bytes.len() / dtype.size()) as i64], dtype)
}

/// A float may round to its dtype, but not to infinity. Any other element must be exact.
fn element(json: &Json, dtype: DType) -> Result<Scalar> {
    let fits = |number: &Scalar| {
        let (given, stored) = (number.to_f64(), number.stored_as(dtype).to_f64());
        match number {
            Scalar::Bool(_) => dtype == DType::Bool,
            _ if dtype.is_float() => stored.is_finite() == given.is_finite(),
            // An integer beyond i64 is parsed as a float, which may round to i64's own ends.
            Scalar::Float(_) => stored == given && given.abs() < i64::MAX as f64,
            _ => stored == given,
        }
    };
    number(json).filter(fits).ok_or_else(|| invalid!("{json} is not an element of {dtype}"))
}

/// As [`value`], with a list parsed one item at a time.
fn argument(text: &RawValue, storages: &[Tensor]) -> Result<Value> {
    if !text.get().starts_with('[') {
        return value(&parsed(Json::deserialize(text))?, storages);
    }
    let append = |items: Result<Vec<Value>>, item: &RawValue| {
        let mut items = items?;
        items.push(argument(item, storages)?);
        Ok(items)
    };
    parsed(fold(text, Ok(Vec::new()), append))?.map(Value::List)
}

fn dtype(name: &str) -> Result<DType> {
    DType::from_name(name).ok_or_else(|| invalid!("{name:?} is not a dtype"))
}

pub(super) fn number(json: &Json) -> Option<Scalar> {
    match json {
        Json::Bool(flag) => Some((*flag).into()),
        Json::Number(number) => {
            number.as_i64().map(Scalar::Int).or_else(|| number.as_f64().map(Scalar::Float))
        }
        Json::String(text) if matches!(text.as_str(), "nan" | "-nan" | "inf" | "-inf") => {
            text.parse().ok().map(Scalar::Float)
        }
        _ => None,
    }
}

pub(super) fn value(json: &Json, storages: &[Tensor]) -> Result<Value> {
    let malformed = || invalid!("{json} is not a value");
    match json {
        Json::Null => Ok(Value::None),
        Json::String(text) => Ok(text.as_str().into()),
        Json::Number(integer) if integer.is_u64() && !integer.is_i64() => {
            Err(invalid!("{integer} overflows an i64"))
        }
        Json::Bool(_) | Json::Number(_) => number(json).map(Value::Number).ok_or_else(malformed),
        Json::Array(items) => items.iter().map(|item| value(item, storages)).collect(),
        Json::Object(fields) if fields.contains_key("storage") => {
            let view =
                View::deserialize(json).map_err(|error| invalid!("it is not a tensor: {error}"))?;
            let storage = storages
                .get(view.storage)
                .ok_or_else(|| invalid!("there is no storage {}", view.storage))?;
            let offset = if view.shape.contains(&0) { view.offset.max(0) } else { view.offset };
            storage.as_strided(&view.shape, &view.strides, offset).map(Value::Tensor)
        }
        Json::Object(fields) if fields.len() != 1 => Err(malformed()),
        Json::Object(_) => {
            match (number(&json["float"]), json["dtype"].as_str(), json["memory_format"].as_str()) {
                (Some(number), ..) => Ok(number.to_f64().into()),
                (_, Some(name), _) => dtype(name).map(Value::DType),
                (.., name) => MemoryFormat::ALL
                    .into_iter()
                    .find(|format| Some(format.name()) == name)
                    .map(Value::from)
                    .ok_or_else(malformed),
            }
        }
    }
}
