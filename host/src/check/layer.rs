//! Chooses launches, cuts each down to what the oracle can afford, and judges it.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering};

use opdock_base::{Attempt, zeroed};
use opdock_driver::{Device, Stream, Strided};
use opdock_exec::{Checker, View, Work};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::axes::{Axes, Selection};
use super::capture::{self, Captured};
use super::case::{Call, Case, Large, Observation, Operand, Storage, row_major};
use super::judge::judge;
use super::oracle::{self, Rules};
use super::{Check, saved};
use crate::{Error, Result};

/// The oracle's time for one launch: what it gets as a rule, and the most.
const SECONDS: [f64; 2] = [0.02, 3.0];
/// The most kinds of launch that are told apart.
const KINDS: usize = 1 << 16;

pub(super) struct Layer {
    check: Check,
    /// How often each kind of launch has come.
    counts: Mutex<FxHashMap<u64, u64>>,
    checked: AtomicU64,
    skipped: AtomicU64,
}

/// Some indices of a real call, as a case.
struct Sample {
    real: Captured,
    axes: Axes,
    kept: Selection,
    case: Case,
}

impl Layer {
    pub(super) fn new(check: Check) -> Self {
        Self { check, counts: Mutex::default(), checked: 0.into(), skipped: 0.into() }
    }

    /// How many launches of this kind have come, this one included. Kernels choose a path by the
    /// size and alignment of their operands, so shapes that agree in those are of one kind.
    fn count(&self, device: &Device, work: Work<'_, '_>) -> u64 {
        fn kind<'v>(callee: impl Hash, views: impl Iterator<Item = &'v View>) -> u64 {
            let class = |&it: &i64| ((it as f32).to_bits() >> 21, it % 8 == 0);
            let outline = |view: &View| {
                (
                    view.dtype(),
                    view.layout().is_contiguous(),
                    Vec::from_iter(view.shape().iter().map(class)),
                )
            };
            FxBuildHasher.hash_one((callee, Vec::from_iter(views.take(8).map(outline))))
        }
        let kind = match work {
            Work::Kernel(claim, operands) => kind((device.name(), claim.index), operands.reads()),
            Work::Program(program, groups) => {
                kind((device.name(), program), groups[0].operands.iter().filter_map(|it| it.view()))
            }
        };
        let mut counts = self.counts.lock();
        if counts.len() == KINDS {
            counts.clear();
        }
        *counts.entry(kind).and_modify(|count| *count += 1).or_insert(1)
    }

    /// Says what is wrong with a sample's outcome, if anything is, and saves it.
    fn fault(
        &self,
        device: &Device,
        variant: u32,
        sample: &Sample,
        found: &Observation,
    ) -> Option<String> {
        let (case, call) = (&sample.case, &sample.real.call);
        let expectation = match oracle::expect(case, rules(device, call), None) {
            Ok(expectation) => expectation,
            Err(error) => {
                log::debug!("{} is not checked: {error:#}", call.kernel());
                self.skipped.fetch_add(1, Ordering::Relaxed);
                return None;
            }
        };
        self.checked.fetch_add(1, Ordering::Relaxed);
        let fault = judge(case, &expectation, found).err()?;
        let json = saved::case(case, (variant, &fault), &expectation, Some(found));
        let (names, dtype) = ([device.plugin().name(), call.kernel()], case.storages[0].dtype);
        let replay = match saved::write(&self.check.failures, names, &[dtype], &json) {
            (file, Ok(())) => {
                let plugin = device.plugin().path().map(|it| format!("{} ", it.display()));
                let (plugin, file) = (plugin.unwrap_or_default(), file.display());
                format!("to run it again: conformance {plugin}--device {device} --replay {file}")
            }
            (_, Err(error)) => format!("{error:#}"),
        };
        let what = call.describe(&case.storages);
        Some(format!(
            "the check found the kernel {} wrong, in {what}: {fault}; {replay}",
            call.kernel()
        ))
    }
}

