//! How a driver's kernel is given a call of each operator, for the conformance suite.

use opdock_base::ensure;
use opdock_exec::Argument;
use serde_json::{Value as Json, json};

use super::pointwise::{Checked, Role, Signature, Term};
use super::router::native;
use super::schema::Kind;
use super::table::Definition;
use super::{Args, Operator, OutputMeta, Sampler};
use crate::{DType, Device, Result, Tensor, Value};

/// How an operator's kernel is called.
pub struct Form {
    /// Its operands have the output's shape.
    pub pointwise: bool,
    /// Its tensor may have another dtype than its output.
    pub converts: bool,
    /// In the schema's order.
    pub parameters: Vec<Parameter>,
}

impl Form {
    /// The parameters that the kernel is given, in its order.
    pub fn given(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|parameter| self.is_given(parameter))
    }

    /// Of `copy(self, src, non_blocking)`, the kernel gets only `src`.
    fn is_given(&self, Parameter { usage, .. }: &Parameter) -> bool {
        *usage != Use::Template && (!self.converts || *usage == Use::Operand)
    }
}

/// One argument of a schema.
#[derive(Clone, Copy)]
pub struct Parameter {
    /// Its name in the schema.
    pub name: &'static str,
    /// What the kernel does with it.
    pub usage: Use,
    kind: Kind,
}

impl Parameter {
    /// As the call format has a value that a kernel is given as a code or as text.
    pub(crate) fn in_call_format(&self, given: Json) -> Json {
        let dtype = given.as_u64().and_then(|code| DType::from_code(code.try_into().ok()?));
        match (self.kind, dtype) {
            (Kind::DType, Some(dtype)) => json!({"dtype": dtype.name()}),
            (Kind::MemoryFormat, _) if given.is_string() => json!({"memory_format": given}),
            _ => given,
        }
    }
}

/// What a kernel does with an argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// It reads tensors.
    Read,
    /// It reads and writes tensors.
    Mutated,
    /// It reads a pointwise operand, which may be an immediate number.
    Operand,
    /// It is not given this tensor, which only stands for the output.
    Template,
    /// It computes with a `Scalar` or a list of them.
    Number,
    /// Anything else: a dimension, a size, a flag, a mode.
    Option,
}

/// How a kernel delivers one result.
#[derive(Clone, Copy)]
pub enum KernelResult {
    /// It writes the output that it is given, which is absent if the call does not want it.
    Given,
    /// It is a mutated argument, and so has no place among the outputs.
    Argument,
    /// It asks for an output of the size that it finds. If it asks for none, the result is empty.
    Sized {
        /// Of the result.
        dtype: DType,
        /// Of the result.
        rank: usize,
    },
}

/// What the suite decides about a sample.
pub struct Steering<'a> {
    /// Decides all else.
    pub seed: u64,
    /// About the most elements in one tensor.
    pub size: i64,
    /// A shape has `size` itself as one of its extents, and small ones beside it.
    pub long: bool,
    /// The bytes of that many elements, wherever the sample allows any.
    pub elements: &'a dyn Fn(DType, usize) -> Vec<u8>,
}

/// How an operator's kernel is called.
pub fn form(operator: &Operator) -> Form {
    let entry = match operator.definition {
        Definition::Pointwise(entry) => Some(entry),
        _ => None,
    };
    let parameters = operator.schema.arguments.iter().enumerate().map(|(slot, argument)| {
        let usage = match (entry.map(|entry| entry.roles[slot]), argument.kind) {
            (Some(Role::Template), _) => Use::Template,
            (Some(Role::Operand), _) => Use::Operand,
            (_, Kind::Tensor) if argument.mutated => Use::Mutated,
            (_, Kind::Tensor) => Use::Read,
            (_, Kind::Scalar) => Use::Number,
            _ => Use::Option,
        };
        Parameter { name: argument.name, usage, kind: argument.kind }
    });
    Form {
        pointwise: entry.is_some(),
        converts: entry.is_some_and(|entry| entry.transfers),
        parameters: parameters.collect(),
    }
}

