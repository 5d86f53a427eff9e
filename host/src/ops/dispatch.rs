//! A call by name, from its arguments to the router.

use opdock_base::promote::can_cast;
use opdock_base::{Decline, ensure, or_declined};

use super::router::host::{self, Reach};
use super::router::{self, dry_run, native};
use super::table::{Definition, unknown};
use super::{
    Args, Body, MetaFn, Operator, OutputMeta, Plan, batching, custom, foreach, pointwise,
    shorthands, vmap,
};
use crate::ops::device::RandomStream;
use crate::ops::value::{FromValue, FromValues, read};
use crate::{Device, Result, Tensor, Value};

/// The operator with that name, looked up once for each place that this stands in.
macro_rules! op {
    ($name:expr) => {{
        static OPERATOR: std::sync::LazyLock<&$crate::Operator> = std::sync::LazyLock::new(|| {
            $crate::Operator::named($name).expect("a built-in operator")
        });
        *OPERATOR
    }};
}

/// Calls an operator with its leading arguments, the first of which is a `&Tensor`. The result is
/// read as a tensor or a tuple: `let top: Tensor = call!("amax", x, [-1], true)?`.
macro_rules! call {
    ($name:literal, $first:expr $(, $argument:expr)* $(,)?) => {{
        let first: &$crate::Tensor = $first;
        $crate::ops::call_on!(first.device(), $name, first $(, $argument)*)
    }};
}

/// As [`call!`], on that device and with any first argument.
macro_rules! call_on {
    ($device:expr, $name:literal $(, $argument:expr)* $(,)?) => {
        $crate::ops::dispatch($crate::ops::op!($name), $device, vec![$($crate::Value::from($argument)),*])
    };
}

pub(crate) use {call, call_on, op};

impl Device {
    /// Calls an operator by its [name](Self::operator), with its leading arguments; the rest take their defaults.
    /// ATen's everyday composites, such as `conv2d`, `layer_norm` and `reshape`, can be called too.
    ///
    /// It runs where its tensors are. With none, it runs on this device.
    pub fn call(&self, name: &str, arguments: &[Value]) -> Result<Vec<Value>> {
        self.call_with(name, arguments, &[])
    }

    /// As [`call`](Self::call), with further arguments by their names in the schema.
    pub fn call_with(
        &self,
        name: &str,
        arguments: &[Value],
        named: &[(&str, Value)],
    ) -> Result<Vec<Value>> {
        if let Some(operator) = self.find_operator(name) {
            return operator.call(self, arguments.to_vec(), named);
        }
        let known = || self.operator_names().chain(shorthands::names());
        shorthands::call(self, name, arguments, named)
            .unwrap_or_else(|| Err(unknown(name, known())))
    }
}

pub(crate) fn dispatch<T: for<'a> FromValues<'a>>(
    operator: &'static Operator,
    device: &Device,
    arguments: Vec<Value>,
) -> Result<T> {
    T::from_values(&operator.call(device, arguments, &[])?)
}

impl Operator {
    pub(crate) fn call(
        &'static self,
        device: &Device,
        arguments: Vec<Value>,
        named: &[(&str, Value)],
    ) -> Result<Vec<Value>> {
        self.call_drawing(device, arguments, named, None)
    }

    /// A random operator draws from that stream, or else from the runtime's next.
    pub(crate) fn call_drawing(
        &'static self,
        device: &Device,
        arguments: Vec<Value>,
        named: &[(&str, Value)],
        stream: Option<RandomStream>,
    ) -> Result<Vec<Value>> {
        let wraps_numbers = matches!(self.definition, Definition::Pointwise(_));
        let values = &self
            .schema
            .bind(arguments, named, wraps_numbers)
            .map_err(|error| error.in_operator(self.name()))?;
        let first = values.iter().flat_map(Value::tensors).next().map(Tensor::device);
        let asked = values.iter().find_map(<&Device>::from_value);
        let device = first.or(asked).unwrap_or(device);
        if self.custom {
            custom::admit(self, device).map_err(|error| error.in_operator(self.name()))?;
        }
        let (mut args, draws) =
            (Args { device, values, stream: Default::default() }, self.draws(values));
        if draws && let open @ [_, ..] = &router::open_levels()[..] {
            return batching::draw(self, args, open)
                .map_err(|error| error.in_operator(self.name()));
        } else if vmap::is_batched(values) {
            return batching::call(self, args);
        } else if draws {
            args.stream = stream.unwrap_or_else(|| device.settings().next_stream());
        }
        self.run(args)
    }

    pub(super) fn run(&'static self, args: Args<'_>) -> Result<Vec<Value>> {
        match self.definition {
            Definition::View(view) => {
                view(args).map(|view| vec![view]).map_err(|error| error.in_operator(self.name()))
            }
            Definition::Pointwise(_) => {
                pointwise::call(self, args).map(|result| vec![result.into()])
            }
            Definition::Foreach(entry) => {
                self.scoped(args.device, || foreach::call(self, entry, args))
            }
            Definition::Planned(meta_fn) | Definition::InPlace(meta_fn) => {
                self.scoped(args.device, || self.run_planned(meta_fn, args))
            }
            Definition::Custom => self.scoped(args.device, || custom::call(self, args)),
        }
    }

