//! A case is plain data: storages, and calls of a driver on views of them.

mod launch;
mod run;
mod storage;
mod tiled;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use opdock::internal::testing::{self, Use, plain};
use opdock::{DType, Operator, Tensor, Value};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

pub(crate) use launch::{Code, Group, Operand, kept_shape, per_row_outputs, with_groups};
pub(crate) use opdock_driver::{PROGRAMS, ROW_PROGRAMS};
pub(crate) use run::{Observation, observe};
pub(crate) use storage::{Block, Gap, Storage, number};
pub(crate) use tiled::observe_tiled;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Case {
    /// Each holds its views, guard zones round them, and poison where an output goes.
    pub(crate) storages: Vec<Storage>,
    /// Submitted in order, with no wait between them.
    pub(crate) calls: Vec<Call>,
    /// The storages that are only read, and the programs, are freed while the work is in flight.
    pub(crate) release: bool,
    /// If not 0, this many open devices run it at once, several times and from different calls on.
    pub(crate) threads: usize,
    /// If not 0, each operand is repeated this many times, to make one very long row.
    pub(crate) tiles: usize,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Call {
    Launch {
        program: Code,
        groups: Vec<Group>,
    },
    Kernel {
        op: String,
        args: BTreeMap<String, Argument>,
        /// One for each result: null unless the kernel is given it.
        outputs: Vec<Argument>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Argument {
    List(Vec<Argument>),
    Tensor(View),
    Plain(Json),
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct View {
    pub(crate) storage: usize,
    pub(crate) offset: i64,
    pub(crate) shape: Vec<i64>,
    pub(crate) strides: Vec<i64>,
}

/// The position of each element of a view, in row-major order.
pub(crate) fn positions(offset: i64, shape: &[i64], strides: &[i64]) -> Vec<i64> {
    shape.iter().zip(strides).fold(vec![offset], |starts, (&extent, &stride)| {
        let mut all = Vec::with_capacity(starts.len() * extent as usize);
        for start in starts {
            all.extend((0..extent).map(|step| start + step * stride));
        }
        all
    })
}

/// The strides of row-major order.
pub(crate) fn row_major(shape: &[i64]) -> Vec<i64> {
    (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect()
}

impl View {
    pub(crate) fn numel(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    /// One past its last element.
    pub(crate) fn end(&self) -> i64 {
        let reach = self.shape.iter().zip(&self.strides).map(|(extent, step)| (extent - 1) * step);
        self.offset + reach.sum::<i64>() + 1
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        positions(self.offset, &self.shape, &self.strides).into_iter().map(|at| at as usize)
    }
}

/// The arguments of a call in the schema's order, with the tensor that is given for each view.
pub(crate) fn values(
    operator: &Operator,
    args: &BTreeMap<String, Argument>,
    tensor: &impl Fn(&View) -> Result<Tensor>,
) -> Result<Vec<Value>> {
    let names = testing::form(operator).parameters.into_iter().map(|parameter| parameter.name);
    names
        .map(|name| args.get(name).with_context(|| format!("{name} is missing"))?.value(tensor))
        .collect()
}

impl Argument {
    fn value(&self, tensor: &impl Fn(&View) -> Result<Tensor>) -> Result<Value> {
        match self {
            Self::Tensor(view) => tensor(view).map(Value::from),
            Self::List(items) => items.iter().map(|item| item.value(tensor)).collect(),
            Self::Plain(json) => Ok(plain::read(json)?),
        }
    }

    pub(crate) fn views(&self) -> Vec<&View> {
        match self {
            Self::Tensor(view) => vec![view],
            Self::List(items) => items.iter().flat_map(Self::views).collect(),
            Self::Plain(_) => Vec::new(),
        }
    }

    pub(crate) fn views_mut(&mut self) -> Vec<&mut View> {
        match self {
            Self::Tensor(view) => vec![view],
            Self::List(items) => items.iter_mut().flat_map(Self::views_mut).collect(),
            Self::Plain(_) => Vec::new(),
        }
    }
}

impl Call {
    /// The name under which the driver claims what it calls.
    pub(crate) fn kernel(&self) -> &str {
        match self {
            Self::Launch { program, .. } if program.is_row_program() => ROW_PROGRAMS,
            Self::Launch { .. } => PROGRAMS,
            Self::Kernel { op, .. } => {
                Operator::named(op).ok().and_then(Operator::kernel_name).unwrap_or(op)
            }
        }
    }

    pub(crate) fn views_mut(&mut self) -> Vec<&mut View> {
        match self {
            Self::Launch { groups, .. } => {
                let operands = groups.iter_mut().flat_map(|group| &mut group.operands);
                operands.filter_map(Operand::view_mut).collect()
            }
            Self::Kernel { args, outputs, .. } => {
                args.values_mut().chain(outputs).flat_map(Argument::views_mut).collect()
            }
        }
    }

    /// The views that it may write.
    pub(crate) fn writes(&self) -> Vec<&View> {
        match self {
            Self::Launch { program, groups } => {
                let outputs =
                    groups.iter().flat_map(|group| &group.operands[program.inputs().len()..]);
                outputs.filter_map(Operand::view).collect()
            }
            Self::Kernel { op, args, outputs } => {
                let forms = Operator::named(op).map(testing::form);
                let mutated = (forms.into_iter().flat_map(|form| form.parameters))
                    .filter(|parameter| parameter.usage == Use::Mutated)
                    .filter_map(|parameter| args.get(parameter.name));
                mutated.chain(outputs).flat_map(Argument::views).collect()
            }
        }
    }
}

impl Case {
    pub(crate) fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        self.calls.iter_mut().flat_map(Call::views_mut)
    }

    pub(crate) fn writes(&self) -> impl Iterator<Item = &View> {
        self.calls.iter().flat_map(Call::writes)
    }

    /// The dtypes of its storages, each once.
    pub(crate) fn dtypes(&self) -> Vec<DType> {
        let held = |dtype: &DType| self.storages.iter().any(|storage| storage.dtype == *dtype);
        DType::ALL.iter().copied().filter(held).collect()
    }
}
