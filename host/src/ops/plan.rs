//! What an operator's meta function is given, and what it returns.

use opdock_base::layout::Layout;
use opdock_base::{ensure, invalid};
use opdock_plugin::DType;

use super::router::host::Reach;
use crate::ops::device::RandomStream;
use crate::ops::value::{FromValues, IntoValues};
use crate::{Device, MemoryFormat, Result, Tensor, Value};

/// Validates a call from shapes, dtypes and numbers alone, and plans it. It touches no data.
pub(crate) type MetaFn = for<'a> fn(Args<'a>) -> Result<Plan<'a>>;

/// A call whose arguments have their schema's types, with the defaults filled in.
#[derive(Clone, Copy)]
pub(crate) struct Args<'a> {
    /// Where its tensors are, and its results go.
    pub(crate) device: &'a Device,
    pub(crate) values: &'a [Value],
    /// Its random bits, if the operator is entered as random.
    pub(crate) stream: RandomStream,
}

impl<'a> Args<'a> {
    /// The leading arguments as a tuple, such as `(&Tensor, Option<Dims>, bool)`.
    pub(crate) fn unpack<T: FromValues<'a>>(self) -> Result<T> {
        T::from_values(self.values)
    }

    /// The arguments after the first `count`.
    pub(crate) fn skip(self, count: usize) -> Self {
        Self { values: &self.values[count..], ..self }
    }
}

/// One result of a call, before it exists.
#[derive(Clone)]
pub(crate) enum OutputMeta {
    /// A new tensor.
    Tensor { layout: Layout, dtype: DType },
    /// A new tensor whose size depends on the data. It is contiguous unless [`Plan::arranged`].
    Dynamic { dtype: DType, rank: usize },
    /// The mutated argument with that index.
    Argument(usize),
    /// A list of new tensors.
    List(Vec<OutputMeta>),
    /// A result that the call does not want.
    Absent,
}

impl OutputMeta {
    /// A contiguous tensor.
    pub(crate) fn new(shape: &[i64], dtype: DType) -> Result<Self> {
        Self::in_format(shape, dtype, MemoryFormat::Contiguous)
    }

    pub(crate) fn in_format(shape: &[i64], dtype: DType, format: MemoryFormat) -> Result<Self> {
        Ok(Self::Tensor { layout: Layout::in_format(shape, format)?, dtype })
    }

    /// A tensor with the shape of another, and its order of dimensions.
    pub(crate) fn like(tensor: &Tensor, dtype: DType) -> Result<Self> {
        Ok(Self::Tensor { layout: tensor.layout().like(MemoryFormat::Preserve)?, dtype })
    }

    pub(crate) fn dtype(&self) -> Option<DType> {
        match self {
            Self::Tensor { dtype, .. } | Self::Dynamic { dtype, .. } => Some(*dtype),
            Self::List(items) => items.first()?.dtype(),
            Self::Argument(_) | Self::Absent => None,
        }
    }

    pub(crate) fn is_dynamic(&self) -> bool {
        matches!(self, Self::Dynamic { .. })
    }

    /// The bytes of its new tensors, as far as they are known.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Tensor { layout, dtype } => layout.numel() as usize * dtype.size(),
            Self::List(items) => items.iter().map(Self::bytes).fold(0, usize::saturating_add),
            _ => 0,
        }
    }

    /// What it is on a device without data.
    pub(crate) fn without_data(&self, device: &Device, arguments: &[Value]) -> Result<Value> {
        ensure!(
            !self.is_dynamic(),
            "the size of a result depends on the data, and {device} has none"
        );
        if let Self::Argument(index) = *self {
            Ok(arguments[index].clone())
        } else {
            self.allocate(device, true)
        }
    }

    pub(crate) fn has_empty_tensor(&self) -> bool {
        match self {
            Self::Tensor { layout, .. } => layout.numel() == 0,
            Self::List(items) => items.iter().any(Self::has_empty_tensor),
            _ => false,
        }
    }

    /// Its new tensors with unspecified elements: in its own layout, or else contiguous.
    pub(crate) fn allocate(&self, device: &Device, own_layout: bool) -> Result<Value> {
        match self {
            Self::Tensor { layout, dtype } if own_layout => {
                Tensor::allocate(device, layout.clone(), *dtype).map(Value::Tensor)
            }
            Self::Tensor { layout, dtype } => {
                Tensor::empty(device, layout.shape(), *dtype).map(Value::Tensor)
            }
            Self::List(items) => {
                items.iter().map(|item| item.allocate(device, own_layout)).collect()
            }
            _ => Ok(Value::None),
        }
    }

    /// Makes a definition's result what this promises: its dtype, its strides, and a storage that
    /// no argument or other result has.
    pub(super) fn conform(&self, result: Value, taken: &impl Fn(&Tensor) -> bool) -> Result<Value> {
        let (layout, dtype, tensor) = match (self, result) {
            (Self::Absent, _) => return Ok(Value::None),
            (Self::Argument(_), result) => return Ok(result),
            (Self::List(metas), Value::List(items)) if metas.len() == items.len() => {
                return metas
                    .iter()
                    .zip(items)
                    .map(|(meta, item)| meta.conform(item, taken))
                    .collect();
            }
            (Self::Tensor { layout, dtype }, Value::Tensor(tensor))
                if tensor.shape() == layout.shape() =>
            {
                (layout.clone(), *dtype, tensor)
            }
            (Self::Dynamic { dtype, rank }, Value::Tensor(tensor)) if tensor.rank() == *rank => {
                (Layout::contiguous(tensor.shape())?, *dtype, tensor)
            }
            (_, result) => {
                panic!("a definition returned {result:?}, which its meta function did not plan")
            }
        };
        // A view of a larger temporary would keep all of that alive.
        let owns_storage = tensor.numel() == 0
            || (tensor.fills_storage()
                && tensor.layout().overlap(&layout) == opdock_base::layout::Overlap::Same);
        if tensor.dtype() == dtype && owns_storage && !taken(&tensor) {
            return tensor.with_layout(layout).map(Value::Tensor);
        }
        let copy = Tensor::allocate(tensor.device(), layout, dtype)?;
        copy.copy_(&tensor).map(|()| copy.into())
    }
}

