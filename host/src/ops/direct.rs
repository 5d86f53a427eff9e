//! Calls of a driver's kernel with no router in between, for conformance.

use opdock_base::{Attempt, ensure, invalid};
use opdock_exec::{KernelOperands, SizedOutput};

use super::pointwise::{Checked, Role, Signature, Term};
use super::schema::Kind;
use super::table::Definition;
use super::{Args, Operator, OutputMeta, Sampler};
use crate::ops::router::{caller, native};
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

/// One argument of a schema.
pub struct Parameter {
    /// Its name in the schema.
    pub name: &'static str,
    /// What the kernel does with it.
    pub usage: Use,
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

impl Operator {
    pub(crate) fn form(&self) -> Form {
        let entry = match self.definition {
            Definition::Pointwise(entry) => Some(entry),
            _ => None,
        };
        let parameters = self.schema.arguments.iter().enumerate().map(|(slot, argument)| {
            let usage = match (entry.map(|entry| entry.roles[slot]), argument.kind) {
                (Some(Role::Template), _) => Use::Template,
                (Some(Role::Operand), _) => Use::Operand,
                (_, Kind::Tensor) if argument.mutated => Use::Mutated,
                (_, Kind::Tensor) => Use::Read,
                (_, Kind::Scalar) => Use::Number,
                _ => Use::Option,
            };
            Parameter { name: argument.name, usage }
        });
        Form {
            pointwise: entry.is_some(),
            converts: entry.is_some_and(|entry| entry.transfers),
            parameters: parameters.collect(),
        }
    }

    pub(crate) fn steered_sample(
        &self,
        device: &Device,
        dtype: DType,
        Steering { seed, size, long, elements }: Steering<'_>,
    ) -> Result<Vec<Value>> {
        let mut sampler = Sampler::new(device, dtype, seed);
        (sampler.size, sampler.long, sampler.elements) = (size, long, Some(elements));
        self.sample(&mut sampler)
    }

    fn metas(&self, device: &Device, values: &[Value]) -> Result<Option<Vec<OutputMeta>>> {
        let (Definition::Planned(meta_fn) | Definition::InPlace(meta_fn)) = self.definition else {
            return Ok(None);
        };
        Ok(Some(meta_fn(Args { device, values, stream: Default::default() })?.metas))
    }

    pub(crate) fn kernel_outputs(
        &self,
        device: &Device,
        dtype: DType,
        arguments: &[Value],
    ) -> Result<Vec<Value>> {
        let tensors = || arguments.iter().flat_map(Value::tensors);
        ensure!(tensors().all(|tensor| tensor.numel() > 0), "a tensor is empty");
        let (claimed, outputs) = match (self.metas(device, arguments)?, self.definition) {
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
                let list = list.filter(|_| !self.is_in_place());
                (Some(dtype), list.into_iter().map(|list| list.map_tensors(alike)).collect())
            }
        };
        ensure!(claimed == Some(dtype), "it computes in another dtype than {dtype}");
        outputs
    }

    pub(crate) fn run_kernel(
        &self,
        device: &Device,
        variant: u32,
        arguments: &[Value],
        outputs: &[Value],
    ) -> Attempt<Vec<Value>> {
        let claim =
            device.claim(self.kernel).ok_or_else(|| invalid!("{device} lacks the kernel"))?;
        let (Form { converts, parameters, .. }, metas) =
            (self.form(), self.metas(device, arguments)?);
        let mut arguments = arguments.to_vec();
        if let Definition::Pointwise(entry) = self.definition {
            let terms: Vec<Term<'_>> = arguments.iter().map(Term::from).collect();
            let dtype = Signature::of(entry, &terms, false)?.dtype;
            for (slot, argument) in arguments.iter_mut().enumerate() {
                if let Value::Number(number) = argument {
                    *number = entry.kernel_number(slot, *number, dtype);
                }
            }
        }
        let mut operands =
            KernelOperands { arguments: Vec::new(), mutated: Vec::new(), outputs: Vec::new() };
        for (Parameter { usage, .. }, argument) in
            parameters.iter().zip(native::arguments(self, &arguments))
        {
            // Of `copy(self, src, non_blocking)`, the kernel gets only `src`.
            if *usage != Use::Template && (!converts || *usage == Use::Operand) {
                operands
                    .mutated
                    .extend((*usage == Use::Mutated).then_some(operands.arguments.len()));
                operands.arguments.push(argument);
            }
        }
        let (mut sized, mut places) = (Vec::new(), Vec::new());
        for (place, output) in outputs.iter().enumerate() {
            match metas.as_ref().and_then(|metas| metas.get(place)) {
                Some(OutputMeta::Argument(_)) => continue,
                Some(&OutputMeta::Dynamic { dtype, rank }) => {
                    sized.push(SizedOutput { index: operands.outputs.len(), dtype, view: None });
                    places.push((place, rank));
                }
                _ => {}
            }
            operands.outputs.push(native::argument(output, false));
        }
        device.flush().run_kernel_as_is(&caller(), claim, Some(variant), &operands, &mut sized)?;
        let mut results = vec![Value::None; outputs.len()];
        for ((place, rank), output) in places.into_iter().zip(sized) {
            results[place] = native::sized_result(device, output, rank)?;
        }
        Ok(results)
    }
}
