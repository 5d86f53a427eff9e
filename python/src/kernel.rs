//! An operator of the table, as PyTorch's dispatcher calls it.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use opdock::internal::framework;
use opdock::{DType, Error, Operator, Route, Scalar, Tensor, Value};
use pyo3::prelude::*;
use smallvec::{SmallVec, smallvec};

use crate::arguments::{Kind, Reader, array, code_of};
use crate::error::{Status, Stop, raise, reported};
use crate::interface::{Call, Item, META, Tag};
use crate::{handles, runtime};

const ROUTES: [Route; 5] =
    [Route::View, Route::Native, Route::Program, Route::Composite, Route::Host];

type Results = SmallVec<[Value; 1]>;

/// The name and schema of every operator, those that plugins have brought included.
#[pyfunction]
pub(crate) fn operators() -> PyResult<Vec<(&'static str, String)>> {
    let operators = runtime::device(META)?.operators();
    Ok(operators.into_iter().map(|operator| (operator.name(), operator.schema())).collect())
}

/// All that follows from an operator's schema, which `_register.py` works out once.
pub(crate) struct Binding {
    operator: &'static Operator,
    pointwise: bool,
    kinds: Vec<Kind>,
    /// For each result, the position of the argument that it is, if it is one.
    returns: Vec<Option<usize>>,
    calls: [AtomicU64; ROUTES.len()],
}

/// A [`Binding`]. That lasts for good, since another thread may be in a call when it is replaced.
#[pyclass(frozen, module = "opdock._native")]
pub(crate) struct Kernel(&'static Binding);

#[pymethods]
impl Kernel {
    #[new]
    fn new(name: &str, types: Vec<String>, returns: Vec<Option<usize>>) -> PyResult<Self> {
        let operator = runtime::device(META)?.operator(name).map_err(raise)?;
        let takes_generator = operator.schema().contains("Generator");
        let kinds = types.iter().map(|ty| Kind::of(ty, takes_generator));
        Ok(Self(Box::leak(Box::new(Binding {
            operator,
            pointwise: framework::is_pointwise(operator),
            kinds: kinds.collect::<PyResult<_>>()?,
            returns,
            calls: Default::default(),
        }))))
    }

    /// What the interface's `call` takes.
    #[getter]
    fn address(&self) -> usize {
        ptr::from_ref(self.0).expose_provenance()
    }

    /// The calls on each route that has any. With `reset`, the count starts again.
    fn calls(&self, reset: bool) -> BTreeMap<&'static str, u64> {
        let counts = self.0.calls.iter().map(|count| match reset {
            true => count.swap(0, Ordering::Relaxed),
            false => count.load(Ordering::Relaxed),
        });
        ROUTES.map(Route::name).into_iter().zip(counts).filter(|&(_, count)| count > 0).collect()
    }
}

/// # Safety
///
/// The call's fields, and those of its items, are as they are documented.
pub(crate) unsafe extern "C" fn call(binding: &Binding, call: &Call) -> Status {
    reported(|| {
        runtime::check_process()?;
        let (mut reader, mut values) = (Reader::default(), SmallVec::<[Value; 4]>::new());
        // SAFETY: the caller promises it.
        let items = unsafe { array(call.arguments, call.count) };
        for (item, &kind) in items.iter().zip(&binding.kinds) {
            // SAFETY: the caller promises it.
            let value = unsafe { reader.read(kind, item) }?;
            if kind != Kind::ExtraGenerator {
                values.push(value);
            }
        }
        let results = binding.run(&reader, values, call)?;
        // SAFETY: the caller promises that `give` takes `results`.
        let give = |item: &Item| unsafe { (call.give)(call.results, item) };
        for (n, (argument, result)) in binding.returns.iter().zip(&results).enumerate() {
            match (argument, result) {
                (&Some(position), _) => give(&Item::new(Tag::Argument, position as u64)),
                (_, Value::List(_)) => {
                    let all = result.tensors().map(|tensor| handed_over(tensor, false));
                    let all = all.collect::<PyResult<Vec<_>>>()?;
                    let (length, items) = (all.len() as u64, all.as_ptr().cast());
                    give(&Item { length, items, ..Item::new(Tag::List, 0) });
                }
                (_, Value::Tensor(tensor)) => give(&handed_over(tensor, n == 0)?),
                (_, &Value::Number(Scalar::Bool(flag))) => give(&Item::new(Tag::Bool, flag.into())),
                (_, &Value::Number(Scalar::Int(whole))) => give(&Item::new(Tag::Int, whole as u64)),
                (_, Value::Number(real)) => give(&Item::new(Tag::Real, real.to_f64().to_bits())),
                _ => give(&Item::new(Tag::None, 0)),
            }
        }
        Ok(())
    })
}

/// A new tensor, with the handle that PyTorch will release.
#[inline]
fn handed_over(tensor: &Tensor, is_main_result: bool) -> PyResult<Item> {
    let device = runtime::index_of(tensor.device())?;
    Ok(Item {
        tag: Tag::Tensor,
        device,
        dtype: code_of(tensor.dtype()),
        word: if device == META { 0 } else { handles::hold(tensor, is_main_result)? as u64 },
        length: tensor.shape().len() as u64,
        items: tensor.shape().as_ptr().cast(),
        strides: tensor.strides().as_ptr(),
    })
}

impl Binding {
    #[inline]
    fn run(
        &self,
        reader: &Reader,
        values: SmallVec<[Value; 4]>,
        call: &Call,
    ) -> Result<Results, Stop> {
        let (operator, index) = (self.operator, reader.device.unwrap_or(call.device));
        let device = runtime::device(index)?;
        // The commonest calls need no binding, since the dispatcher has checked their types.
        let direct = self.pointwise
            && matches!(values[..], [Value::Tensor(_), ..])
            && !values.iter().any(|value| matches!(value, Value::None));
        let (results, route) = Route::of(|| match direct {
            true => framework::apply(operator, &values).map(|new| smallvec![new.into()]),
            false => {
                framework::call(operator, device, values.into_vec(), reader.random).map(Into::into)
            }
        });
        let results: Results = results.map_err(|error| match error {
            Error::Invalid { reason, .. } => Stop::Invalid(reason),
            error => Stop::Failed(raise(error)),
        })?;
        // Where nothing else decides, the host makes f32, and PyTorch its default dtype.
        let mut dtypes = results.iter().flat_map(Value::tensors).map(Tensor::dtype);
        if !call.float_is_default && !reader.typed && dtypes.any(|dtype| dtype == DType::F32) {
            return Err(Stop::Unsupported("the default dtype is not float32".into()));
        }
        drop(dtypes);
        if let Some(slot) = ROUTES.iter().position(|&it| it == route).filter(|_| index != META) {
            self.calls[slot].fetch_add(1, Ordering::Relaxed);
        }
        Ok(results)
    }
}
