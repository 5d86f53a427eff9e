//! What a framework's binding needs of the host, where the framework keeps the views.

use opdock_base::Decline;
use opdock_base::layout::Layout;
use smallvec::SmallVec;

use crate::ops::device::RandomStream;
use crate::ops::forms;
use crate::ops::pointwise::{self, Term};
use crate::ops::router;
use crate::{DType, Device, Operator, Result, Route, Runtime, Tensor, Value};

/// As [`Device::call`], with no look-up and no copy of the arguments. A random operator draws from
/// the [`random_state`] that is given, or else takes the runtime's next.
#[inline]
pub fn call(
    operator: &'static Operator,
    device: &Device,
    arguments: Vec<Value>,
    random: Option<(u64, u64)>,
) -> Result<Vec<Value>> {
    operator.call_drawing(
        device,
        arguments,
        &[],
        random.map(|(seed, index)| RandomStream { seed, index }),
    )
}

/// Whether [`apply`] takes it.
pub fn is_pointwise(operator: &Operator) -> bool {
    !operator.custom && forms::form(operator).pointwise
}

/// Calls a pointwise operator with leading arguments that the framework has checked against the
/// schema, at least one of them a tensor. It gives no result if it works in place.
#[inline]
pub fn apply(operator: &Operator, arguments: &[Value]) -> Result<Option<Tensor>> {
    let terms: SmallVec<[Term<'_>; 4]> = arguments.iter().map(Term::from).collect();
    match terms[0] {
        Term::Tensor(target) if operator.schema.arguments[0].mutated => {
            pointwise::apply_(operator, target, &terms).map(|()| None)
        }
        _ => pointwise::apply(operator, &terms).map(Some),
    }
}

/// A tensor with unspecified elements, in a storage that just holds it.
pub fn allocate(device: &Device, shape: &[i64], strides: &[i64], dtype: DType) -> Result<Tensor> {
    Tensor::allocate(device, Layout::new(shape, strides, 0)?, dtype)
}

/// Any view of a tensor's storage, in any dtype.
#[inline]
pub fn view(
    base: &Tensor,
    shape: &[i64],
    strides: &[i64],
    offset: i64,
    dtype: DType,
) -> Result<Tensor> {
    let same = dtype == base.dtype()
        && offset == base.offset()
        && shape.iter().eq(base.shape())
        && strides.iter().eq(base.strides());
    if same {
        return Ok(base.clone());
    }
    base.reinterpret(Layout::new(shape, strides, offset)?, dtype)
}

/// Writes the bytes of a contiguous view that has elements.
pub fn upload(target: &Tensor, bytes: &[u8]) -> Result<()> {
    target.device().flush().upload(&router::caller(), target.as_view(), bytes)
}

/// Waits for queued work, and reads the bytes of a contiguous view that has elements.
pub fn download(source: &Tensor, bytes: &mut [u8]) -> Result<()> {
    source.device().flush().download(&router::caller(), source.as_view(), bytes)
}

/// Launches the deferred work, and does not wait for it.
pub fn launch_pending(device: &Device) {
    device.flush();
}

/// Counts a round trip that the framework is about to make, unless strict mode refuses it.
pub fn leave(device: &Device, operator: &'static str, reason: &str) -> Result<()> {
    let kernel = Operator::named(operator).ok().and_then(Operator::kernel_name);
    router::scoped(operator, kernel, device, || {
        device.flush().leave(&router::caller(), &Decline::Framework(reason.into()), || 0)?;
        router::note(Route::Host);
        Ok(())
    })
}

/// The seed, and the number of random calls since it was set.
pub fn random_state(runtime: &Runtime) -> (u64, u64) {
    let RandomStream { seed, index } = *runtime.settings.random.lock();
    (seed, index)
}

/// Takes the [`random_state`] for a call of the caller's own, and moves on to the next.
pub fn take_random_state(runtime: &Runtime) -> (u64, u64) {
    let RandomStream { seed, index } = runtime.settings.next_stream();
    (seed, index)
}

/// Goes back to a [`random_state`].
pub fn set_random_state(runtime: &Runtime, (seed, index): (u64, u64)) {
    *runtime.settings.random.lock() = RandomStream { seed, index };
}

/// Lowers [`peak_bytes_in_use`](crate::Counters::peak_bytes_in_use) to what is in use now.
pub fn reset_peak(device: &Device) {
    device.queue().reset_peak();
}
