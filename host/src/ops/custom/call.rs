//! One call of a custom operator.

use std::panic::{AssertUnwindSafe, catch_unwind};

use opdock_base::layout::Layout;
use opdock_base::{Decline, ensure, invalid, or_declined};
use rustc_hash::FxHashSet;

use super::catalog::{Body, Definition, Fake};
use super::function::Erased;
use super::schema::Returns;
use crate::ops::device::Purpose;
use crate::ops::dispatch::Executed;
use crate::ops::router::{self, host, native};
use crate::ops::schema::Kind;
use crate::ops::value::map_tensors;
use crate::ops::{Args, OutputMeta, Plan};
use crate::{DType, Device, Error, MemoryFormat, Operator, Result, Route, Tensor, Value};

/// Runs a user's code, and makes its panic an error.
pub(crate) fn caught<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let text = owned.or_else(|| panic.downcast_ref::<&str>().copied());
        Err(Error::panicked(text.unwrap_or("no message")))
    })
}

/// Refuses a call on a device where nothing implements the operator.
pub(crate) fn admit(operator: &Operator, device: &Device) -> Result<()> {
    let definition = device.catalog().definition(operator)?;
    if device.claim(operator.kernel).is_some() { Ok(()) } else { definition.check_device(device) }
}

/// The route of an operator that has no samples, from what the driver declares.
pub(crate) fn route(operator: &Operator, device: &Device, dtype: DType) -> Option<Route> {
    let definition = device.catalog().definition(operator).ok()?;
    if device.claim(operator.kernel).is_some_and(|claim| claim.takes(dtype)) {
        return Some(Route::Native);
    }
    let body = definition.body.as_ref().filter(|_| definition.check_device(device).is_ok())?;
    Some(if body.on_host { Route::Host } else { Route::Composite })
}

/// With the driver's kernel, or else by the definition.
pub(crate) fn call(operator: &'static Operator, args: Args<'_>) -> Result<Vec<Value>> {
    let Args { device, values, .. } = args;
    let definition = device.catalog().definition(operator)?;
    operator.check_arguments(args)?;
    operator.mutated(values).try_for_each(|tensor| tensor.check_writable("an argument"))?;
    let metas = match definition.fake {
        Some(_) => Some(definition.metas(operator, args)?),
        // Only a kernel needs its outputs beforehand.
        None => device.claim(operator.kernel).and_then(|_| definition.metas(operator, args).ok()),
    };
    router::guard_writes(operator.mutated(values), || match metas {
        None => definition.run(operator, args),
        Some(metas) => {
            let defined = || match definition.owner() {
                Some(owner) => run_restaged(operator, args, &metas, owner),
                None => {
                    let results = definition.run(operator, args)?;
                    check_planned(&metas, &results).map(|()| results)
                }
            };
            operator
                .execute(Plan::new(metas.clone(), defined), None, args)
                .map(Executed::into_results)
        }
    })
}

impl Definition {
    pub(super) fn check_device(&self, device: &Device) -> Result<()> {
        let driver = device.name().split(':').next().unwrap_or_default();
        match &self.device_types {
            Some(types) if !device.is_meta() && !types.iter().any(|known| known == driver) => {
                Err(invalid!("it is defined for the device types {types:?}, not for {device}"))
            }
            _ => Ok(()),
        }
    }

    /// The results of a call, from its shapes, dtypes and numbers alone.
    pub(super) fn metas(&self, operator: &Operator, args: Args<'_>) -> Result<Vec<OutputMeta>> {
        let function = match (&self.fake, &self.body) {
            (Some(Fake::Plugin(plugin, index)), _) => {
                let metas = plugin.infer_outputs(*index, args.values)?;
                return match Returns::parse(operator.schema.returns) {
                    Some(Returns::Tensors(count)) if count == metas.len() => Ok(metas),
                    Some(Returns::List) if !metas.iter().any(OutputMeta::is_dynamic) => {
                        Ok(vec![OutputMeta::List(metas)])
                    }
                    _ => Err(invalid!("the outputs of its shape rule do not fit its schema")),
                };
            }
            (Some(Fake::Function(function)), _) | (None, Some(Body { function, .. })) => function,
            (None, None) => return Err(invalid!("it has no fake function")),
        };
        function.fake(operator, args).map(|metas| self.with_unknown_sizes(metas))
    }

    /// What a fake function gave, without the extents that it cannot know.
    pub(super) fn with_unknown_sizes(&self, mut metas: Vec<OutputMeta>) -> Vec<OutputMeta> {
        for &result in &self.sized_by_data {
            if let OutputMeta::Tensor { layout, dtype } = &metas[result] {
                metas[result] = OutputMeta::Dynamic { dtype: *dtype, rank: layout.rank() };
            }
        }
        metas
    }

    fn run(&self, operator: &Operator, args: Args<'_>) -> Result<Vec<Value>> {
        let body = self.body.as_ref().ok_or_else(|| invalid!("it has no definition"))?;
        detached(self.run_body(body, operator, args)?, args.values)
    }

    /// Runs one of its functions where that belongs.
    pub(super) fn run_body(
        &self,
        body: &Body,
        operator: &Operator,
        args: Args<'_>,
    ) -> Result<Vec<Value>> {
        self.check_device(args.device)?;
        router::note(Route::Composite);
        let run = |args: Args<'_>| {
            let observer = args.device.settings().observer.get().filter(|_| body.on_host);
            observer.inspect(|observer| observer.note_closure());
            body.function.invoke(operator, args, "the implementation")
        };
        // A user's function is run only once, so no dry run can tell what it needs. But on a device
        // that computes nothing, each of its parts would make a trip.
        let claims = args.device.claims();
        let computes = claims.programs().is_some() || !claims.kernels().is_empty();
        let reason = match body.on_host {
            _ if args.device.purpose() == Purpose::HostRoute => return run(args),
            true => Decline::Closure,
            false if computes || self.device_types.is_some() => return run(args),
            false => Decline::NoPrograms.and(Decline::NoKernels),
        };
        host::call_custom(args, &reason, |args| detached(run(args)?, args.values))
    }
}