impl Checker for Layer {
    fn launch(
        &self,
        device: &Device,
        (work, variant): (Work<'_, '_>, u32),
        stream: &mut Stream,
        launch: &mut dyn FnMut(&mut Stream) -> Attempt,
    ) -> Attempt {
        let turn = self.count(device, work);
        if !self.check.every_launch && !turn.is_power_of_two() {
            return launch(stream);
        }
        let calls = capture::calls(work, turn);
        let wanted = calls.len().max(1);
        let samples = calls.into_iter().filter_map(|it| Sample::take(it, turn, stream).transpose());
        let samples = samples.collect::<Result<Vec<_>>>()?;
        self.skipped.fetch_add((wanted - samples.len()) as u64, Ordering::Relaxed);
        launch(stream)?;
        for sample in &samples {
            let found = sample.observe(stream)?;
            // The oracle is a device too, and its calls must not count as parts of the running one.
            let judge = || self.fault(device, variant, sample, &found);
            let fault = std::thread::scope(|scope| scope.spawn(judge).join());
            if let Some(fault) = fault.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                return Err(Error::driver(device.name(), "a launch", fault).into());
            }
        }
        Ok(())
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        let (checked, skipped) = (self.checked.get_mut(), self.skipped.get_mut());
        log::info!("the check judged {checked} launches, and could not judge {skipped}");
    }
}

fn rules(device: &Device, call: &Call) -> Rules {
    let (claims, flushes_subnormals) = (device.claims(), device.info().flushes_subnormals);
    let (reduced_precision, never_contracts) = match (call, claims.programs()) {
        (Call::Launch { .. }, Some(it)) => (it.info.reduced_precision, it.info.never_contracts),
        _ => (claims.kernel(call.kernel()).is_some_and(|it| it.info.reduced_precision), false),
    };
    Rules { reduced_precision, never_contracts, flushes_subnormals, ..Rules::of(call) }
}

impl Sample {
    /// Reads the inputs, unless the least of the call is too much for the oracle.
    fn take(real: Captured, turn: u64, stream: &mut Stream) -> Result<Option<Self>> {
        let axes = Axes::of(&real.call);
        let Some(mut kept) = axes.select(&real.call, SECONDS[0], SECONDS[1]) else {
            return Ok(None);
        };
        axes.spread(&mut kept, turn);
        let mut small = axes.cut(&real.call, &kept);
        small.views_mut().into_iter().for_each(|view| view.strides = row_major(&view.shape));
        let case = Case { calls: vec![small], ..Case::default() };
        let mut sample = Self { real, axes, kept, case };
        let storages = (0..sample.real.views.len()).map(|storage| sample.read(storage, stream));
        sample.case.storages = storages.map(|it| Ok(it?.0)).collect::<Result<_>>()?;
        sample.case.large = sample.is_repeatable().then(|| Large::new(sample.real.call.clone()));
        Ok(Some(sample))
    }

    /// Whether the real call can be made again from repeats of the sample.
    fn is_repeatable(&self) -> bool {
        let has_position = matches!(&self.real.call, Call::Launch { groups, .. }
            if groups[0].operands.iter().any(|it| matches!(it, Operand::Position { .. })));
        !has_position
            && !self.axes.is_positional
            && !self.real.call.views().iter().any(|it| it.overlaps())
    }

    /// The kept elements of one operand, and the position of each in the real view.
    fn read(&self, storage: usize, stream: &mut Stream) -> Result<(Storage, Vec<usize>)> {
        let (real, views) = (&self.real.views[storage], self.real.call.views());
        let own = views.into_iter().enumerate().find(|it| it.1.storage == storage);
        let own = own.expect("each storage has a view");
        let dims = self.axes.coordinates(own, &self.kept).into_iter().zip(&own.1.strides);
        let positions = dims.fold(vec![0], |starts, (coordinates, stride)| {
            let line =
                |start: usize| coordinates.iter().map(move |it| start + (it * stride) as usize);
            starts.into_iter().flat_map(line).collect()
        });
        let (span, size) = (real.byte_span(), real.dtype().size());
        let mut all = zeroed(span.len())?;
        stream.download(real.buffer(), span.start, &mut all)?;
        let bytes = positions.iter().flat_map(|at| &all[at * size..][..size]);
        Ok((Storage::new(real.dtype(), bytes.copied().collect()), positions))
    }

    fn observe(&self, stream: &mut Stream) -> Result<Observation> {
        let count = self.case.storages.len();
        let (mut storages, mut origins) = (vec![None; count], vec![Vec::new(); count]);
        for view in self.real.call.writes() {
            let (elements, positions) = self.read(view.storage, stream)?;
            (storages[view.storage], origins[view.storage]) = (Some(elements), positions);
        }
        Ok(Observation { storages, sized: Vec::new(), origins })
    }
}
