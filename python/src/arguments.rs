//! The arguments of a call, from PyTorch's values to the host's.

use std::slice;

use opdock::internal::framework;
use opdock::{DType, MAX_RANK, MemoryFormat, Scalar, Value};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{Stop, raise};
use crate::interface::{Item, META, Tag};
use crate::{handles, runtime};

/// PyTorch's numbers for them, which its saved files fix.
const DTYPES: [(DType, i32); 10] = [
    (DType::F32, 6),
    (DType::I64, 4),
    (DType::Bool, 11),
    (DType::BF16, 15),
    (DType::F16, 5),
    (DType::F64, 7),
    (DType::I32, 3),
    (DType::I16, 2),
    (DType::I8, 1),
    (DType::U8, 0),
];

/// In the order of PyTorch's numbers.
const FORMATS: [MemoryFormat; 4] = [
    MemoryFormat::Contiguous,
    MemoryFormat::Preserve,
    MemoryFormat::ChannelsLast,
    MemoryFormat::ChannelsLast3d,
];

pub(crate) fn code_of(dtype: DType) -> i32 {
    DTYPES.into_iter().find(|it| it.0 == dtype).expect("a known dtype").1
}

fn dtype_of(code: i32) -> Result<DType, Stop> {
    let known = DTYPES.into_iter().find(|it| it.1 == code);
    known.map(|it| it.0).ok_or_else(|| unsupported("opdock does not compute in this dtype"))
}

/// What an argument's integers stand for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain,
    DType,
    MemoryFormat,
    Layout,
    /// A generator for which the table's operator has no argument.
    ExtraGenerator,
}

impl Kind {
    /// That of a type in a schema, without its `[]` and `?`.
    pub(crate) fn of(ty: &str, takes_generator: bool) -> PyResult<Self> {
        Ok(match ty {
            "ScalarType" => Self::DType,
            "MemoryFormat" => Self::MemoryFormat,
            "Layout" => Self::Layout,
            "Generator" if !takes_generator => Self::ExtraGenerator,
            "Tensor" | "Scalar" | "int" | "SymInt" | "float" | "bool" | "str" | "Device"
            | "Generator" => Self::Plain,
            _ => return Err(PyValueError::new_err(format!("the type {ty} is unknown"))),
        })
    }
}

#[cold]
fn unsupported(reason: &str) -> Stop {
    Stop::Unsupported(reason.to_owned())
}

/// # Safety
///
/// Unless `length` is 0, `first` points to that many values, which outlive `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(first: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller promises it.
    if length == 0 { &[] } else { unsafe { slice::from_raw_parts(first, length) } }
}

/// Reads the arguments of one call, and sums them up.
#[derive(Default)]
pub(crate) struct Reader {
    /// The index of the first device among them.
    pub(crate) device: Option<i32>,
    /// A floating-point tensor or a dtype is among them, so the default dtype plays no part.
    pub(crate) typed: bool,
    /// The state of a generator among them.
    pub(crate) random: Option<(u64, u64)>,
}

impl Reader {
    /// # Safety
    ///
    /// The item's pointers are as its [`Tag`] says.
    #[inline]
    pub(crate) unsafe fn read(&mut self, kind: Kind, item: &Item) -> Result<Value, Stop> {
        let &Item { tag, word, items, strides, .. } = item;
        let length = item.length as usize;
        // SAFETY: the caller promises it, of a text.
        let text = || String::from_utf8_lossy(unsafe { array(items.cast(), length) });
        Ok(match (tag, kind) {
            (Tag::Tensor, _) => {
                // SAFETY: the caller promises it.
                let layout = unsafe { (array(items.cast(), length), array(strides, length)) };
                self.tensor(item, layout)?
            }
            (Tag::Int, Kind::DType) => {
                self.typed = true;
                dtype_of(word as i32)?.into()
            }
            (Tag::Int, Kind::MemoryFormat) => {
                (*FORMATS.get(word as usize).ok_or_else(|| unsupported("its format is new"))?)
                    .into()
            }
            (Tag::Int, Kind::Layout) if word == 0 => Value::None,
            (Tag::Int, Kind::Layout) => return Err(unsupported("its layout is not strided")),
            (Tag::Int, _) => Value::Number(Scalar::Int(word as i64)),
            (Tag::Real, _) => Value::Number(Scalar::Float(f64::from_bits(word))),
            (Tag::Bool, _) => Value::Number(Scalar::Bool(word != 0)),
            (Tag::Text, _) => Value::Text(text().into()),
            (Tag::Device, _) => {
                self.device.get_or_insert(item.device);
                runtime::device(item.device)?.into()
            }
            (Tag::List, _) => {
                let mut values = Vec::with_capacity(length);
                // SAFETY: the caller promises it, of the list and of its items.
                for item in unsafe { array(items.cast(), length) } {
                    // SAFETY: as above.
                    values.push(unsafe { self.read(kind, item) }?);
                }
                Value::List(values)
            }
            (Tag::Generator, _) => {
                self.random = Some((word, item.length));
                Value::None
            }
            (Tag::Foreign, _) => return Err(unsupported(&text())),
            (Tag::None | Tag::Argument, _) => Value::None,
        })
    }

    #[inline]
    fn tensor(&mut self, item: &Item, (shape, strides): (&[i64], &[i64])) -> Result<Value, Stop> {
        if shape.len() > MAX_RANK {
            return Err(Stop::Unsupported(format!("a tensor's rank is over {MAX_RANK}")));
        }
        let (dtype, handle) = (dtype_of(item.dtype)?, item.word as usize);
        self.typed |= dtype.is_float();
        self.device.get_or_insert(item.device);
        let tensor = if handle != 0 {
            handles::view(handle, shape, strides, dtype)?
        } else if item.device == META || shape.contains(&0) {
            let device = runtime::device(item.device)?;
            framework::allocate(device, shape, strides, dtype).map_err(raise)?
        } else {
            return Err(unsupported("a tensor has no data"));
        };
        Ok(tensor.into())
    }
}
