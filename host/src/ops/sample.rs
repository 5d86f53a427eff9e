//! Sample calls and error bounds, which conformance, the listing of routes and the tests share.

use std::ops::{Range, RangeInclusive};

use opdock_base::layout::{self, Dims};
use opdock_plugin::DType;

use super::table::Definition;
use super::{Operator, foreach, pointwise};
use crate::{Device, Error, Result, Route, Scalar, Tensor, Value};

/// How far a result may be from the reference's. Integers and bools are always exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bound {
    /// Elements are moved or chosen, not computed.
    Exact,
    /// The bounds of the instructions, propagated through the programs of the definition.
    Propagated,
    /// Rounding errors scaled by the size of the terms and the length of the sums.
    Sums,
    /// As [`Sums`](Self::Sums), and what it computes for a product may be rounded to f16 or bf16.
    RoundedFactors,
}

/// Draws the leading arguments of one call. A draw may be invalid, for a dtype that the operator
/// refuses, say. It should have one right answer.
pub(super) type Samples = fn(&mut Sampler<'_>) -> Result<Vec<Value>>;

/// Gives the bytes of that many elements.
pub(super) type Elements<'a> = &'a dyn Fn(DType, usize) -> Vec<u8>;

/// A list of values of mixed types.
macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::Value::from($value)),*] };
}

pub(super) use values;

/// A seeded source of arguments. Its tensors are contiguous.
pub(crate) struct Sampler<'a> {
    random: fastrand::Rng,
    pub(crate) device: &'a Device,
    /// The dtype under test.
    pub(crate) dtype: DType,
    /// About the most elements in one tensor.
    pub(crate) size: i64,
    /// Whether [`tensor`](Self::tensor) holds NaN, infinities and extreme values here and there.
    pub(crate) special: bool,
    /// Whether the operands of a pointwise operator may differ in shape.
    pub(super) broadcasts: bool,
    /// Whether a [`shape`](Self::shape) has `size` itself as an extent, and small ones beside it.
    pub(super) long: bool,
    /// Supplies the bytes of a [`tensor`](Self::tensor), in place of this sampler.
    pub(super) elements: Option<Elements<'a>>,
}