    /// The tensors that a call writes to.
    pub(crate) fn mutated<'a>(
        &'a self,
        values: &'a [Value],
    ) -> impl Iterator<Item = &'a Tensor> + Clone {
        self.schema
            .arguments
            .iter()
            .zip(values)
            .filter(|(argument, _)| argument.mutated)
            .flat_map(|(_, value)| value.tensors())
    }

    /// Refuses a tensor that is on another device than the call.
    pub(crate) fn check_arguments(&self, Args { device, values, .. }: Args<'_>) -> Result<()> {
        for (argument, value) in
            self.schema.arguments.iter().zip(values).filter(|_| !self.spans_devices)
        {
            for tensor in value.tensors() {
                tensor.check_on(device, argument.name)?;
            }
        }
        Ok(())
    }

    fn run_planned(&'static self, meta_fn: MetaFn, args: Args<'_>) -> Result<Vec<Value>> {
        let values = args.values;
        self.check_arguments(args)?;
        let plan = meta_fn(args)?;
        let target = matches!(self.definition, Definition::InPlace(_))
            .then(|| read::<&Tensor>(values, 0))
            .transpose()?;
        if let (Some(target), [OutputMeta::Tensor { layout, dtype }]) = (target, &plan.metas[..]) {
            target.check_writable("self")?;
            ensure!(
                layout.shape() == target.shape() && can_cast(*dtype, target.dtype()),
                "a result of {dtype} {:?} cannot be written to self ({target:?})",
                layout.shape()
            );
        }
        router::guard_writes(self.mutated(values), || {
            match (self.execute(plan, Some(meta_fn), args)?, target) {
                (Executed::Computed(results), Some(target)) => {
                    target.copy_(read::<&Tensor>(&results, 0)?).map(|()| vec![target.into()])
                }
                (executed, _) => Ok(executed.into_results()),
            }
        })
    }

    /// Runs a planned call by the first route that applies: the driver's kernel, the definition, or
    /// the host. Without the `meta_fn` that made the plan, the definition always runs.
    pub(crate) fn execute(
        &'static self,
        plan: Plan<'_>,
        meta_fn: Option<MetaFn>,
        args: Args<'_>,
    ) -> Result<Executed> {
        let (Plan { mut metas, device, check, arrangement, body }, values) = (plan, args.values);
        let device = device.unwrap_or(args.device);
        if device.is_meta() {
            let results = metas.iter().map(|meta| meta.without_data(device, values));
            return results.collect::<Result<_>>().map(Executed::Computed);
        }
        let mut check = check.filter(|_| device.settings().checks_indices());
        let mut run_check = || check.take().map_or(Ok(()), router::unnoted);
        let mutates = !matches!(self.definition, Definition::InPlace(_))
            && self.mutated(values).next().is_some();
        let is_vacant = |meta: &OutputMeta| {
            matches!(meta, OutputMeta::Absent)
                || matches!(meta, OutputMeta::Tensor { .. }) && meta.has_empty_tensor()
        };
        if !mutates && !metas.is_empty() && metas.iter().all(is_vacant) {
            run_check()?;
            let results = metas.iter().map(|meta| meta.allocate(device, true));
            return results.collect::<Result<_>>().map(Executed::Computed);
        }

        let natively = match native::claim(device, self, values, &metas) {
            Ok(_) if self.draws(values) => Err(Decline::Operands),
            Ok(claim) => {
                run_check()?;
                or_declined(native::run((device, claim), self, mutates, values, &metas))?
            }
            Err(decline) => Err(decline),
        };
        let on_host =
            |reach, reason| host::call(self, args, (&metas, reach), &reason).map(Executed::OnHost);
        let results = match (natively, body) {
            (Ok(results), _) => results,
            (Err(reason), Body::Core(reach)) => return on_host(reach, reason),
            (Err(natively), Body::Composite(_))
                if let Some(meta_fn) = meta_fn.filter(|_| !self.spans_devices)
                    && let Some(reason) = dry_run::reason_to_leave(meta_fn, args, &metas)? =>
            {
                // Of all the reasons against a kernel, only this one may be news to the caller.
                let reason = match natively {
                    Decline::Extent(_) => natively.and(reason),
                    _ => reason,
                };
                return on_host(Reach::Whole, reason);
            }
            (Err(_), Body::Composite(definition) | Body::Stepwise(definition)) => {
                run_check()?;
                definition()?
            }
        };
        if let Some(arrangement) = arrangement {
            let first: &Tensor = read(&results, 0)?;
            metas[0] =
                OutputMeta::Tensor { layout: arrangement(first.shape())?, dtype: first.dtype() };
        }
        self.conform(&metas, results, values).map(Executed::Computed)
    }

    /// Makes the results of a kernel or a definition what the plan promises.
    fn conform(
        &self,
        metas: &[OutputMeta],
        results: Vec<Value>,
        values: &[Value],
    ) -> Result<Vec<Value>> {
        assert_eq!(
            results.len(),
            metas.len(),
            "{} returns what its meta function plans",
            self.name()
        );
        let mut conformed: Vec<Value> = Vec::with_capacity(metas.len());
        for (meta, result) in metas.iter().zip(results) {
            // The definitions of lists make each tensor anew, and searching for all would be quadratic.
            let others = || values.iter().chain(&conformed).flat_map(Value::tensors);
            let taken = |tensor: &Tensor| {
                !matches!(meta, OutputMeta::List(_))
                    && others().any(|other| other.shares_storage(tensor))
            };
            let result = router::unnoted(|| meta.conform(result, &taken))?;
            conformed.push(result);
        }
        Ok(conformed)
    }
}

/// How a planned call ended.
pub(crate) enum Executed {
    /// With a result for each planned output. A derived in-place form has yet to copy its own to `self`.
    Computed(Vec<Value>),
    /// The host has done all of it.
    OnHost(Vec<Value>),
}

impl Executed {
    pub(crate) fn into_results(self) -> Vec<Value> {
        let (Self::Computed(results) | Self::OnHost(results)) = self;
        results
    }
}