/// All the arguments of one call, which may be invalid.
pub fn sample(
    operator: &Operator,
    device: &Device,
    dtype: DType,
    Steering { seed, size, long, elements }: Steering<'_>,
) -> Result<Vec<Value>> {
    let mut sampler = Sampler::new(device, dtype, seed);
    (sampler.size, sampler.long, sampler.elements) = (size, long, Some(elements));
    operator.sample(&mut sampler)
}

fn metas(
    operator: &Operator,
    device: &Device,
    values: &[Value],
) -> Result<Option<Vec<OutputMeta>>> {
    let (Definition::Planned(meta_fn) | Definition::InPlace(meta_fn)) = operator.definition else {
        return Ok(None);
    };
    Ok(Some(meta_fn(Args { device, values, stream: Default::default() })?.metas))
}

/// For each result of a call, new tensors for its kernel to write, or `None` if it is given none.
/// It is an error if the host would not take this call to a kernel that claims `dtype`.
pub fn outputs(
    operator: &Operator,
    device: &Device,
    dtype: DType,
    arguments: &[Value],
) -> Result<Vec<Value>> {
    let tensors = || arguments.iter().flat_map(Value::tensors);
    ensure!(tensors().all(|tensor| tensor.numel() > 0), "a tensor is empty");
    let (claimed, outputs) = match (metas(operator, device, arguments)?, operator.definition) {
        (Some(metas), _) => {
            ensure!(!metas.iter().any(OutputMeta::has_empty_tensor), "a result is empty");
            let first = tensors().map(Tensor::dtype).next();
            let outputs = metas.iter().map(|meta| meta.allocate(device, true));
            (first.or_else(|| metas.iter().find_map(OutputMeta::dtype)), outputs.collect())
        }
        (None, Definition::Pointwise(entry)) => {
            let terms: Vec<Term<'_>> = arguments.iter().map(Term::from).collect();
            let (checked, output) = Checked::out_of_place(entry, &terms)?;
            (Some(checked.signature.dtype), Ok(vec![output.into()]))
        }
        _ => {
            ensure!(tensors().all(|tensor| tensor.dtype() == dtype), "the dtypes differ");
            let list = arguments.iter().find(|value| matches!(value, Value::List(_)));
            let alike = &mut |tensor: &Tensor| Tensor::empty(device, tensor.shape(), dtype);
            let list = list.filter(|_| !operator.is_in_place());
            (Some(dtype), list.into_iter().map(|list| list.map_tensors(alike)).collect())
        }
    };
    ensure!(claimed == Some(dtype), "it computes in another dtype than {dtype}");
    outputs
}

/// How a kernel delivers each result of a call. The list is empty if all are
/// [given](KernelResult::Given) whatever the call.
pub fn kernel_results(
    operator: &Operator,
    device: &Device,
    arguments: &[Value],
) -> Result<Vec<KernelResult>> {
    let results =
        metas(operator, device, arguments)?.into_iter().flatten().map(|meta| match meta {
            OutputMeta::Argument(_) => KernelResult::Argument,
            OutputMeta::Dynamic { dtype, rank } => KernelResult::Sized { dtype, rank },
            _ => KernelResult::Given,
        });
    Ok(results.collect())
}

/// Those of a call's arguments that its kernel is given. It converts the numbers among them.
pub fn kernel_arguments<'a>(
    operator: &Operator,
    arguments: &'a mut [Value],
) -> Result<Vec<(Parameter, Argument<'a>)>> {
    if let Definition::Pointwise(entry) = operator.definition {
        let terms: Vec<Term<'_>> = arguments.iter().map(Term::from).collect();
        let dtype = Signature::of(entry, &terms, false)?.dtype;
        for (slot, argument) in arguments.iter_mut().enumerate() {
            if let Value::Number(number) = argument {
                *number = entry.kernel_number(slot, *number, dtype);
            }
        }
    }
    let form = form(operator);
    let all = form.parameters.iter().copied().zip(native::arguments(operator, arguments));
    Ok(all.filter(|(parameter, _)| form.is_given(parameter)).collect())
}
