//! What an operator means, and how a device runs it.

mod expansion;

use opdock_base::{Decline, invalid};

use crate::ops::router::native;
use crate::profile::{self, DryRun, Kind};
use crate::{DType, Device, Operator, Result, Route, Value, custom};

const NATIVE: &str = "The driver has a kernel that does all of it.";

/// A title, and the lines beneath it.
type Section = (String, Vec<String>);

impl Device {
    /// Says what an operator means, which route it takes here and why, and what it expands into.
    /// The text is for people, and may change.
    ///
    /// It shows the slowest of the operator's sample calls, in `dtype` or else in f32 or the first
    /// dtype that it takes. No kernel runs, so a driver may still decline a call.
    pub fn explain(&self, operator: &'static Operator, dtype: Option<DType>) -> Result<String> {
        let usual = [DType::F32, DType::I64].into_iter().chain(DType::ALL.iter().copied());
        for dtype in dtype.map_or_else(|| usual.collect(), |dtype| vec![dtype]) {
            let subject = Subject { device: self, operator, dtype };
            if let Some(route) = custom::route(operator, self, dtype) {
                return Ok(subject.explain_custom(route));
            }
            let runs = DryRun::like(self, operator, dtype)?;
            if let Some(slowest) = slowest(&runs) {
                return subject.explain(slowest, &runs);
            }
        }
        let asked = dtype.map_or("any dtype", DType::name);
        Err(invalid!("it takes no call in {asked} on {self}").in_operator(operator.name()))
    }
}

/// Of those on the slowest route, the one that shows most.
fn slowest(runs: &[DryRun]) -> Option<&DryRun> {
    let launches = |it: &DryRun| it.events.iter().filter(|it| it.kind == Kind::Launch).count();
    runs.iter().rev().max_by_key(|&run| (run.route, launches(run)))
}

struct Subject<'a> {
    device: &'a Device,
    operator: &'static Operator,
    dtype: DType,
}

impl Subject<'_> {
    fn explain(&self, slowest: &DryRun, all: &[DryRun]) -> Result<String> {
        let Self { device, operator, dtype } = *self;
        let mut why = self.why(slowest);
        if let Some(fastest) = all.iter().map(|it| it.route).filter(|&it| it > Route::View).min()
            && fastest < slowest.route
        {
            why.push(format!("With other arguments its route is {fastest}."));
        }
        let expansion = if slowest.route == Route::Host {
            let on_core = DryRun::on_core(Some(device), operator, dtype)?;
            let needs = profile::lacking(device, on_core.iter().flat_map(|it| &it.events));
            if !needs.is_empty() {
                why.push(format!("These core kernels would keep it there: {}.", needs.join(", ")));
            }
            let shown = self::slowest(&on_core);
            shown.map(|shown| self.expansion("With the core kernels, a", shown))
        } else {
            let (title, mut lines) = self.expansion("A", slowest);
            if slowest
                .events
                .iter()
                .any(|event| event.kind == Kind::Transfer && event.name == "download")
            {
                lines
                    .push("(Each download read zeros here. With data, more may follow it.)".into());
            }
            Some((title, lines))
        };
        Ok(self.text(slowest.route, why, expansion))
    }

    /// It has no samples, and its functions are not run on made-up arguments.
    fn explain_custom(&self, route: Route) -> String {
        let why = match route {
            Route::Native => NATIVE.into(),
            Route::Host => format!("{}, and it is a closure on the host.", self.not_native()),
            _ => format!(
                "{}. It calls other operators, which a profile shows with their routes.",
                self.not_native()
            ),
        };
        self.text(route, vec![why], None)
    }

    fn text(&self, route: Route, why: Vec<String>, expansion: Option<Section>) -> String {
        let Self { device, operator, dtype } = *self;
        let custom = || "A custom operator, which the application or a plugin defines.".into();
        let meaning = (operator.schema(), vec![operator.meaning().unwrap_or_else(custom)]);
        let route = (format!("Route on {device} in {dtype}: {route}"), why);
        let sections =
            [meaning, route].into_iter().chain(expansion).filter(|(_, lines)| !lines.is_empty());
        let sections = sections.map(|(title, lines)| format!("{title}\n  {}", lines.join("\n  ")));
        sections.collect::<Vec<_>>().join("\n\n")
    }

    fn not_native(&self) -> String {
        let Self { device, operator, dtype } = *self;
        match operator.kernel_name() {
            None => "No driver can claim it as a kernel".into(),
            Some(kernel) if device.claims().offers(kernel, dtype) => {
                format!("The driver's kernel {kernel} does not take this call")
            }
            Some(kernel) => format!("The driver has no kernel {kernel} for {dtype}"),
        }
    }

    fn unmet_constraint(&self, call: &DryRun) -> Option<Decline> {
        let claim = self.device.claims().kernel(self.operator.kernel_name()?)?;
        native::check_extents(claim, &call.arguments).err().filter(|_| claim.takes(self.dtype))
    }

    fn why(&self, call: &DryRun) -> Vec<String> {
        let not_native = match self.unmet_constraint(call) {
            // The reason for leaving the device names it already.
            Some(unmet) if call.lack.is_none() => format!("{} ({unmet})", self.not_native()),
            _ => self.not_native(),
        };
        match (call.route, &call.lack) {
            (_, Some(lack)) => vec![
                format!("{not_native}, and its definition cannot stay on the device: {lack}."),
                "So its tensors are downloaded, the host computes, and the results are uploaded."
                    .into(),
            ],
            (Route::View, _) => vec!["It computes no element, so the driver runs nothing.".into()],
            (Route::Native, _) => vec![NATIVE.into()],
            (Route::Program, _) => {
                vec![format!(
                    "{not_native}, but its definition is programs, which the driver runs."
                )]
            }
            _ => {
                vec![format!("{not_native}, but every part of its definition stays on the device.")]
            }
        }
    }

    fn expansion(&self, opening: &str, call: &DryRun) -> Section {
        let arguments = self.operator.schema.arguments.iter().zip(&call.arguments);
        let given = arguments.filter(|(_, value)| !matches!(value, Value::None));
        let given: Vec<_> =
            given.map(|(it, value)| format!("{}={}", it.name, show(value))).collect();
        let title = format!("{opening} call with ({}) expands into:", given.join(", "));
        (title, expansion::lines(&call.events))
    }
}

fn show(value: &Value) -> String {
    match value {
        Value::None => "None".into(),
        Value::Number(number) => number.to_string(),
        Value::Text(text) => format!("{text:?}"),
        Value::DType(dtype) => dtype.to_string(),
        Value::MemoryFormat(format) => format!("{format:?}"),
        Value::Device(device) => device.to_string(),
        Value::Tensor(tensor) => format!("{}{:?}", tensor.dtype(), tensor.shape()),
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(show)).join(", ")),
    }
}
