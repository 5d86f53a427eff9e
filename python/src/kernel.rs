//! An operator of the table, as the callable that PyTorch's dispatcher is given.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use opdock::internal::framework;
use opdock::{DType, Error, Operator, Route, Scalar, Tensor, Value};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use crate::arguments::{Kind, Outline, Reader, Stop};
use crate::error::raise;
use crate::runtime;
use crate::torch::Torch;

type Object<'py> = Bound<'py, PyAny>;

const ROUTES: [Route; 5] =
    [Route::View, Route::Native, Route::Program, Route::Composite, Route::Host];

/// The name and schema of every operator, those that plugins have brought included.
#[pyfunction]
pub(crate) fn operators() -> PyResult<Vec<(&'static str, String)>> {
    let operators = runtime::meta()?.operators();
    Ok(operators.into_iter().map(|operator| (operator.name(), operator.schema())).collect())
}

/// Calls one operator. All that follows from its schema is worked out once, by `_register.py`.
#[pyclass(frozen, module = "opdock._native")]
pub(crate) struct Kernel {
    torch: &'static Torch,
    operator: &'static Operator,
    pointwise: bool,
    parameters: Vec<(String, Kind)>,
    /// For each result, the position of the argument that it is, if it is one.
    returns: Vec<Option<usize>>,
    /// It writes to the list that is its first argument, of which autograd does not learn.
    writes_list: bool,
    /// Takes a call that opdock refuses: the reason, whether that makes the call invalid and not
    /// just unsupported, the arguments and the keyword arguments.
    otherwise: Py<PyAny>,
    calls: [AtomicU64; ROUTES.len()],
}

#[pymethods]
impl Kernel {
    #[new]
    fn new(
        name: &str,
        parameters: Vec<(String, String)>,
        returns: Vec<Option<usize>>,
        writes_list: bool,
        otherwise: Py<PyAny>,
    ) -> PyResult<Self> {
        let parameters = parameters.into_iter().map(|(name, ty)| Ok((name, Kind::of(&ty)?)));
        let operator = runtime::meta()?.operator(name).map_err(raise)?;
        Ok(Self {
            torch: Torch::get()?,
            operator,
            pointwise: framework::is_pointwise(operator),
            parameters: parameters.collect::<PyResult<_>>()?,
            returns,
            writes_list,
            otherwise,
            calls: Default::default(),
        })
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (reason, invalid) = match self.run(args, kwargs) {
            Ok(result) => return Ok(result),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Unsupported(reason)) => (reason, false),
            Err(Stop::Invalid(reason)) => (reason, true),
        };
        let kwargs = kwargs.cloned().unwrap_or_else(|| PyDict::new(args.py()));
        self.otherwise.bind(args.py()).call1((reason, invalid, args, kwargs))
    }

    /// The shape, strides and dtype of each tensor that a call would give. Its arguments are all
    /// positional, with such a triple for each tensor.
    fn infer(&self, py: Python<'_>, args: Vec<Object<'_>>) -> PyResult<Vec<Outline>> {
        let (meta, mut reader) = (runtime::meta()?, Reader::new(self.torch));
        let values = args.iter().zip(&self.parameters);
        let values = values.map(|(object, (_, kind))| reader.outlined(*kind, object, &meta));
        let values = values.collect::<Result<_, _>>().map_err(|stop| match stop {
            Stop::Unsupported(reason) | Stop::Invalid(reason) => PyTypeError::new_err(reason),
            Stop::Failed(error) => error,
        })?;
        let results = framework::call(self.operator, &meta, values, &[]).map_err(raise)?;
        let tensors = results.iter().flat_map(Value::tensors);
        let dtype = |tensor| self.torch.dtype(py, Tensor::dtype(tensor));
        Ok(tensors.map(|own| (own.shape().to_vec(), own.strides().to_vec(), dtype(own))).collect())
    }

    /// The calls on each route that has any. With `reset`, the count starts again.
    fn calls(&self, reset: bool) -> BTreeMap<&'static str, u64> {
        let counts = self.calls.iter().map(|count| match reset {
            true => count.swap(0, Ordering::Relaxed),
            false => count.load(Ordering::Relaxed),
        });
        ROUTES.map(Route::name).into_iter().zip(counts).filter(|&(_, count)| count > 0).collect()
    }
}

