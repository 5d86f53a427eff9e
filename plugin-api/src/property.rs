//! Key-value lists in owned form. The host shares this; drivers use the types in `info`.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};

use opdock_abi as abi;

use crate::value::slice;

/// The value of one property.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Property {
    Bool(bool),
    Integer(i64),
    Text(String),
    Integers(Vec<i64>),
    Texts(Vec<String>),
    /// Of a kind that no known key has.
    Other,
}

/// A key-value list.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Properties(Vec<(CString, Property)>);

impl Properties {
    /// Copies a list from the ABI.
    ///
    /// # Safety
    /// `properties` points to `count` entries, each as the ABI describes it.
    pub unsafe fn from_raw(properties: *const abi::OpdockProperty, count: usize) -> Self {
        // SAFETY: the caller's promise.
        let entries = unsafe { slice(properties, count) }.iter().filter(|raw| !raw.key.is_null());
        // SAFETY: the caller's promise, and the key is not null.
        let entries = entries.map(|raw| unsafe {
            (CStr::from_ptr(raw.key).to_owned(), decode(&raw.value).unwrap_or(Property::Other))
        });
        Self(entries.collect())
    }

    /// Lends the list in the ABI's form.
    pub fn with_raw<T>(&self, use_raw: impl FnOnce(&[abi::OpdockProperty]) -> T) -> T {
        let lists: Vec<Vec<abi::OpdockValue>> = (self.0.iter())
            .map(|(_, property)| match property {
                Property::Texts(texts) => {
                    texts.iter().map(|text| abi::OpdockValue::text(text)).collect()
                }
                _ => Vec::new(),
            })
            .collect();
        let entries = self.0.iter().zip(&lists).map(|((key, property), list)| {
            let value = match property {
                Property::Bool(flag) => abi::OpdockValue::flag(*flag),
                Property::Integer(integer) => abi::OpdockValue::integer(*integer),
                Property::Text(text) => abi::OpdockValue::text(text),
                Property::Integers(integers) => abi::OpdockValue::integers(integers),
                Property::Texts(_) => abi::OpdockValue::list(list),
                Property::Other => abi::OpdockValue::absent(),
            };
            abi::OpdockProperty { key: key.as_ptr(), value }
        });
        use_raw(&entries.collect::<Vec<_>>())
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Property> {
        let entry = self.0.iter().find(|(known, _)| known.as_bytes() == key.as_bytes());
        entry.map(|(_, property)| property)
    }
}

/// A field of a declaration.
pub(crate) trait Field {
    fn write(&self, key: &str, properties: &mut Properties);

    /// Leaves the field as it is unless the list has that key, with a value of the right kind.
    fn read(&mut self, key: &str, properties: &Properties);
}

impl<T: Encoded> Field for T {
    fn write(&self, key: &str, properties: &mut Properties) {
        if let (Ok(key), Some(property)) = (CString::new(key), self.encode()) {
            properties.0.push((key, property));
        }
    }

    fn read(&mut self, key: &str, properties: &Properties) {
        if let Some(found) = properties.get(key).and_then(T::decode) {
            *self = found;
        }
    }
}

/// A vendor's options travel under their own keys, which alone have a dot.
impl Field for BTreeMap<String, String> {
    fn write(&self, _: &str, properties: &mut Properties) {
        self.iter().for_each(|(key, value)| value.write(key, properties));
    }

    fn read(&mut self, _: &str, properties: &Properties) {
        self.extend(properties.0.iter().filter_map(|(key, property)| {
            let key = key.to_str().ok().filter(|key| key.contains('.'))?;
            Some((key.to_owned(), String::decode(property)?))
        }));
    }
}

/// # Safety
/// `raw` is as the ABI describes it.
unsafe fn decode(raw: &abi::OpdockValue) -> Option<Property> {
    // SAFETY: the tag says which fields are set, and the caller vouches for their pointers.
    Some(unsafe {
        match raw.tag {
            abi::OPDOCK_VALUE_BOOL => Property::Bool(raw.number.integer != 0),
            abi::OPDOCK_VALUE_INTEGER => Property::Integer(raw.number.integer),
            abi::OPDOCK_VALUE_TEXT => {
                Property::Text(String::from_utf8_lossy(slice(raw.data.cast(), raw.length)).into())
            }
            abi::OPDOCK_VALUE_INTEGERS => {
                Property::Integers(slice(raw.data.cast(), raw.length).to_vec())
            }
            abi::OPDOCK_VALUE_LIST => {
                let items = slice::<abi::OpdockValue>(raw.data.cast(), raw.length).iter();
                let texts = items.map(|item| String::decode(&decode(item)?));
                Property::Texts(texts.collect::<Option<_>>()?)
            }
            _ => return None,
        }
    })
}

/// A Rust type that travels as a property.
pub(crate) trait Encoded: Sized {
    fn encode(&self) -> Option<Property>;
    fn decode(property: &Property) -> Option<Self>;
}

macro_rules! encoded {
    ($type:ty, $variant:ident, |$value:ident| $encode:expr, |$held:ident| $decode:expr) => {
        impl Encoded for $type {
            fn encode(&self) -> Option<Property> {
                let $value = self;
                Some(Property::$variant($encode))
            }

            fn decode(property: &Property) -> Option<Self> {
                let Property::$variant($held) = property else { return None };
                $decode
            }
        }
    };
    (codes $($type:ty),*) => {$(
        encoded!(
            Vec<$type>,
            Integers,
            |list| list.iter().map(|item| item.code().into()).collect(),
            |codes| {
                let codes = codes.iter().filter_map(|&code| u32::try_from(code).ok());
                Some(codes.filter_map(<$type>::from_code).collect())
            }
        );
    )*};
}

encoded!(bool, Bool, |flag| *flag, |flag| Some(*flag));
encoded!(usize, Integer, |n| i64::try_from(*n).unwrap_or(i64::MAX), |n| usize::try_from(*n).ok());
encoded!(String, Text, |text| text.clone(), |text| Some(text.clone()));
encoded!(std::path::PathBuf, Text, |path| path.to_str()?.to_owned(), |text| Some(text.into()));
encoded!(Vec<String>, Texts, |texts| texts.clone(), |texts| Some(texts.clone()));
encoded!(Vec<i64>, Integers, |list| list.clone(), |list| Some(list.clone()));
encoded!(crate::DType, Integer, |dtype| dtype.code().into(), |code| {
    u32::try_from(*code).ok().and_then(Self::from_code)
});
encoded!(codes crate::DType, crate::Type, crate::program::Opcode);

impl<T: Encoded> Encoded for Option<T> {
    fn encode(&self) -> Option<Property> {
        self.as_ref()?.encode()
    }

    fn decode(property: &Property) -> Option<Self> {
        T::decode(property).map(Some)
    }
}
