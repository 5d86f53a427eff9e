//! Calls of named kernels, from the samples in the operator table.

use std::cell::RefCell;
use std::iter::zip;

use opdock::internal::testing::{self, Form, Steering, Use, plain};
use opdock::{DType, Operator, Scalar, Tensor, Value};

use super::data::{self, Palette};
use super::layout::{Arrangement, Slot};
use super::shape::Scale;
use super::{Draw, Sequence};
use crate::case::{Argument, Block, Call, Storage, number};
use crate::oracle;

/// About how many operands a kernel has, and whether it is pointwise.
pub(super) fn operands(operator: &Operator) -> (usize, bool) {
    let Form { parameters, pointwise, .. } = testing::form(operator);
    let read =
        parameters.iter().filter(|at| matches!(at.usage, Use::Read | Use::Mutated | Use::Operand));
    let schema = operator.schema();
    let results =
        schema.rsplit_once(" -> ").map_or(0, |(_, results)| results.matches("Tensor").count());
    ((read.count() + results).max(1), pointwise)
}

pub(super) fn upload(elements: &Storage, shape: &[i64]) -> Option<Value> {
    Tensor::from_bytes(&oracle::device(), &elements.bytes, shape, elements.dtype)
        .ok()
        .map(Value::from)
}

impl Draw<'_> {
    pub(super) fn kernel_call(
        &mut self,
        operator: &'static Operator,
        dtype: DType,
    ) -> Option<Call> {
        let (form, name) = (testing::form(operator), operator.name());
        let mut values = if let Some(core) = name.strip_prefix("core::") {
            self.core_arguments(core, dtype)?
        } else if form.pointwise {
            self.pointwise_arguments(operator, &form, dtype)?
        } else if operator.schema().contains("[] self") {
            self.list_arguments(operator, dtype)?
        } else {
            if !self.style.turn.is_multiple_of(4)
                && name != "topk"
                && matches!(self.style.palette, Palette::Mixed | Palette::Wide | Palette::Special)
            {
                self.style.palette = self.pick(&Palette::TAME);
            }
            self.sample(operator, dtype)?
        };
        // The table's samples have one right answer, but the judge knows all of `topk`'s.
        if name == "topk" && !self.style.turn.is_multiple_of(4) {
            let shape = values[0].as_tensor()?.shape().to_vec();
            values[0] = upload(&self.elements(dtype, &shape), &shape)?;
            values[4] = (self.random.u8(..4) > 0).into();
        }
        // 0 makes an operator ignore an operand, and 1 takes a fast path. A given length has too
        // few cases to spend any on that.
        let is_sweep = !matches!(self.style.scale, Scale::Exactly(_));
        for (_, value) in
            zip(&form.parameters, &mut values).filter(|(at, _)| at.usage == Use::Number)
        {
            if is_sweep && matches!(value, Value::Number(_)) && self.random.u8(..4) == 0 {
                *value = self.pick(&[0, 0, 1]).into();
            }
        }
        if self.style.sequence == Sequence::Siblings {
            let mut sibling = values.clone();
            let arrangement = std::mem::replace(&mut self.style.arrangement, Arrangement::Plain);
            if arrangement == Arrangement::Plain {
                self.change_option(&form, &mut sibling)?;
            }
            let call = self.call_with(operator, &form, dtype, &sibling)?;
            self.case.calls.push(call);
            self.style.arrangement = arrangement;
        }
        self.call_with(operator, &form, dtype, &values)
    }

    /// Changes a flag or `dim`. It fails if it cannot, or if a tensor may hold indices that depend
    /// on them.
    fn change_option(&mut self, form: &Form, values: &mut [Value]) -> Option<()> {
        let tensors = || values.iter().flat_map(Value::tensors);
        let shape = tensors().next()?.shape().to_vec();
        tensors().all(|tensor| tensor.dtype().is_float()).then_some(())?;
        let changes = zip(&form.parameters, values).filter_map(|(parameter, value)| {
            let other: Value = match (parameter.usage, parameter.name, &*value) {
                (Use::Option, _, &Value::Number(Scalar::Bool(flag))) => (!flag).into(),
                (Use::Option, "dim", Value::Number(dim)) => {
                    let rank = shape.len() as i64;
                    let mut others = (1..rank).map(|step| (dim.to_i64() + step).rem_euclid(rank));
                    others.find(|&other| shape[other as usize] > 1)?.into()
                }
                _ => return None,
            };
            Some((value, other))
        });
        let (value, other) = self.random.choice(changes.collect::<Vec<_>>())?;
        *value = other;
        Some(())
    }

    fn call_with(
        &mut self,
        operator: &Operator,
        form: &Form,
        dtype: DType,
        values: &[Value],
    ) -> Option<Call> {
        let outputs = testing::outputs(operator, &oracle::device(), dtype, values).ok()?;
        let mut tensors = values.iter().chain(&outputs).flat_map(Value::tensors);
        if tensors.any(|tensor| tensor.rank() > self.declared.max_rank) {
            return None;
        }
        self.lay_out(operator, form, values, &outputs)
    }

    fn sample(&mut self, operator: &Operator, dtype: DType) -> Option<Vec<Value>> {
        let (size, long) = match self.style.scale {
            Scale::Small => (self.pick(&[8, 30, 100]), false),
            Scale::Deep | Scale::Solid => (400, false),
            Scale::Tiled => (4000, false),
            Scale::Large => (self.length(), false),
            _ => (self.length(), true),
        };
        let (seed, random) = (self.random.u64(..), RefCell::new(self.random.fork()));
        let elements = &|dtype, count| {
            self.style.palette.elements(&mut random.borrow_mut(), dtype, count).bytes
        };
        let steering = Steering { seed, size, long, elements };
        let values = testing::sample(operator, &oracle::device(), dtype, steering).ok()?;
        self.resized(operator, dtype, values)
    }

    /// The sample's options, with tensors of one shape.
    fn pointwise_arguments(
        &mut self,
        operator: &Operator,
        form: &Form,
        dtype: DType,
    ) -> Option<Vec<Value>> {
        let (shape, scale) = (self.shape(self.declared.max_rank), self.style.scale);
        let shape = self.pointwise_shape(shape)?;
        self.style.scale = Scale::Small;
        let mut values = self.sample(operator, dtype)?;
        self.style.scale = scale;
        let mut first = true;
        for (parameter, value) in zip(&form.parameters, &mut values) {
            let operand = parameter.usage == Use::Operand;
            let may_be_number = operand && !std::mem::take(&mut first) && self.declared.immediates;
            let wants_number = self.style.sequence == Sequence::Twins
                || (self.style.turn % 3 == 2 && !self.style.arrangement.singles_out());
            *value = match &*value {
                Value::Tensor(_) if may_be_number && wants_number && self.random.u8(..4) > 0 => {
                    self.number(dtype).into()
                }
                Value::Number(_) if parameter.usage == Use::Number && self.random.bool() => {
                    self.number(dtype).into()
                }
                Value::Tensor(_) if operand && form.converts => {
                    let source = self.declared.dtypes[self.style.turn % self.declared.dtypes.len()];
                    let mut elements = self.elements(source, &shape);
                    keep_in_range(&mut elements, dtype);
                    upload(&elements, &shape)?
                }
                Value::Tensor(tensor) => upload(&self.elements(tensor.dtype(), &shape), &shape)?,
                other => other.clone(),
            };
            first &= parameter.usage != Use::Read;
        }
        Some(values)
    }

    fn number(&mut self, dtype: DType) -> Scalar {
        let mut word = self.style.palette.word(&mut self.random, dtype);
        if !dtype.is_float() {
            word = Storage::from_words(dtype, [word].into_iter()).get(0);
        }
        number(dtype, word)
    }

    /// Joins samples entry by entry, until the lists are long enough.
    fn list_arguments(&mut self, operator: &Operator, dtype: DType) -> Option<Vec<Value>> {
        let length = |value: &Value| if let Value::List(items) = value { items.len() } else { 0 };
        let mut joined: Vec<Value> = Vec::new();
        for _ in 0..8 * self.style.entries {
            // A fused optimizer claims the dtype of its first tensor, and gets the others as they
            // are. The host gives a `_foreach_` kernel one dtype only.
            let mixes = operator.name().starts_with("_fused_")
                && self.style.entries <= 3
                && self.style.turn % 2 == 1
                && !joined.is_empty()
                && joined.iter().all(|value| value.as_tensor().is_none());
            let akin = DType::ALL.iter().filter(|other| other.is_float() == dtype.is_float());
            let akin: Vec<DType> = akin.copied().filter(|&other| other != DType::Bool).collect();
            let own = if mixes && dtype != DType::Bool { self.pick(&akin) } else { dtype };
            let values = self.sample(operator, own)?;
            let alike =
                zip(&joined, &values).all(|(old, new)| (length(old) == 0) == (length(new) == 0));
            if !alike || values.iter().flat_map(Value::tensors).any(|tensor| tensor.numel() == 0) {
                continue;
            }
            for (old, new) in zip(&mut joined, &values) {
                match (old, new) {
                    (Value::List(old), Value::List(new)) => old.extend_from_slice(new),
                    // One number for each entry.
                    (old @ Value::Tensor(_), Value::Tensor(new)) if new.rank() == 1 => {
                        let mut both = Block::download(old.as_tensor()?).ok()?.elements;
                        both.bytes.extend(new.to_bytes().ok()?);
                        *old = upload(&both, &[both.len() as i64])?;
                    }
                    _ => {}
                }
            }
            if joined.is_empty() {
                joined = values;
            }
            if joined.iter().any(|value| length(value) >= self.style.entries) {
                return Some(joined);
            }
        }
        None
    }

    pub(super) fn lay_out(
        &mut self,
        operator: &Operator,
        form: &Form,
        values: &[Value],
        outputs: &[Value],
    ) -> Option<Call> {
        let core = operator.name().starts_with("core::");
        let placed =
            |usage, value: &Value| usage != Use::Template && value.tensors().next().is_some();
        let usages = form.parameters.iter().map(|parameter| parameter.usage);
        let of = zip(usages, values).filter(|&(usage, value)| placed(usage, value)).count()
            + outputs.iter().filter(|output| placed(Use::Mutated, output)).count();
        let (strided, alignment) = (self.declared.strided, self.declared.alignment);
        let mut slot = Slot {
            index: 0,
            of,
            strided,
            alignment,
            written: false,
            may_repeat: false,
            shares: true,
        };
        let mut arguments = Vec::new();
        for (parameter, value) in zip(&form.parameters, values) {
            let written = parameter.usage == Use::Mutated;
            // A sample's integers may be indices or offsets, which must stay as they are.
            let free =
                core || form.pointwise || value.tensors().all(|tensor| tensor.dtype().is_float());
            let own =
                Slot { written, may_repeat: free && !written, shares: !(written && core), ..slot };
            arguments.push(match parameter.usage {
                Use::Template => Argument::List(Vec::new()),
                _ => self.argument(value, true, own)?,
            });
            slot.index += usize::from(placed(parameter.usage, value));
        }
        // An addend that is `out` accumulates.
        if let ("core::matmul_add", [.., Value::Tensor(addend), Value::Tensor(out)]) =
            (operator.name(), values)
            && addend.shares_storage(out)
        {
            arguments[2] = arguments[3].clone();
        }
        let mut results = Vec::new();
        for output in outputs {
            let own =
                Slot { written: true, strided: strided && !core, shares: form.pointwise, ..slot };
            let aliased = self.in_place_input(form, &arguments, output);
            results.push(aliased.or_else(|| self.argument(output, false, own))?);
            slot.index += usize::from(placed(Use::Mutated, output));
        }
        let named = zip(&form.parameters, arguments).map(|(parameter, argument)| {
            let argument =
                if parameter.usage == Use::Template { results[0].clone() } else { argument };
            (parameter.name.to_owned(), argument)
        });
        Some(Call::Kernel {
            op: operator.name().to_owned(),
            args: named.collect(),
            outputs: results,
        })
    }

    /// An input that is to be the output too.
    fn in_place_input(
        &mut self,
        form: &Form,
        arguments: &[Argument],
        output: &Value,
    ) -> Option<Argument> {
        let dtype =
            output.as_tensor().filter(|_| form.pointwise && self.declared.in_place)?.dtype();
        let views = arguments.iter().flat_map(Argument::views);
        let candidates: Vec<_> = views.filter(|view| self.can_overwrite(view, dtype)).collect();
        let view = self.random.choice(candidates).filter(|_| self.goes_in_place())?;
        Some(Argument::Tensor(view.clone()))
    }

    fn argument(&mut self, value: &Value, initialized: bool, slot: Slot) -> Option<Argument> {
        Some(match value {
            Value::Tensor(tensor) => {
                let block = initialized.then(|| Block::download(tensor)).transpose().ok()?;
                let elements = block.as_ref().map(|block| &block.elements);
                Argument::Tensor(self.place(tensor.dtype(), tensor.shape(), elements, slot))
            }
            Value::List(items) => Argument::List(
                items
                    .iter()
                    .map(|item| self.argument(item, initialized, slot))
                    .collect::<Option<_>>()?,
            ),
            other => Argument::Plain(plain::write(other)),
        })
    }
}

/// A float that `target` cannot hold may become any integer, and not only the one that wraps.
fn keep_in_range(elements: &mut Storage, target: DType) {
    if elements.dtype.is_float() && target.is_integer() && target.is_narrow() {
        let [least, greatest] = data::range(target).map(|end| end as f64 * 0.99);
        for position in 0..elements.len() {
            let value = f64::from_bits(elements.get(position));
            elements.set(position, value.clamp(least, greatest).to_bits());
        }
    }
}
