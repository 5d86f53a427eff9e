//! Calls of a vendor's own operators, from its samples.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use opdock::internal::testing;
use opdock::{DType, Tensor, Value};
use serde_json::json;

use super::Draw;
use super::data::Palette;
use super::operator::upload;
use super::shape::Scale;
use crate::case::{Argument, Call, Storage};
use crate::defined::{Defined, Extent, Sampled, Wanted};
use crate::oracle;

/// The names of the extents that are drawn.
fn names(arguments: &[Sampled]) -> Vec<&str> {
    let own = arguments.iter().flat_map(|argument| match argument {
        Sampled::List(items) => names(items),
        Sampled::Tensor(Wanted { shape, .. }) => shape
            .iter()
            .filter_map(|it| if let Extent::Drawn(name) = it { Some(&**name) } else { None })
            .collect(),
        Sampled::Plain(_) => Vec::new(),
    });
    std::collections::BTreeSet::from_iter(own).into_iter().collect()
}

impl Draw<'_> {
    /// A sample's arguments, and what the definition makes of them.
    pub(super) fn defined_values(
        &mut self,
        defined: &Defined,
        dtype: DType,
    ) -> Result<[Vec<Value>; 2]> {
        let sample = &defined.samples[self.style.turn % defined.samples.len()];
        let names = names(sample);
        let drawn = match self.style.scale {
            Scale::Large => {
                let each = (self.length() as f64).powf(1.0 / names.len() as f64) as i64;
                names.iter().map(|_| each + self.random.i64(0..=3)).collect()
            }
            _ => {
                let long = self.random.usize(..names.len().max(1));
                self.shape_along(names.len(), long)
            }
        };
        if !self.style.turn.is_multiple_of(4) {
            self.style.palette = self.pick(&Palette::TAME);
        }
        let extents = BTreeMap::from_iter(names.into_iter().zip(drawn));
        let values =
            sample.iter().map(|it| self.sampled(it, dtype, &extents)).collect::<Option<Vec<_>>>();
        let values = values.context("a tensor of a sample is too large")?;
        // The definition may write to its arguments.
        let copies = values.iter().map(|value| testing::map_tensors(value, Tensor::duplicate));
        let results =
            defined.run(&oracle::device(), &copies.collect::<opdock::Result<Vec<_>>>()?)?;
        Ok([values, results])
    }

    pub(super) fn defined_call(&mut self, defined: &Defined, dtype: DType) -> Option<Call> {
        let [values, mut results] = self.defined_values(defined, dtype).ok()?;
        let sized = results.iter_mut().enumerate().filter(|it| defined.is_sized_by_data(it.0));
        let sized = Vec::from_iter(
            sized.map(|(index, result)| (index, std::mem::replace(result, Value::None))),
        );
        let mut tensors = values.iter().chain(&results).flat_map(Value::tensors);
        let fits = |it: &Tensor| it.numel() > 0 && it.rank() <= self.declared.max_rank;
        (tensors.clone().next()?.dtype() == dtype && tensors.all(fits)).then_some(())?;
        let mut call =
            self.lay_out(defined.operator, &testing::form(defined.operator), &values, &results)?;
        let Call::Kernel { op, outputs, .. } = &mut call else { return None };
        *op = defined.operator.schema();
        for (index, result) in sized {
            let result = result.as_tensor()?;
            outputs[index] =
                Argument::Plain(json!({"dtype": result.dtype().name(), "rank": result.rank()}));
        }
        Some(call)
    }

    fn sampled(
        &mut self,
        argument: &Sampled,
        dtype: DType,
        extents: &BTreeMap<&str, i64>,
    ) -> Option<Value> {
        let wanted = match argument {
            Sampled::Plain(value) => return Some(value.clone()),
            Sampled::List(items) => {
                return items.iter().map(|it| self.sampled(it, dtype, extents)).collect();
            }
            Sampled::Tensor(wanted) => wanted,
        };
        let extent = |it: &Extent| match it {
            Extent::Fixed(extent) => (*extent).into(),
            Extent::Drawn(name) => extents[name.as_str()],
        };
        let (shape, dtype) = (
            Vec::from_iter(wanted.shape.iter().map(extent)),
            wanted.dtype.map_or(dtype, |it| it.0),
        );
        let count = opdock_base::layout::count(&shape).ok().filter(|&count| count <= 1 << 24)?;
        let Some([low, high]) = wanted.range else {
            return upload(&self.elements(dtype, &shape), &shape);
        };
        let words = (0..count as usize).map(|_| match low + (high - low) * self.random.f64() {
            real if dtype.is_float() => real.to_bits(),
            real => real.floor() as i64 as u64,
        });
        upload(&Storage::from_words(dtype, words), &shape)
    }
}
