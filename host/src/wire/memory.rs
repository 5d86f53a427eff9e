//! Turns a lack of the host's memory into an error, where Rust's collections would abort.
//!
//! A line and its elements are [reserved](reserve). The strings, lists and views of a call are
//! allocated in too many places for that, so [`check`] first asks for as much as they can take.

use std::fmt;
use std::hint::black_box;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};

use super::format::{Call, Storage, fold, parsed};
use crate::{Error, Operator, Result, Value};

/// The most that one JSON value comes to. Each size of a split, for one, becomes a view.
const BYTES_PER_VALUE: usize = 1 << 10;
/// An error that quotes a string copies it several times, and an escape takes up to six bytes.
const BYTES_PER_CHARACTER: usize = 32;
/// The operator refuses a split into more.
const MAX_PARTS: i64 = 1 << 20;

/// Makes room for that many more bytes.
pub(super) fn reserve(bytes: &mut Vec<u8>, more: usize, purpose: &str) -> Result<()> {
    bytes
        .try_reserve_exact(more)
        .map_err(|_| Error::out_of_memory("the host", more, purpose.into()))
}

/// Checks a line's syntax, and that there is memory for all of the call but its elements.
pub(super) fn check(line: &[u8]) -> Result<()> {
    // The parser's own errors quote strings.
    probe(longest_string(line) * BYTES_PER_CHARACTER, "for a string of the call")?;
    let call: Call<Storages, Arguments> = parsed(serde_json::from_slice(line))?;
    probe(call.storages.0.saturating_add(call.args.0), "for the lists of the call")
}

/// Checks that there is memory for the views of `split.Tensor`. No other operator makes many more
/// results than its call has values.
pub(super) fn check_parts(operator: &Operator, arguments: &[(&str, Value)]) -> Result<()> {
    let argument = |name| arguments.iter().find(|own| own.0 == name).map(|own| &own.1);
    let ("split.Tensor", Some(Value::Tensor(whole)), Some(Value::Number(size))) =
        (operator.name(), argument("self"), argument("split_size"))
    else {
        return Ok(());
    };
    let parts = whole.shape().iter().max().map_or(0, |extent| extent / size.to_i64().max(1));
    probe(parts.min(MAX_PARTS) as usize * BYTES_PER_VALUE, "for the parts of a split")
}

/// Allocates that many bytes, and frees them untouched.
fn probe(bytes: usize, purpose: &str) -> Result<()> {
    reserve(black_box(&mut Vec::new()), bytes, purpose)
}

fn longest_string(line: &[u8]) -> usize {
    let (mut longest, mut start, mut escaped) = (0, None, false);
    for (position, &byte) in line.iter().enumerate() {
        if byte == b'"' && !escaped {
            match start.take() {
                Some(start) => longest = longest.max(position - start),
                None => start = Some(position),
            }
        }
        escaped = byte == b'\\' && !escaped;
    }
    longest.max(start.map_or(0, |start| line.len() - start))
}

/// The bytes to allow for any JSON value.
struct Weight(usize);

/// The weight of a call's `args`.
#[derive(Default)]
struct Arguments(usize);

/// The weight of a call's `storages`.
#[derive(Default)]
struct Storages(usize);

/// The weight of a storage's `data`: that of its heaviest element, since one is parsed at a time.
struct Elements(usize);

type Weighed<'de, T, D> = std::result::Result<T, <D as Deserializer<'de>>::Error>;

impl<'de> Deserialize<'de> for Weight {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Weighed<'de, Self, D> {
        value.deserialize_any(Weigher).map(|contents| Self(BYTES_PER_VALUE + contents))
    }
}

impl<'de> Deserialize<'de> for Arguments {
    fn deserialize<D: Deserializer<'de>>(map: D) -> Weighed<'de, Self, D> {
        map.deserialize_map(Weigher).map(Self)
    }
}

impl<'de> Deserialize<'de> for Storages {
    fn deserialize<D: Deserializer<'de>>(list: D) -> Weighed<'de, Self, D> {
        let add = |sum, storage: Storage<Elements>| {
            sum + BYTES_PER_VALUE + storage.dtype.len() + storage.data.0
        };
        fold(list, 0, add).map(Self)
    }
}

impl<'de> Deserialize<'de> for Elements {
    fn deserialize<D: Deserializer<'de>>(list: D) -> Weighed<'de, Self, D> {
        fold(list, 0, |heaviest: usize, Weight(own)| heaviest.max(own)).map(Self)
    }
}

/// Weighs what a value contains.
struct Weigher;

macro_rules! weightless {
    ($($visit:ident($($type:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $type)?) -> std::result::Result<usize, E> {
            Ok(0)
        }
    )*};
}

impl<'de> Visitor<'de> for Weigher {
    type Value = usize;

    /// Only [`Arguments`] asks for a particular type.
    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    weightless!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E>(self, text: &str) -> std::result::Result<usize, E> {
        Ok(text.len() * BYTES_PER_CHARACTER)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<usize, A::Error> {
        let mut sum = 0;
        while let Some(Weight(item)) = items.next_element()? {
            sum += item;
        }
        Ok(sum)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> std::result::Result<usize, A::Error> {
        let mut sum = 0;
        while let Some((key, Weight(value))) = entries.next_entry::<String, _>()? {
            sum += key.len() * BYTES_PER_CHARACTER + value;
        }
        Ok(sum)
    }
}