impl<'a> Sampler<'a> {
    pub(crate) fn new(device: &'a Device, dtype: DType, seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            device,
            dtype,
            size: 64,
            special: false,
            broadcasts: true,
            long: false,
            elements: None,
        }
    }

    /// For the calls that show an operator's route.
    pub(crate) fn small(device: &'a Device, dtype: DType, seed: u64) -> Self {
        Self { size: 16, broadcasts: false, ..Self::new(device, dtype, seed) }
    }

    pub(crate) fn int(&mut self, range: RangeInclusive<i64>) -> i64 {
        self.random.i64(range)
    }

    pub(crate) fn real(&mut self, range: Range<f64>) -> f64 {
        range.start + self.random.f64() * (range.end - range.start)
    }

    pub(crate) fn flag(&mut self) -> bool {
        self.random.bool()
    }

    pub(crate) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    pub(crate) fn shuffle<T>(&mut self, items: &mut [T]) {
        self.random.shuffle(items);
    }

    /// A value half of the time.
    pub(crate) fn maybe<T>(
        &mut self,
        draw: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.flag().then(|| draw(self)).transpose()
    }

    /// A small number of the kind of the dtype under test.
    pub(crate) fn number(&mut self) -> Scalar {
        self.element(self.dtype, -4.0..4.0)
    }

    /// A shape with elements, of one of those ranks. The extents differ widely, and some are 1.
    pub(crate) fn shape(&mut self, ranks: RangeInclusive<i64>) -> Dims {
        let mut room = self.size;
        let mut shape: Dims = (0..self.int(ranks))
            .rev()
            .map(|left| {
                if self.long {
                    return if left == 0 { self.size } else { self.pick(&[1, 1, 2, 3]) };
                }
                let most = if left == 0 {
                    room
                } else {
                    (room as f64).powf(self.real(0.2..0.9)).ceil() as i64
                };
                let extent = self.int(1..=most.max(1));
                room /= extent;
                extent
            })
            .collect();
        self.shuffle(&mut shape);
        shape
    }

    /// A dimension of a tensor of that rank, counted from either end.
    pub(crate) fn dim(&mut self, rank: usize) -> i64 {
        self.int(-(rank.max(1) as i64)..=rank.max(1) as i64 - 1)
    }

    /// A tensor of the dtype under test.
    pub(crate) fn tensor(&mut self, shape: &[i64]) -> Result<Tensor> {
        if let Some(elements) = self.elements {
            let bytes = elements(self.dtype, layout::count(shape)? as usize);
            return Tensor::from_bytes(self.device, &bytes, shape, self.dtype);
        }
        self.filled(shape, self.dtype, |s| match s.special && s.random.u8(..8) == 0 {
            true => s.special_element(),
            false => s.element(s.dtype, -8.0..8.0),
        })
    }

    /// A tensor of the dtype under test, with every element in that range.
    pub(crate) fn tensor_in(&mut self, shape: &[i64], range: Range<f64>) -> Result<Tensor> {
        self.tensor_of(shape, self.dtype, range)
    }

    /// A tensor of any dtype with every element in that range: indices, say, or a mask.
    pub(crate) fn tensor_of(
        &mut self,
        shape: &[i64],
        dtype: DType,
        range: Range<f64>,
    ) -> Result<Tensor> {
        self.filled(shape, dtype, |s| s.element(dtype, range.clone()))
    }

    /// A tensor whose elements are drawn in row-major order.
    pub(crate) fn filled(
        &mut self,
        shape: &[i64],
        dtype: DType,
        mut draw: impl FnMut(&mut Self) -> Scalar,
    ) -> Result<Tensor> {
        let numbers: Vec<Scalar> = (0..layout::count(shape)?).map(|_| draw(self)).collect();
        Tensor::from_scalars(self.device, &numbers, shape, dtype)
    }

    fn element(&mut self, dtype: DType, range: Range<f64>) -> Scalar {
        match dtype {
            DType::Bool => self.flag().into(),
            DType::U8 => (self.real(range).abs() as i64).into(),
            _ if dtype.is_integer() => (self.real(range).floor() as i64).into(),
            _ => self.real(range).into(),
        }
    }

    fn special_element(&mut self) -> Scalar {
        let (lowest, highest) = Scalar::finite_range(self.dtype);
        if !self.dtype.is_float() {
            return self.pick(&[
                lowest,
                highest,
                (highest.to_i64() - 1).into(),
                (highest.to_i64() / 3).into(),
                0.into(),
            ]);
        }
        let magnitude = self.pick(&[
            f64::NAN,
            f64::INFINITY,
            highest.to_f64(),
            0.0,
            0.5,
            1.0,
            2.5,
            50.0,
            1e-4,
            1e-20,
        ]);
        if self.flag() { magnitude } else { -magnitude }.into()
    }
}

impl Operator {
    /// All the arguments of one call, which may be invalid.
    pub(crate) fn sample(&self, sampler: &mut Sampler<'_>) -> Result<Vec<Value>> {
        let leading = match (self.samples, self.definition) {
            (Some(samples), _) => samples(sampler)?,
            (None, Definition::Pointwise(entry)) => pointwise::sample(self, entry, sampler)?,
            (None, Definition::Foreach(entry)) => foreach::sample(self, entry, sampler)?,
            (None, _) => Vec::new(),
        };
        self.schema.bind(leading, &[], true)
    }
}

impl Device {
    /// For each operator, the slowest route that calls on contiguous tensors in each of `dtypes` would take, or
    /// `None` if it refuses that dtype. No kernel runs, so a driver may still decline a call.
    pub fn routes(
        &self,
        operators: impl IntoIterator<Item = &'static Operator>,
        dtypes: &[DType],
    ) -> Result<Vec<Vec<Option<Route>>>> {
        const DRAWS: u64 = 8;
        let stand_in = self.new_stand_in()?;
        let route = |operator: &'static Operator, dtype, seed| {
            let mut sampler = Sampler::small(&stand_in, dtype, seed);
            let call = operator
                .sample(&mut sampler)
                .map(|arguments| Route::apart(|| operator.call(&stand_in, arguments, &[])));
            match call {
                Ok((Ok(_), route)) => Some(route),
                Ok((Err(Error::Strict { .. }), _)) => Some(Route::Host),
                _ => None,
            }
        };
        let slowest = |operator: &'static Operator, dtype| match operator.definition {
            Definition::Custom => crate::custom::route(operator, self, dtype),
            _ => (0..DRAWS).filter_map(|seed| route(operator, dtype, seed)).max(),
        };
        Ok(operators
            .into_iter()
            .map(|operator| dtypes.iter().map(|&dtype| slowest(operator, dtype)).collect())
            .collect())
    }
}
