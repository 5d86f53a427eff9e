//! Which core kernels would have kept a call on its device, from what it ran on the host.

use std::collections::{BTreeMap, BTreeSet};

use opdock_driver::{Claims, PROGRAMS};
use opdock_exec::observer::Launch;
use opdock_exec::stays_on_device;

use super::{DryRun, Event, Kind};
use crate::{DType, Device, Operator};

/// The six kernels that every operator comes down to.
pub(super) const CORE: [&str; 6] =
    [PROGRAMS, "core::matmul", "core::gather", "core::scatter", "core::scan", "core::sort"];

/// A bit for each of [`CORE`].
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CoreSet(u8);

impl CoreSet {
    fn matching(wanted: impl Fn(&str) -> bool) -> Self {
        Self(CORE.iter().rev().fold(0, |bits, name| bits << 1 | u8::from(wanted(name))))
    }

    pub(super) fn names(self) -> impl Iterator<Item = &'static str> {
        (0..CORE.len()).filter(move |bit| self.0 >> bit & 1 == 1).map(|bit| CORE[bit])
    }
}

/// The core kernels that were launched in these events, and that `device` could not have run.
pub(crate) fn lacking<'a>(
    device: &Device,
    events: impl Iterator<Item = &'a Event>,
) -> Vec<&'static str> {
    let mut usage = Usage::default();
    for event in events {
        match (&event.program, event.dtype) {
            (Some(program), _) => usage.add(device.claims(), Launch::Program(program)),
            (_, Some(dtype)) => usage.add(device.claims(), Launch::Kernel(&event.name, dtype)),
            _ => {}
        }
    }
    usage.core.names().collect()
}

/// What one trip launched on the host that its device could not have.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Usage {
    pub(super) closure: bool,
    core: CoreSet,
    /// The host's own larger kernels, each with its dtype and the core kernels lacking for that.
    larger: BTreeSet<(String, DType, CoreSet)>,
}

impl Usage {
    pub(super) fn add(&mut self, claims: &Claims, launch: Launch<'_>) {
        let lacking = match launch {
            Launch::Program(program) if !stays_on_device(claims, program) => PROGRAMS,
            Launch::Kernel(name, dtype) if !claims.offers(name, dtype) => {
                if !CORE.contains(&name) {
                    let lacks = CoreSet::matching(|core| !claims.offers(core, dtype));
                    self.larger.insert((name.into(), dtype, lacks));
                }
                name
            }
            _ => return,
        };
        self.core.0 |= CoreSet::matching(|core| core == lacking).0;
    }

    pub(super) fn needs(self, definitions: &mut Definitions) -> CoreSet {
        if self.closure {
            return CoreSet::default();
        }
        let larger = self.larger.into_iter();
        let larger = larger.map(|(kernel, dtype, lacks)| definitions.of(kernel, dtype).0 & lacks.0);
        CoreSet(larger.fold(self.core.0, |all, bits| all | bits))
    }
}

/// The core kernels in the definitions of larger kernels, as their samples show them.
#[derive(Default)]
pub(super) struct Definitions(BTreeMap<(String, DType), CoreSet>);

impl Definitions {
    fn of(&mut self, kernel: String, dtype: DType) -> CoreSet {
        *self.0.entry((kernel, dtype)).or_insert_with_key(|(kernel, _)| {
            let run = |operator| DryRun::on_core(None, operator, dtype).ok();
            let runs = Operator::of_kernel(kernel).and_then(run);
            let events = || runs.iter().flatten().flat_map(|run| &run.events);
            CoreSet::matching(|name| events().any(|it| it.kind == Kind::Launch && it.name == name))
        })
    }
}
