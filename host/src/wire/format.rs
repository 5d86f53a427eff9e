//! The keys of a call. A line is read twice, with other types for its large parts: once to weigh
//! it, and once for its contents.

use std::fmt;
use std::marker::PhantomData;

use opdock_base::invalid;
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};

use crate::Result;

/// The version of the format. A call without one has version 1.
pub(super) const VERSION: u64 = 1;

#[derive(Deserialize)]
pub(super) struct Call<Storages, Arguments> {
    pub(super) version: Option<u64>,
    pub(super) op: String,
    #[serde(default)]
    pub(super) storages: Storages,
    #[serde(default)]
    pub(super) args: Arguments,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Storage<Data> {
    pub(super) dtype: String,
    pub(super) data: Data,
    /// How `conformance` spreads the elements on a device, which changes no result.
    #[serde(rename = "gap")]
    _gap: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct View {
    pub(super) storage: usize,
    #[serde(default)]
    pub(super) offset: i64,
    pub(super) shape: Vec<i64>,
    pub(super) strides: Vec<i64>,
}

/// Words the parser's error for a reply.
pub(super) fn parsed<T>(result: serde_json::Result<T>) -> Result<T> {
    result.map_err(|error| {
        let advice =
            if error.is_eof() { "; a call must be on one line, as `jq -c` writes it" } else { "" };
        invalid!("the line is not a call: {error}{advice}")
    })
}

/// Folds the items of a JSON list as they are parsed, and keeps none of them.
pub(super) fn fold<'de, D: Deserializer<'de>, Item: Deserialize<'de>, State>(
    list: D,
    start: State,
    step: impl FnMut(State, Item) -> State,
) -> std::result::Result<State, D::Error> {
    list.deserialize_seq(Fold { start, step, item: PhantomData })
}

struct Fold<State, Step, Item> {
    start: State,
    step: Step,
    item: PhantomData<Item>,
}

impl<'de, State, Step, Item> Visitor<'de> for Fold<State, Step, Item>
where
    Step: FnMut(State, Item) -> State,
    Item: Deserialize<'de>,
{
    type Value = State;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a sequence")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<State, A::Error> {
        let Self { start: mut state, mut step, .. } = self;
        while let Some(item) = items.next_element()? {
            state = step(state, item);
        }
        Ok(state)
    }
}
