//! A vendor's own operators: for each a schema, a definition in opdock's operators, and samples.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use opdock::internal::testing::{self, plain};
use opdock::{DType, Device, Operator, Tensor, Value};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::case;
use crate::names::Name;

/// The version of the format.
const VERSION: u64 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: u64,
    operators: Vec<Written>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    schema: String,
    definition: Vec<Step>,
    #[serde(default)]
    results: Vec<Json>,
    /// The results whose size the kernel chooses.
    #[serde(default)]
    sized_by_data: Vec<usize>,
    samples: Vec<BTreeMap<String, Json>>,
}

/// One call of a built-in operator, whose results later steps know by that name.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    #[serde(default, rename = "let")]
    name: String,
    op: String,
    args: BTreeMap<String, Json>,
}

/// A tensor of a sample.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wanted {
    /// An extent that is a name is drawn, and is the same wherever the sample has that name.
    pub(crate) shape: Vec<Extent>,
    /// By default, the dtype under test.
    pub(crate) dtype: Option<Name<DType>>,
    /// Its elements are from the first of these and below the second. By default, any will do.
    pub(crate) range: Option<[f64; 2]>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum Extent {
    Fixed(u32),
    Drawn(String),
}

/// One argument of a sample.
pub(crate) enum Sampled {
    Tensor(Wanted),
    List(Vec<Sampled>),
    Plain(Value),
}

pub(crate) struct Defined {
    pub(crate) operator: &'static Operator,
    /// Each has an argument for every parameter.
    pub(crate) samples: Vec<Vec<Sampled>>,
    written: Written,
}

impl Sampled {
    fn new(json: &Json) -> Result<Self> {
        Ok(match json {
            Json::Object(fields) if fields.contains_key("shape") => {
                Self::Tensor(Wanted::deserialize(json)?)
            }
            Json::Array(items) => Self::List(items.iter().map(Self::new).collect::<Result<_>>()?),
            _ => Self::Plain(plain::read(json)?),
        })
    }
}

pub(crate) fn read(path: &Path) -> Result<Vec<Defined>> {
    let parse = || {
        let text = std::fs::read_to_string(path)?;
        let json: Json = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        if let Some(version) = json["version"].as_u64().filter(|&it| it > VERSION) {
            bail!("it has version {version}, and this release reads up to {VERSION}");
        }
        let defined =
            |it: Written| Defined::new(it.clone()).with_context(|| format!("in {}", it.schema));
        File::deserialize(json)?.operators.into_iter().map(defined).collect::<Result<Vec<_>>>()
    };
    parse().with_context(|| format!("cannot use the operators in {}", path.display()))
}

/// A value of the call format, in which `$name` and `$name[index]` stand for known ones.
fn resolved(json: &Json, known: &BTreeMap<&str, Value>) -> Result<Value> {
    if let Json::Array(items) = json {
        return items.iter().map(|item| resolved(item, known)).collect();
    }
    let Some(reference) = json.as_str().and_then(|it| it.strip_prefix('$')) else {
        return Ok(plain::read(json)?);
    };
    let indexed = reference.strip_suffix(']').and_then(|it| it.split_once('['));
    let name = indexed.map_or(reference, |it| it.0);
    let value =
        known.get(name).with_context(|| format!("{name} is no argument, and no earlier step"))?;
    let Some((_, index)) = indexed else { return Ok(value.clone()) };
    let items = if let Value::List(items) = value { &items[..] } else { &[] };
    let item = index.parse().ok().and_then(|index: usize| items.get(index));
    item.cloned().with_context(|| format!("{name} has no item {index}"))
}

impl Defined {
    fn new(written: Written) -> Result<Self> {
        let operator = case::operator(&written.schema)?;
        ensure!(testing::is_custom_name(operator.name()), "it is no schema with a namespace");
        ensure!(!written.samples.is_empty(), "it has no sample");
        let names = Vec::from_iter(testing::form(operator).parameters.iter().map(|it| it.name));
        let sample = |given: &BTreeMap<String, Json>| {
            if let Some(unknown) = given.keys().find(|name| !names.contains(&name.as_str())) {
                bail!("a sample has {unknown}, which is no argument");
            }
            let argument = |name: &&str| {
                Sampled::new(given.get(*name).with_context(|| format!("a sample lacks {name}"))?)
            };
            names.iter().map(argument).collect()
        };
        let samples = written.samples.iter().map(sample).collect::<Result<_>>()?;
        Ok(Self { operator, samples, written })
    }

    pub(crate) fn is_sized_by_data(&self, result: usize) -> bool {
        self.written.sized_by_data.contains(&result)
    }

    /// Runs the definition, and gives new tensors.
    pub(crate) fn run(&self, device: &Device, arguments: &[Value]) -> Result<Vec<Value>> {
        let parameters = testing::form(self.operator).parameters;
        let mut known =
            BTreeMap::from_iter(parameters.iter().map(|it| it.name).zip(arguments.iter().cloned()));
        for Step { name, op, args } in &self.written.definition {
            let named =
                args.iter().map(|(name, json)| Ok((name.as_str(), resolved(json, &known)?)));
            let named = named.collect::<Result<Vec<_>>>()?;
            let results = device.call_with(op, &[], &named)?;
            known.insert(
                name,
                <[Value; 1]>::try_from(results).map_or_else(Value::List, |[only]| only),
            );
        }
        let result = |json| Ok(testing::map_tensors(&resolved(json, &known)?, Tensor::duplicate)?);
        self.written.results.iter().map(result).collect()
    }
}
