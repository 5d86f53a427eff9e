//! The arguments of a call, from Python objects to the host's values.

use opdock::internal::framework;
use opdock::{DType, Device, MAX_RANK, Scalar, Value};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList};

use crate::error::raise;
use crate::torch::{self, Torch};
use crate::{dlpack, handles, runtime};

const SMALL_ELEMENTS: i64 = 1 << 12;

/// What an argument is, or each item of it if it is a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Tensor,
    Number,
    Text,
    DType,
    MemoryFormat,
    Device,
    Layout,
    Generator,
}

impl Kind {
    /// The kind of a type in a schema, such as `Tensor(a!)[]` or `int?`.
    pub(crate) fn of(ty: &str) -> PyResult<Self> {
        Ok(match ty.split(['(', '[', '?']).next().unwrap_or(ty) {
            "Tensor" => Self::Tensor,
            "Scalar" | "int" | "SymInt" | "float" | "bool" => Self::Number,
            "str" => Self::Text,
            "ScalarType" => Self::DType,
            "MemoryFormat" => Self::MemoryFormat,
            "Device" => Self::Device,
            "Layout" => Self::Layout,
            "Generator" => Self::Generator,
            _ => return Err(PyValueError::new_err(format!("the type {ty} is unknown"))),
        })
    }
}

/// The shape, strides and `torch.dtype` of a tensor that has no data.
pub(crate) type Outline = (Vec<i64>, Vec<i64>, Py<PyAny>);

/// Why a call did not run in the host.
pub(crate) enum Stop {
    /// It is beyond what opdock computes with, such as a complex tensor. Nothing has changed.
    Unsupported(String),
    /// The operator's entry holds it for the caller's mistake. Nothing has changed.
    Invalid(String),
    /// Anything else, which no other route may hide.
    Failed(PyErr),
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Failed(error)
    }
}

#[cold]
fn unsupported(reason: &str) -> Stop {
    Stop::Unsupported(reason.to_owned())
}

#[cold]
fn unknown(object: &Bound<'_, PyAny>) -> Stop {
    Stop::Unsupported(format!("opdock does not compute with {object}"))
}

/// Reads the arguments of one call, and sums them up.
pub(crate) struct Reader {
    torch: &'static Torch,
    /// The index of the first device among them.
    device: Option<usize>,
    /// A floating-point tensor or a dtype is among them, so the default dtype plays no part.
    pub(crate) typed: bool,
    /// Of all their tensors.
    elements: i64,
}

impl Reader {
    pub(crate) fn new(torch: &'static Torch) -> Self {
        Self { torch, device: None, typed: false, elements: 0 }
    }

    /// Whether letting other threads run meanwhile would cost much beside the call itself. A call
    /// with no tensor may make one of any size.
    pub(crate) fn is_small(&self) -> bool {
        (1..SMALL_ELEMENTS).contains(&self.elements)
    }

    pub(crate) fn device(&self) -> PyResult<&'static Device> {
        runtime::device(self.device.unwrap_or(0))
    }

    #[inline]
    pub(crate) fn read(&mut self, kind: Kind, object: &Bound<'_, PyAny>) -> Result<Value, Stop> {
        let Ok(list) = object.cast_exact::<PyList>() else { return self.item(kind, object) };
        let mut items = Vec::with_capacity(list.len());
        for item in list {
            items.push(self.item(kind, &item)?);
        }
        Ok(Value::List(items))
    }

    /// As [`read`](Self::read), with an [`Outline`] for each tensor, which is made on `meta`.
    pub(crate) fn outlined(
        &mut self,
        kind: Kind,
        object: &Bound<'_, PyAny>,
        meta: &Device,
    ) -> Result<Value, Stop> {
        if let Ok(list) = object.cast_exact::<PyList>() {
            return list.iter().map(|item| self.outlined(kind, &item, meta)).collect();
        }
        match (kind, object.extract::<Outline>()) {
            (Kind::Device, _) => Ok(meta.into()),
            (Kind::Tensor, Ok((shape, strides, dtype))) => {
                let dtype = self.dtype(dtype.bind(object.py()))?;
                Ok(framework::allocate(meta, &shape, &strides, dtype).map_err(raise)?.into())
            }
            _ => self.item(kind, object),
        }
    }

    fn dtype(&mut self, object: &Bound<'_, PyAny>) -> Result<DType, Stop> {
        self.typed = true;
        self.torch.data_type(object).and_then(|known| known.dtype()).ok_or_else(|| unknown(object))
    }

    #[inline]
    fn item(&mut self, kind: Kind, object: &Bound<'_, PyAny>) -> Result<Value, Stop> {
        let torch = self.torch;
        let unknown = || unknown(object);
        Ok(match kind {
            _ if object.is_none() => Value::None,
            Kind::Tensor if torch.is_tensor(object) => self.tensor(object)?,
            // PyTorch unwraps the numbers that it wrapped as tensors.
            Kind::Tensor | Kind::Number => Value::Number(number(object).ok_or_else(unknown)?),
            Kind::Text => object.extract::<&str>()?.into(),
            Kind::DType => self.dtype(object)?.into(),
            Kind::MemoryFormat => torch.format(object).ok_or_else(unknown)?.into(),
            Kind::Device => {
                // With no tensor before it, this is what brought the call here.
                if self.device.is_some() && !torch::is_opdock(object)? {
                    return Err(unsupported("it asks for a device that is not opdock's"));
                }
                let index = torch::device_index(object)?;
                self.device.get_or_insert(index);
                runtime::device(index)?.into()
            }
            Kind::Layout if object.is(&torch.strided) => Value::None,
            Kind::Layout => return Err(unknown()),
            Kind::Generator => return Err(unsupported("it is given a generator of the CPU")),
        })
    }

    #[inline]
    fn tensor(&mut self, object: &Bound<'_, PyAny>) -> Result<Value, Stop> {
        let read = self.torch.exchange.describe(object, |described| {
            if described.device_type != dlpack::EXTENSION {
                return Err(unsupported("a tensor is not on opdock"));
            } else if described.shape.len() > MAX_RANK {
                return Err(Stop::Unsupported(format!("a tensor's rank is over {MAX_RANK}")));
            } else if described.data.is_null() && !described.shape.contains(&0) {
                return Err(unsupported("a tensor has no data"));
            }
            let dtype = described.data_type.dtype();
            let dtype =
                dtype.ok_or_else(|| unsupported("opdock does not compute in a tensor's dtype"))?;
            self.typed |= dtype.is_float();
            self.device.get_or_insert(described.device_index);
            let tensor = handles::tensor(described, dtype)?;
            self.elements = self.elements.saturating_add(tensor.numel());
            Ok(tensor.into())
        });
        // PyTorch cannot describe a sparse or quantized tensor, for example.
        read.unwrap_or_else(|_| Err(unsupported("a tensor is not dense")))
    }
}

#[inline]
fn number(object: &Bound<'_, PyAny>) -> Option<Scalar> {
    if object.is_exact_instance_of::<PyInt>() {
        object.extract().ok().map(Scalar::Int)
    } else if let Ok(real) = object.cast_exact::<PyFloat>() {
        Some(Scalar::Float(real.value()))
    } else {
        object.cast_exact::<PyBool>().ok().map(|flag| Scalar::Bool(flag.is_true()))
    }
}