impl Erased {
    /// Calls it, and checks that it returns what the schema says, on the call's device.
    pub(super) fn invoke(
        &self,
        operator: &Operator,
        Args { device, values, .. }: Args<'_>,
        source: &str,
    ) -> Result<Vec<Value>> {
        let values = operator.schema.arguments.iter().zip(values).map(|(argument, value)| {
            let placed = argument.kind == Kind::Device && argument.list.is_none();
            if placed { device.into() } else { value.clone() }
        });
        let values: Vec<Value> = values.collect();
        let address = std::ptr::from_ref(self).addr();
        let results = router::in_user_function(address, || caught(|| (self.run)(&values)));
        let results =
            results.ok_or_else(|| invalid!("{source} of {} calls itself", operator.name()))??;

        Returns::parse(operator.schema.returns).map_or(Ok(()), |it| it.check(&results, source))?;
        for tensor in results.iter().flat_map(Value::tensors) {
            ensure!(tensor.device() == device, "{source} returned {tensor:?}, not on {device}");
        }
        Ok(results)
    }

    /// Calls it on the device `meta`, and describes what it returns.
    pub(super) fn fake(&self, operator: &Operator, args: Args<'_>) -> Result<Vec<OutputMeta>> {
        fn describe(value: &Value) -> Result<OutputMeta> {
            match value.as_tensor() {
                Some(tensor) => OutputMeta::like(tensor, tensor.dtype()),
                None => {
                    value.items().iter().map(describe).collect::<Result<_>>().map(OutputMeta::List)
                }
            }
        }
        let device = args.device.meta()?;
        let values = &map_tensors(args.values, |tensor| {
            let layout = Layout::new(tensor.shape(), tensor.strides(), 0)?;
            Tensor::allocate(device, layout, tensor.dtype())
        })?;
        let args = Args { device, values, ..args };
        let results = router::unnoted(|| self.invoke(operator, args, "the fake function"))?;
        results.iter().map(describe).collect()
    }
}

/// Refuses results that are not what the fake function gave.
pub(super) fn check_planned(metas: &[OutputMeta], results: &[Value]) -> Result<()> {
    let (planned, given) = (metas.len(), results.len());
    ensure!(planned == given, "it returned {given} tensors, but its fake function {planned}");
    for (meta, result) in metas.iter().zip(results) {
        match (meta, result) {
            (OutputMeta::List(metas), list) => check_planned(metas, list.items())?,
            (OutputMeta::Tensor { layout, dtype }, Value::Tensor(tensor)) => ensure!(
                (tensor.shape(), tensor.dtype()) == (layout.shape(), *dtype),
                "it returned {tensor:?}, but its fake function {dtype} {:?}",
                layout.shape()
            ),
            (OutputMeta::Dynamic { dtype, rank }, Value::Tensor(tensor)) => ensure!(
                (tensor.rank(), tensor.dtype()) == (*rank, *dtype),
                "it returned {tensor:?}, but its fake function {dtype} of rank {rank}"
            ),
            _ => {}
        }
    }
    Ok(())
}

/// The results, with a copy in place of each that is a view of an argument or of an earlier one.
pub(super) fn detached(results: Vec<Value>, arguments: &[Value]) -> Result<Vec<Value>> {
    let tensors = arguments.iter().flat_map(Value::tensors);
    let mut seen: FxHashSet<usize> = tensors.map(|tensor| tensor.storage().id()).collect();
    map_tensors(&results, |tensor| match seen.insert(tensor.storage().id()) {
        true => Ok(tensor.clone()),
        false => tensor.duplicate(),
    })
}

/// A plugin's operator has only its kernel, so what the device cannot stage for that is staged by
/// any route.
fn run_restaged(
    operator: &Operator,
    Args { device, values, .. }: Args<'_>,
    metas: &[OutputMeta],
    owner: &str,
) -> Result<Vec<Value>> {
    let refusal = |why| invalid!("only a kernel of the driver {owner} implements it, and {why}");
    let is_declared =
        |dtype| device.claim(operator.kernel).is_some_and(|it| it.info.dtypes.contains(&dtype));
    let claim =
        native::claim(device, operator, values, metas).map_err(|decline| match decline {
            Decline::NoKernel(_, dtype) if is_declared(dtype) => refusal(format!(
                "that of {device} for {dtype} is switched off, by disable_kernel or by a certificate \
                 that does not vouch for it: `conformance --operators` certifies such a kernel"
            )),
            Decline::NoKernel(_, dtype) => refusal(format!("{device} has none for {dtype}")),
            other => refusal(other.to_string()),
        })?;
    if values.iter().flat_map(Value::tensors).any(|tensor| tensor.numel() == 0) {
        return Err(refusal("no kernel takes an empty tensor".into()));
    }
    native::check_extents(claim, values).map_err(|unmet| refusal(unmet.to_string()))?;
    let copies =
        map_tensors(values, |tensor| tensor.converted(tensor.dtype(), MemoryFormat::Contiguous))?;
    let results = or_declined(native::run((device, claim), operator, true, &copies, metas))?;
    let results = results.map_err(|_| refusal(format!("that of {device} declines this call")))?;
    let mut pairs = operator.mutated(values).zip(operator.mutated(&copies));
    pairs.try_for_each(|(original, copy)| original.copy_(copy)).map(|()| results)
}