impl Kernel {
    #[inline]
    fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Object<'py>, Stop> {
        let (py, mut reader) = (args.py(), Reader::new(self.torch));
        let mut values = SmallVec::<[Value; 4]>::new();
        for (object, (_, kind)) in args.iter_borrowed().zip(&self.parameters) {
            values.push(reader.read(*kind, &object)?);
        }
        let mut named = Vec::new();
        for (key, object) in kwargs.filter(|kwargs| !kwargs.is_empty()).into_iter().flatten() {
            let key = key.extract::<&str>()?;
            let parameter = self.parameters.iter().rfind(|(name, _)| name == key);
            let (name, kind) = parameter.ok_or_else(|| PyTypeError::new_err(key.to_owned()))?;
            named.push((name.as_str(), reader.read(*kind, &object)?));
        }

        let (operator, device) = (self.operator, reader.device()?);
        // The commonest calls need no binding, since the dispatcher has checked their types.
        let direct = self.pointwise
            && named.is_empty()
            && matches!(values[..], [Value::Tensor(_), ..])
            && !values.iter().any(|value| matches!(value, Value::None));
        let call = || {
            Route::of(|| match direct {
                true => framework::apply(operator, &values).map(|new| smallvec![new.into()]),
                false => {
                    framework::call(operator, device, values.into_vec(), &named).map(Into::into)
                }
            })
        };
        let (results, route) = if reader.is_small() { call() } else { py.detach(call) };
        let results: SmallVec<[Value; 1]> = results.map_err(|error| match error {
            Error::Invalid { reason, .. } => Stop::Invalid(reason),
            error => Stop::Failed(raise(error)),
        })?;
        if !reader.typed && self.misses_default_dtype(py, &results)? {
            return Err(Stop::Unsupported("the default dtype is not float32".into()));
        }
        if let Some(index) = ROUTES.iter().position(|&known| known == route) {
            self.calls[index].fetch_add(1, Ordering::Relaxed);
        }
        if self.writes_list {
            self.torch.increment_version.call1(py, (args.get_item(0)?,))?;
        }
        Ok(self.give(args, &results)?)
    }

    /// Where nothing else decides, the host makes f32, and PyTorch its default dtype.
    fn misses_default_dtype(&self, py: Python<'_>, results: &[Value]) -> PyResult<bool> {
        let mut tensors = results.iter().flat_map(Value::tensors);
        Ok(tensors.any(|tensor| tensor.dtype() == DType::F32)
            && self.torch.default_data_type(py)?.dtype() != Some(DType::F32))
    }

    #[inline]
    fn give<'py>(&self, args: &Bound<'py, PyTuple>, results: &[Value]) -> PyResult<Object<'py>> {
        let py = args.py();
        let mut objects = self.returns.iter().zip(results).map(|(argument, result)| {
            argument.map_or_else(|| self.wrap(py, result), |position| args.get_item(position))
        });
        if self.returns.len() < 2 {
            return objects.next().unwrap_or_else(|| Ok(py.None().into_bound(py)));
        }
        Ok(PyTuple::new(py, objects.collect::<PyResult<Vec<_>>>()?)?.into_any())
    }

    fn wrap<'py>(&self, py: Python<'py>, result: &Value) -> PyResult<Object<'py>> {
        match *result {
            Value::Tensor(ref tensor) => self.torch.wrap(py, tensor),
            Value::List(ref items) => {
                let items = items.iter().map(|item| self.wrap(py, item));
                Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
            Value::Number(Scalar::Bool(flag)) => flag.into_bound_py_any(py),
            Value::Number(Scalar::Int(integer)) => integer.into_bound_py_any(py),
            Value::Number(real) => real.to_f64().into_bound_py_any(py),
            _ => Ok(py.None().into_bound(py)),
        }
    }
}
