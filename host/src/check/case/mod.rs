//! A case is plain data: storages, and calls of a driver on views of them.

mod launch;
mod storage;

use std::collections::BTreeMap;

use crate::internal::testing::{self, Use, plain};
use crate::ops::{custom, symbols};
use crate::{DType, Operator, Tensor, Value};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

pub use launch::{Code, Group, Operand, kept_shape, per_row_outputs, with_groups};
pub use opdock_driver::{PROGRAMS, ROW_PROGRAMS};
pub use storage::{Block, Gap, Storage, number};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Case {
    /// Each holds its views, guard zones round them, and poison where an output goes.
    pub storages: Vec<Storage>,
    /// Submitted in order, with no wait between them.
    pub calls: Vec<Call>,
    /// The storages that are only read, and the programs, are freed while the work is in flight.
    pub release: bool,
    /// If not 0, this many open devices run it at once, several times and from different calls on.
    pub threads: usize,
    /// The driver is given this in place of the one call.
    pub large: Option<Large>,
}

/// A call that repeats a small one along its [free axes](super::axes). Each storage has one view.
///
/// Where a view of the small call has `n` indices, index `i` of the large view holds what its index
/// `i % n` does. So the small call's results say what every result of the large one must be.
#[derive(Clone, Serialize, Deserialize)]
pub struct Large {
    pub call: Call,
    /// The call first runs on other values in the same buffers, which are then rewritten this way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewrite: Option<Rewrite>,
    /// The small call and its data follow from the large call and this seed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
}

/// A way to write a buffer, which a driver's caches must notice.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rewrite {
    Upload,
    Copy,
    Program,
}

impl Large {
    pub fn new(call: Call) -> Self {
        Self { call, rewrite: None, seed: None }
    }
}

