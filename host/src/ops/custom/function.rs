//! Rust functions as implementations. Their types give a schema.

use opdock_base::invalid;

use crate::ops::value::{FromValue, IntoValues};
use crate::{DType, Device, Result, Scalar, Tensor, Value};

/// A function or closure that takes up to eight [`Argument`]s and returns [`Results`]. Annotate
/// each parameter, as in `|x: Tensor, scale: f64| x.mul(scale)`.
///
/// It may instead be a `Fn(&[Value]) -> Result<Vec<Value>>`, for a schema that is given.
pub trait Function<Types>: sealed::Function<Types> {}

impl<Types, F: sealed::Function<Types>> Function<Types> for F {}

/// The Rust type of an argument: `Tensor`, `Scalar`, `f64`, `i64`, `bool`, `String` or `DType`, an
/// `Option` of one, a `Vec` of tensors or numbers, or `Device`, which is where the function runs.
pub trait Argument: sealed::Argument {}

impl<T: sealed::Argument> Argument for T {}

/// What an operator returns: `()`, a `Tensor`, a tuple of up to four, or a `Vec<Tensor>`.
pub trait Results: sealed::Results {}

impl<T: sealed::Results> Results for T {}

pub(super) use sealed::Erased;

mod sealed {
    use crate::{Result, Value};

    type Run = dyn Fn(&[Value]) -> Result<Vec<Value>> + Send + Sync;

    pub struct Erased {
        pub(in crate::ops::custom) run: Box<Run>,
        /// Those of its arguments and of its results, in ATen's notation, if it has any.
        pub(in crate::ops::custom) types: Option<(Vec<&'static str>, &'static str)>,
    }

    pub trait Function<Types> {
        fn erase(self) -> Erased;
    }

    pub trait Argument: Sized {
        const TYPE: &'static str;

        fn read(value: &Value) -> Option<Self>;
    }

    pub trait Results {
        const TYPE: &'static str;

        fn values(self) -> Vec<Value>;
    }
}

impl FromValue<'_> for String {
    fn from_value(value: &Value) -> Option<Self> {
        <&str>::from_value(value).map(Self::from)
    }
}

impl FromValue<'_> for Device {
    fn from_value(value: &Value) -> Option<Self> {
        <&Self>::from_value(value).cloned()
    }
}

macro_rules! arguments {
    ($($type:ty: $text:literal),*) => {$(
        impl sealed::Argument for $type {
            const TYPE: &'static str = $text;

            fn read(value: &Value) -> Option<Self> {
                FromValue::from_value(value)
            }
        }
    )*};
}

arguments! {
    Tensor: "Tensor", Option<Tensor>: "Tensor?", Vec<Tensor>: "Tensor[]",
    Scalar: "Scalar", Option<Scalar>: "Scalar?", Vec<Scalar>: "Scalar[]",
    f64: "float", Option<f64>: "float?", Vec<f64>: "float[]",
    i64: "int", Option<i64>: "int?", Vec<i64>: "int[]",
    bool: "bool", Option<bool>: "bool?", Vec<bool>: "bool[]",
    String: "str", Option<String>: "str?",
    DType: "ScalarType", Option<DType>: "ScalarType?",
    Device: "Device?"
}

macro_rules! results {
    ($($type:ty: $text:literal),*) => {$(
        impl sealed::Results for $type {
            const TYPE: &'static str = $text;

            fn values(self) -> Vec<Value> {
                self.into_values()
            }
        }
    )*};
}

results! {
    (): "()",
    Tensor: "Tensor",
    (Tensor, Tensor): "(Tensor, Tensor)",
    (Tensor, Tensor, Tensor): "(Tensor, Tensor, Tensor)",
    (Tensor, Tensor, Tensor, Tensor): "(Tensor, Tensor, Tensor, Tensor)",
    Vec<Tensor>: "Tensor[]"
}

fn read<T: Argument>(values: &[Value], index: usize) -> Result<T> {
    let argument = values.get(index).and_then(T::read);
    argument.ok_or_else(|| invalid!("argument {index} is not {}", T::TYPE))
}

macro_rules! functions {
    ([$($name:ident $index:tt)*]) => {
        impl<Run, Out: Results, $($name: Argument),*> sealed::Function<(Out, $($name,)*)> for Run
        where
            Run: Fn($($name),*) -> Result<Out> + Send + Sync + 'static,
        {
            fn erase(self) -> Erased {
                let run = move |_values: &[Value]| self($(read(_values, $index)?),*).map(Out::values);
                Erased { run: Box::new(run), types: Some((vec![$($name::TYPE),*], Out::TYPE)) }
            }
        }
    };
    ([$($done:tt)*] $name:ident $index:tt $($rest:tt)*) => {
        functions!([$($done)*]);
        functions!([$($done)* $name $index] $($rest)*);
    };
}

functions!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7);

impl<Run> sealed::Function<Value> for Run
where
    Run: Fn(&[Value]) -> Result<Vec<Value>> + Send + Sync + 'static,
{
    fn erase(self) -> Erased {
        Erased { run: Box::new(self), types: None }
    }
}
