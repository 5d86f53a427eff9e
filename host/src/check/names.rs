//! Serializes the ABI's enums by their names.

use opdock_plugin::program::{InputKind, Opcode};
use opdock_plugin::{DType, Reduction, Type};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A value that is written as its name.
#[derive(Clone, Copy)]
pub struct Name<T>(pub T);

macro_rules! by_name {
    ($($type:ident),*) => {$(
        impl Serialize for Name<$type> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.0.name())
            }
        }

        impl<'de> Deserialize<'de> for Name<$type> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let name = String::deserialize(deserializer)?;
                let unknown = || de::Error::custom(format!("{name:?} is no {}", stringify!($type)));
                $type::from_name(&name).map(Self).ok_or_else(unknown)
            }
        }
    )*};
}

by_name!(DType, Type, Opcode, InputKind, Reduction);

/// For a list, with `#[serde(with = "names")]`.
pub fn serialize<T: Copy, S: Serializer>(values: &[T], serializer: S) -> Result<S::Ok, S::Error>
where
    Name<T>: Serialize,
{
    serializer.collect_seq(values.iter().copied().map(Name))
}

pub fn deserialize<'de, T, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    Name<T>: Deserialize<'de>,
{
    Ok(Vec::<Name<T>>::deserialize(deserializer)?.into_iter().map(|name| name.0).collect())
}
