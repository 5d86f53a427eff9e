//! The operands of a named kernel, and their form in the ABI.

use std::borrow::Cow;

use opdock_base::Scalar;
use opdock_plugin::abi::{OpdockBuffer, OpdockTensor, OpdockValue};

use crate::buffer::{Strided, raw_tensor};

/// An argument or output of a named kernel, whose tensors are `T`s.
#[derive(Clone)]
pub enum Argument<'a, T> {
    /// An absent optional value, or an output that the kernel sizes itself.
    Absent,
    /// A flag, an integer or a real.
    Number(Scalar),
    /// A string.
    Text(Cow<'a, str>),
    /// An `int[]`.
    Integers(Vec<i64>),
    /// A tensor with elements.
    Tensor(T),
    /// Any other list. Its items are no lists.
    List(Vec<Self>),
}

impl<'a, T> Argument<'a, T> {
    /// The tensor that it is, or those in the list that it is.
    pub fn tensors(&self) -> impl Iterator<Item = &T> + Clone {
        let items = if let Self::List(items) = self { items } else { std::slice::from_ref(self) };
        items.iter().filter_map(|item| if let Self::Tensor(it) = item { Some(it) } else { None })
    }

    /// As [`tensors`](Self::tensors), to replace them.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let items = if let Self::List(items) = self { items } else { std::slice::from_mut(self) };
        items.iter_mut().filter_map(|it| if let Self::Tensor(it) = it { Some(it) } else { None })
    }

    /// The same argument, with each of its tensors replaced in order.
    pub fn map<U>(self, replace: &mut impl FnMut(T) -> U) -> Argument<'a, U> {
        match self {
            Self::Absent => Argument::Absent,
            Self::Number(number) => Argument::Number(number),
            Self::Text(text) => Argument::Text(text),
            Self::Integers(integers) => Argument::Integers(integers),
            Self::Tensor(tensor) => Argument::Tensor(replace(tensor)),
            Self::List(items) => {
                Argument::List(items.into_iter().map(|it| it.map(replace)).collect())
            }
        }
    }

    /// The same argument, with its own copy of any text.
    pub fn into_owned(self) -> Argument<'static, T> {
        match self {
            Self::Absent => Argument::Absent,
            Self::Number(number) => Argument::Number(number),
            Self::Text(text) => Argument::Text(text.into_owned().into()),
            Self::Integers(integers) => Argument::Integers(integers),
            Self::Tensor(tensor) => Argument::Tensor(tensor),
            Self::List(items) => Argument::List(items.into_iter().map(Self::into_owned).collect()),
        }
    }
}

/// All that one call of a named kernel is given.
pub struct KernelOperands<'a, T> {
    /// In the order of the operator's schema.
    pub arguments: Vec<Argument<'a, T>>,
    /// The indices of the arguments that the kernel writes.
    pub mutated: Vec<usize>,
    /// The new tensors that it writes.
    pub outputs: Vec<Argument<'a, T>>,
}

impl<T> KernelOperands<'_, T> {
    /// The tensors among its arguments.
    pub fn reads(&self) -> impl Iterator<Item = &T> + Clone {
        self.arguments.iter().flat_map(Argument::tensors)
    }

    /// The tensors that it mutates, and its outputs.
    pub fn writes(&self) -> impl Iterator<Item = &T> + Clone {
        let mutated = self.mutated.iter().map(|&index| &self.arguments[index]);
        mutated.chain(&self.outputs).flat_map(Argument::tensors)
    }
}

/// Owns what the ABI's values point to, but for the layouts and texts of the arguments themselves.
pub(crate) struct Encoder<F> {
    buffer_of: F,
    /// Each inner list stays where it is on the heap while the outer one grows.
    tensors: Vec<Vec<OpdockTensor>>,
    lists: Vec<Vec<OpdockValue>>,
}

impl<F> Encoder<F> {
    pub(crate) fn new(buffer_of: F) -> Self {
        Self { buffer_of, tensors: Vec::new(), lists: Vec::new() }
    }

    pub(crate) fn values<T: Strided>(&mut self, arguments: &[Argument<'_, T>]) -> Vec<OpdockValue>
    where
        F: Fn(&T) -> OpdockBuffer,
    {
        let values = arguments.iter().map(|argument| match argument {
            Argument::Absent => OpdockValue::absent(),
            Argument::Number(Scalar::Bool(flag)) => OpdockValue::flag(*flag),
            Argument::Number(Scalar::Int(integer)) => OpdockValue::integer(*integer),
            Argument::Number(real) => OpdockValue::real(real.to_f64()),
            Argument::Text(text) => OpdockValue::text(text),
            Argument::Integers(integers) => OpdockValue::integers(integers),
            Argument::Tensor(view) => {
                let raw = raw_tensor((self.buffer_of)(view), view.layout(), view.dtype());
                OpdockValue::tensor(&self.tensors.push_mut(vec![raw])[0])
            }
            Argument::List(items) => {
                let items = self.values(items);
                OpdockValue::list(self.lists.push_mut(items))
            }
        });
        values.collect()
    }
}