/// What a driver left behind.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Observation {
    /// `None` if it was freed, or was not read back.
    pub storages: Vec<Option<Storage>>,
    /// For each call, the results whose size the kernel chose.
    pub sized: Vec<Vec<Block>>,
    /// For each element of each storage, its position in the large call's. It may be empty.
    pub origins: Vec<Vec<usize>>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Call {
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
pub enum Argument {
    List(Vec<Argument>),
    Tensor(View),
    Plain(Json),
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct View {
    pub storage: usize,
    pub offset: i64,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
}

/// The operator of a call: a built-in one by its name, or a custom one by its whole schema.
pub fn operator(op: &str) -> crate::Result<&'static Operator> {
    if op.contains('(') {
        custom::parse(op).and_then(symbols::operator)
    } else {
        Operator::named(op)
    }
}

/// The position of each element of a view, in row-major order.
pub fn positions(offset: i64, shape: &[i64], strides: &[i64]) -> Vec<i64> {
    shape.iter().zip(strides).fold(vec![offset], |starts, (&extent, &stride)| {
        let mut all = Vec::with_capacity(starts.len() * extent as usize);
        for start in starts {
            all.extend((0..extent).map(|step| start + step * stride));
        }
        all
    })
}

/// The strides of row-major order.
pub fn row_major(shape: &[i64]) -> Vec<i64> {
    (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect()
}

impl View {
    pub fn numel(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    /// Its elements, counting one for a dimension that broadcasts.
    pub fn distinct(&self) -> usize {
        self.nested().iter().map(|&dim| self.shape[dim] as usize).product()
    }

    /// The dimensions that move through the storage, the outermost first.
    pub fn nested(&self) -> Vec<usize> {
        let moves = |&dim: &usize| self.shape[dim] > 1 && self.strides[dim] > 0;
        let mut dims = Vec::from_iter((0..self.shape.len()).filter(moves));
        dims.sort_by_key(|&dim| -self.strides[dim]);
        dims
    }

    /// Whether its dimensions reach into each other, as sliding windows do.
    pub fn overlaps(&self) -> bool {
        let span = self.nested().into_iter().try_rfold(1, |span, dim| {
            (self.strides[dim] >= span).then(|| span + self.strides[dim] * (self.shape[dim] - 1))
        });
        span.is_none()
    }

    /// The index of the element at that position. It does not [overlap](Self::overlaps).
    pub fn coordinates(&self, position: usize) -> Vec<i64> {
        let (mut all, mut rest) = (vec![0; self.shape.len()], position as i64 - self.offset);
        for dim in self.nested() {
            (all[dim], rest) = (rest / self.strides[dim], rest % self.strides[dim]);
        }
        all
    }

    /// One past its last element.
    pub fn end(&self) -> i64 {
        let reach = self.shape.iter().zip(&self.strides).map(|(extent, step)| (extent - 1) * step);
        self.offset + reach.sum::<i64>() + 1
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        positions(self.offset, &self.shape, &self.strides).into_iter().map(|at| at as usize)
    }
}

/// The arguments of a call in the schema's order, with the tensor that is given for each view.
pub fn values(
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

    pub fn views(&self) -> Vec<&View> {
        match self {
            Self::Tensor(view) => vec![view],
            Self::List(items) => items.iter().flat_map(Self::views).collect(),
            Self::Plain(_) => Vec::new(),
        }
    }

    /// All in it that is no tensor.
    pub fn plains_mut(&mut self) -> Vec<&mut Json> {
        match self {
            Self::Plain(Json::Array(items)) => items.iter_mut().collect(),
            Self::Plain(json) => vec![json],
            Self::List(items) => items.iter_mut().flat_map(Self::plains_mut).collect(),
            Self::Tensor(_) => Vec::new(),
        }
    }

    pub fn views_mut(&mut self) -> Vec<&mut View> {
        match self {
            Self::Tensor(view) => vec![view],
            Self::List(items) => items.iter_mut().flat_map(Self::views_mut).collect(),
            Self::Plain(_) => Vec::new(),
        }
    }
}

impl Call {
    /// The name under which the driver claims what it calls.
    pub fn kernel(&self) -> &str {
        match self {
            Self::Launch { program, .. } if program.is_row_program() => ROW_PROGRAMS,
            Self::Launch { .. } => PROGRAMS,
            Self::Kernel { op, .. } => {
                operator(op).ok().and_then(Operator::kernel_name).unwrap_or(op)
            }
        }
    }

    /// The argument with that name, if it is a tensor.
    pub fn tensor(&self, name: &str) -> Option<&View> {
        let Self::Kernel { args, .. } = self else { return None };
        if let Argument::Tensor(view) = args.get(name)? { Some(view) } else { None }
    }

    /// The argument with that name, if it holds no tensor.
    pub fn plain(&self, name: &str) -> Option<Json> {
        let Self::Kernel { args, .. } = self else { return None };
        args.get(name).filter(|it| it.views().is_empty()).map(|it| serde_json::json!(it))
    }

    /// Its first operands, as in `f32 [8, 64], f32 [64, 3]`.
    pub fn describe(&self, storages: &[Storage]) -> String {
        let ordered = match self {
            Self::Kernel { op, args, .. } => {
                let names = operator(op).map(|it| testing::form(it).parameters);
                let given = names.into_iter().flatten().filter_map(|it| args.get(it.name));
                given.flat_map(Argument::views).collect()
            }
            Self::Launch { .. } => {
                let mut views = self.views();
                views.sort_by_key(|view| std::cmp::Reverse(view.distinct()));
                views
            }
        };
        let words = |view: &&View| format!("{} {:?}", storages[view.storage].dtype, view.shape);
        Vec::from_iter(ordered.iter().take(3).map(words)).join(", ")
    }

    /// The arguments by their names and then the outputs, or each group's operands.
    pub fn views(&self) -> Vec<&View> {
        match self {
            Self::Launch { groups, .. } => {
                groups.iter().flat_map(|group| &group.operands).filter_map(Operand::view).collect()
            }
            Self::Kernel { args, outputs, .. } => {
                args.values().chain(outputs).flat_map(Argument::views).collect()
            }
        }
    }

    pub fn views_mut(&mut self) -> Vec<&mut View> {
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
    pub fn writes(&self) -> Vec<&View> {
        match self {
            Self::Launch { program, groups } => {
                let outputs =
                    groups.iter().flat_map(|group| &group.operands[program.inputs().len()..]);
                outputs.filter_map(Operand::view).collect()
            }
            Self::Kernel { op, args, outputs } => {
                let forms = operator(op).map(testing::form);
                let mutated = (forms.into_iter().flat_map(|form| form.parameters))
                    .filter(|parameter| parameter.usage == Use::Mutated)
                    .filter_map(|parameter| args.get(parameter.name));
                mutated.chain(outputs).flat_map(Argument::views).collect()
            }
        }
    }
}

impl Case {
    pub fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        self.calls.iter_mut().flat_map(Call::views_mut)
    }

    pub fn writes(&self) -> impl Iterator<Item = &View> {
        self.calls.iter().flat_map(Call::writes)
    }

    /// The calls as the driver is given them.
    pub fn given(&self) -> &[Call] {
        self.large.as_ref().map_or(&self.calls, |large| std::slice::from_ref(&large.call))
    }

    /// The dtypes of its storages, each once.
    pub fn dtypes(&self) -> Vec<DType> {
        let held = |dtype: &DType| self.storages.iter().any(|storage| storage.dtype == *dtype);
        DType::ALL.iter().copied().filter(held).collect()
    }
}