pub(super) type Deferred<'a, T> = Box<dyn FnOnce() -> Result<T> + 'a>;

/// How a call is computed where the driver has no kernel for it.
pub(crate) enum Body<'a> {
    /// A definition that runs on the host as a whole, if its parts would not stay on the device.
    Composite(Deferred<'a, Vec<Value>>),
    /// A definition whose parts each take their own route.
    Stepwise(Deferred<'a, Vec<Value>>),
    /// It is a core kernel, which only the host can stand in for.
    Core(Reach),
}

/// The dense layout of a result, given its shape.
type Arrangement<'a> = Box<dyn FnOnce(&[i64]) -> Result<Layout> + 'a>;

/// The results that a valid call will have, and its definition.
pub(crate) struct Plan<'a> {
    pub(super) metas: Vec<OutputMeta>,
    /// Where the results go, if not where the arguments are.
    pub(super) device: Option<&'a Device>,
    pub(super) check: Option<Deferred<'a, ()>>,
    pub(super) arrangement: Option<Arrangement<'a>>,
    pub(super) body: Body<'a>,
}

impl<'a> Plan<'a> {
    /// `definition` returns a tensor, or a tuple with a value for each of `metas`. It may leave them in a
    /// wider dtype or another layout, or be a view of an argument: the router converts and copies.
    ///
    /// It does not run if a native kernel does, or if the call mutates nothing and no result has
    /// elements. It may be given tensors without data, to find its route.
    ///
    /// It should write each mutated argument in one step, after all that needs memory.
    pub(crate) fn new<T: IntoValues>(
        metas: impl Into<Vec<OutputMeta>>,
        definition: impl FnOnce() -> Result<T> + 'a,
    ) -> Self {
        Self {
            metas: metas.into(),
            device: None,
            check: None,
            arrangement: None,
            body: Body::Composite(Box::new(|| definition().map(T::into_values))),
        }
    }

    /// The call of a core kernel, which has no definition.
    pub(super) fn core(metas: impl Into<Vec<OutputMeta>>, reach: Reach) -> Self {
        Self {
            metas: metas.into(),
            device: None,
            check: None,
            arrangement: None,
            body: Body::Core(reach),
        }
    }

    /// Lets each part of the definition take its own route. That suits one that is a single launch,
    /// whose trip moves only what it reads and writes.
    pub(crate) fn stepwise(self) -> Self {
        let Body::Composite(definition) = self.body else { return self };
        Self { body: Body::Stepwise(definition), ..self }
    }

    /// Its check and its definition, for a caller that routes them itself.
    pub(super) fn into_parts(self) -> (Option<Deferred<'a, ()>>, Deferred<'a, Vec<Value>>) {
        let definition = match self.body {
            Body::Composite(definition) | Body::Stepwise(definition) => definition,
            Body::Core(_) => Box::new(|| Err(invalid!("a core kernel has no definition"))),
        };
        (self.check, definition)
    }

    /// Puts the results on a device that the caller chose.
    pub(super) fn on(self, device: &'a Device) -> Self {
        Self { device: Some(device), ..self.stepwise() }
    }

    /// Gives the first result, which is [dynamic](OutputMeta::Dynamic), a layout other than the contiguous.
    pub(super) fn arranged(self, layout: impl FnOnce(&[i64]) -> Result<Layout> + 'a) -> Self {
        Self { arrangement: Some(Box::new(layout)), ..self }
    }

    /// Adds a check of the caller's data, such as its indices. It runs before any kernel, unless the
    /// application has [opted out](crate::Runtime::set_index_checks).
    pub(crate) fn checking(self, check: impl FnOnce() -> Result<()> + 'a) -> Self {
        Self { check: Some(Box::new(check)), ..self }
    }
}
