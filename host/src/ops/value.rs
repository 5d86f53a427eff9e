//! The arguments and results of a call by name.

use opdock_base::invalid;
use opdock_base::layout::Dims;
use opdock_plugin::{DType, Reduction};

use crate::{Device, MemoryFormat, Result, Scalar, Tensor};

/// An argument or result of [`Device::call`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// An absent optional value.
    None,
    /// A flag, an integer or a floating-point number.
    Number(Scalar),
    /// A string.
    Text(String),
    /// A `ScalarType`.
    DType(DType),
    /// A `MemoryFormat`.
    MemoryFormat(MemoryFormat),
    /// A `Device`.
    Device(Device),
    /// A tensor.
    Tensor(Tensor),
    /// A list of any of these.
    List(Vec<Value>),
}

impl Value {
    /// The tensor that it is, if it is one.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The tensor that it is, or those in the list that it is.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> + Clone {
        self.items().iter().filter_map(Self::as_tensor)
    }

    /// The elements of the largest of these tensors, or lists of them.
    pub(crate) fn most_elements(values: &[Self]) -> i64 {
        values.iter().map(|value| value.tensors().map(Tensor::numel).sum()).max().unwrap_or(0)
    }

    /// The items of a list, or else the value itself.
    pub(crate) fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    /// The same value with each tensor replaced.
    pub(crate) fn map_tensors(
        &self,
        map: &mut impl FnMut(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        match self {
            Self::Tensor(tensor) => map(tensor).map(Self::Tensor),
            Self::List(items) => items
                .iter()
                .map(|item| item.map_tensors(map))
                .collect::<Result<_>>()
                .map(Self::List),
            other => Ok(other.clone()),
        }
    }

    /// What it is, for a message.
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::None => "None".into(),
            Self::Number(number) => number.to_string(),
            Self::Text(_) => "a string".into(),
            Self::DType(_) => "a dtype".into(),
            Self::MemoryFormat(_) => "a memory format".into(),
            Self::Device(_) => "a device".into(),
            Self::Tensor(_) => "a tensor".into(),
            Self::List(_) => "a list".into(),
        }
    }
}

/// The same values with each tensor replaced.
pub(crate) fn map_tensors(
    values: &[Value],
    mut map: impl FnMut(&Tensor) -> Result<Tensor>,
) -> Result<Vec<Value>> {
    values.iter().map(|value| value.map_tensors(&mut map)).collect()
}

macro_rules! value_from {
    ($($type:ty => |$value:ident| $made:expr;)*) => {$(
        impl From<$type> for Value {
            fn from($value: $type) -> Self {
                $made
            }
        }
    )*};
}

value_from! {
    Scalar => |number| Self::Number(number);
    bool => |flag| Self::Number(flag.into());
    i32 => |integer| Self::Number(integer.into());
    i64 => |integer| Self::Number(integer.into());
    f32 => |real| Self::Number(real.into());
    f64 => |real| Self::Number(real.into());
    &str => |text| Self::Text(text.to_owned());
    DType => |dtype| Self::DType(dtype);
    Reduction => |reduction| i64::from(reduction.code()).into();
    MemoryFormat => |format| Self::MemoryFormat(format);
    &Device => |device| Self::Device(device.clone());
    Tensor => |tensor| Self::Tensor(tensor);
    &Tensor => |tensor| Self::Tensor(tensor.clone());
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}

impl<T: Into<Self>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        items.into_iter().collect()
    }
}

impl<T: Into<Self>, const N: usize> From<[T; N]> for Value {
    fn from(items: [T; N]) -> Self {
        items.into_iter().collect()
    }
}

impl<T: Into<Self> + Clone> From<&[T]> for Value {
    fn from(items: &[T]) -> Self {
        items.iter().cloned().collect()
    }
}

impl<T: Into<Self>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

/// A Rust type that a value can be read as.
pub(crate) trait FromValue<'a>: Sized {
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty: $pattern:pat => $read:expr;)*) => {$(
        impl<'a> FromValue<'a> for $type {
            fn from_value(value: &'a Value) -> Option<Self> {
                #[allow(unreachable_patterns, reason = "`&Value` matches everything")]
                match value {
                    $pattern => Some($read),
                    _ => None,
                }
            }
        }
    )*};
}

from_value! {
    &'a Value: any => any;
    (): _ => ();
    &'a Tensor: Value::Tensor(tensor) => tensor;
    Tensor: Value::Tensor(tensor) => tensor.clone();
    Scalar: Value::Number(number) => *number;
    bool: Value::Number(number) => number.to_bool();
    i64: Value::Number(number) => number.to_i64();
    f64: Value::Number(number) => number.to_f64();
    &'a str: Value::Text(text) => text;
    DType: Value::DType(dtype) => *dtype;
    MemoryFormat: Value::MemoryFormat(format) => *format;
    &'a Device: Value::Device(device) => device;
    Dims: Value::List(items) => items.iter().map(i64::from_value).collect::<Option<_>>()?;
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Option<T> {
    fn from_value(value: &'a Value) -> Option<Self> {
        if matches!(value, Value::None) { Some(None) } else { T::from_value(value).map(Some) }
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::List(items) = value else { return None };
        items.iter().map(T::from_value).collect()
    }
}

/// A tuple that the leading values of a list can be read as. `()` skips a value.
pub(crate) trait FromValues<'a>: Sized {
    fn from_values(values: &'a [Value]) -> Result<Self>;
}

/// The results of a definition: one value, or a tuple of them.
pub(crate) trait IntoValues {
    fn into_values(self) -> Vec<Value>;
}

pub(crate) fn read<'a, T: FromValue<'a>>(values: &'a [Value], index: usize) -> Result<T> {
    let value = values.get(index).ok_or_else(|| invalid!("value {index} is missing"))?;
    T::from_value(value).ok_or_else(|| invalid!("value {index} cannot be {}", value.describe()))
}

macro_rules! tuples {
    ([$($name:ident $index:tt)*]) => {
        impl<'a, $($name: FromValue<'a>),*> FromValues<'a> for ($($name,)*) {
            fn from_values(_values: &'a [Value]) -> Result<Self> {
                Ok(($(read::<$name>(_values, $index)?,)*))
            }
        }

        impl<$($name: Into<Value>),*> IntoValues for ($($name,)*) {
            fn into_values(self) -> Vec<Value> {
                vec![$(self.$index.into()),*]
            }
        }
    };
    ([$($done:tt)*] $name:ident $index:tt $($rest:tt)*) => {
        tuples!([$($done)*]);
        tuples!([$($done)* $name $index] $($rest)*);
    };
}

tuples!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11);

macro_rules! single_results {
    ($($type:ty),*) => {$(
        impl<'a> FromValues<'a> for $type {
            fn from_values(values: &'a [Value]) -> Result<Self> {
                read(values, 0)
            }
        }

        impl IntoValues for $type {
            fn into_values(self) -> Vec<Value> {
                vec![self.into()]
            }
        }
    )*};
}

single_results!(Tensor, Vec<Tensor>);

impl IntoValues for Vec<Value> {
    fn into_values(self) -> Vec<Value> {
        self
    }
}
