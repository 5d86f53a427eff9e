//! A call of a named kernel that a defect may change. `call[n]` is the tensor that is argument `n`.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use opdock_plugin::{Error, KernelCall, List, Reduction, Result, Value};

use crate::cpu::Block;
use crate::kernels::Body;
use crate::view::View;

#[derive(Clone)]
pub(crate) enum Argument {
    Absent,
    Integer(i64),
    Real(f64),
    Integers(Vec<i64>),
    Tensor(View),
    List(Vec<Argument>),
}

#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) body: Body,
    pub(crate) arguments: Vec<Argument>,
    /// Those that are not absent.
    pub(crate) outputs: Vec<View>,
}

impl Argument {
    fn all(list: &List<'_, Arc<Block>>) -> Result<Vec<Self>> {
        let one = |index| match list.get(index)? {
            Value::Absent => Ok(Self::Absent),
            Value::Bool(flag) => Ok(Self::Integer(flag.into())),
            Value::Integer(integer) => Ok(Self::Integer(integer)),
            Value::Real(real) => Ok(Self::Real(real)),
            Value::Integers(integers) => Ok(Self::Integers(integers.into())),
            Value::Tensor(tensor) => Ok(Self::Tensor(tensor.into())),
            Value::List(list) => Self::all(&list).map(Self::List),
            _ => Err(Error::declined("no kernel takes such a value")),
        };
        (0..list.len()).map(one).collect()
    }

    pub(crate) fn view(&self) -> Option<&View> {
        if let Self::Tensor(view) = self { Some(view) } else { None }
    }

    pub(crate) fn integer(&self) -> i64 {
        if let Self::Integer(integer) = *self { integer } else { self.real() as i64 }
    }

    pub(crate) fn real(&self) -> f64 {
        match *self {
            Self::Integer(integer) => integer as f64,
            Self::Real(real) => real,
            _ => panic!("the argument is not a number"),
        }
    }
}

/// Which results a backward pass wants, if its last argument says so.
pub(crate) fn output_mask(arguments: &[Argument]) -> Option<Vec<bool>> {
    let Argument::List(flags) = arguments.last()? else { return None };
    Some(flags.iter().map(|flag| flag.integer() != 0).collect())
}

impl Call {
    pub(crate) fn new(body: Body, call: &KernelCall<'_, Arc<Block>>) -> Result<Self> {
        let outputs = Argument::all(&call.outputs)?;
        let outputs = outputs.iter().filter_map(Argument::view).cloned().collect();
        Ok(Self { body, arguments: Argument::all(&call.arguments)?, outputs })
    }

    pub(crate) fn integer(&self, index: usize) -> i64 {
        self.arguments[index].integer()
    }

    pub(crate) fn set(&mut self, index: usize, integer: i64) {
        self.arguments[index] = Argument::Integer(integer);
    }

    /// The argument at `index`, as a dimension of the first.
    pub(crate) fn dimension(&self, index: usize) -> usize {
        self.integer(index).rem_euclid(self[0].shape.len().max(1) as i64) as usize
    }

    /// Whether the last argument is that reduction.
    pub(crate) fn reduces(&self, reduction: Reduction) -> bool {
        self.integer(self.arguments.len() - 1) == reduction.code().into()
    }

    /// The tensors among its arguments, those in lists too, and then its outputs.
    pub(crate) fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        let items = self.arguments.iter_mut().flat_map(|argument| match argument {
            Argument::List(items) => items,
            single => std::slice::from_mut(single),
        });
        let views = items.filter_map(|item| match item {
            Argument::Tensor(view) => Some(view),
            _ => None,
        });
        views.chain(&mut self.outputs)
    }
}

impl Index<usize> for Call {
    type Output = View;

    fn index(&self, index: usize) -> &View {
        self.arguments[index].view().expect("the argument is a tensor")
    }
}

impl IndexMut<usize> for Call {
    fn index_mut(&mut self, index: usize) -> &mut View {
        let Argument::Tensor(view) = &mut self.arguments[index] else {
            panic!("argument {index} is not a tensor")
        };
        view
    }
}
