//! The host route: download, compute on a device in the host's memory, and upload.

use std::ops::Range;
use std::slice;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use opdock_base::layout::{Layout, MemoryFormat};
use opdock_base::program::Traced;
use opdock_base::{Decline, Error, Result, zeroed};
use opdock_driver::idle;
use opdock_plugin::DType;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::transfer::{TRANSFER_BYTES, pieces};
use super::{Executor, Served};
use crate::caller::Caller;
use crate::observer::{Entered, Scope};
use crate::pool::Pool;
use crate::settings::Settings;
use crate::storage::{Group, View};
use crate::submit::Submitter;

/// A mirror starts on a multiple of this, so that views of any dtype keep whole offsets.
const MIRROR_ALIGNMENT: usize = 64;

/// What each separate row of a table adds to the cost of moving the rows, in bytes. It is less than
/// a GPU's cost of a transfer, since the whole table would also have to fit the host's memory.
const ROW_BYTES: usize = TRANSFER_BYTES / 16;

/// What becomes of work that a device cannot do.
pub(super) enum HostRoute {
    Open {
        host: OnceLock<Arc<Executor>>,
        /// Trips take turns, so that two that update one tensor lose neither update.
        turn: Mutex<()>,
    },
    /// The device is itself the host route of another.
    Closed,
    /// The device is a stand-in, whose trips are only added up.
    Estimated(Mutex<Estimate>),
}

impl Default for HostRoute {
    fn default() -> Self {
        Self::Open { host: OnceLock::new(), turn: Mutex::new(()) }
    }
}

#[derive(Default)]
pub(super) struct Estimate {
    /// The bytes that trips may still move.
    allowance: usize,
    first_reason: Option<Decline>,
    exceeded: bool,
}

impl Executor {
    /// A device that declares what this one does, and computes nothing. It has no observer.
    pub fn stand_in(&self) -> Result<Self> {
        let (device, stream) = idle::stand_in(self.device())?;
        let settings = Arc::new(Settings::new(self.settings().open_host));
        let submitter = Submitter::new(Pool::new(device.into(), Some(0)), stream, settings, false);
        Ok(Self { submitter, host_route: HostRoute::Estimated(Mutex::default()) })
    }

    /// Runs `work` on this [`stand_in`](Self::stand_in), until its trips to the host would have moved
    /// over `allowance` bytes. If they would, this gives the reason for the first of them. Outside
    /// this call a stand-in allows none, like a device in strict mode.
    pub fn estimate(&self, allowance: usize, work: impl FnOnce()) -> Option<Decline> {
        let HostRoute::Estimated(estimate) = &self.host_route else { return None };
        *estimate.lock() = Estimate { allowance, ..Estimate::default() };
        work();
        let Estimate { first_reason, exceeded, .. } = std::mem::take(&mut *estimate.lock());
        first_reason.filter(|_| exceeded)
    }

    /// The device that runs this one's host route.
    pub fn host(&self) -> Result<&Arc<Self>> {
        let HostRoute::Open { host, .. } = &self.host_route else {
            return Err(Error::no_device(self.device().name(), "it has no host route"));
        };
        if let Some(host) = host.get() {
            return Ok(host);
        }
        let settings = self.settings().clone();
        let (device, stream) = (settings.open_host)(&settings.options)?;
        let pool = self.submitter.pool.for_host_route(device.into());
        let submitter = Submitter::new(pool, stream, settings, true);
        Ok(host.get_or_init(|| Arc::new(Self { submitter, host_route: HostRoute::Closed })))
    }

    /// Whether it refuses the host route.
    pub fn is_strict(&self) -> bool {
        match self.host_route {
            HostRoute::Open { .. } => self.settings().strict.load(Ordering::Relaxed),
            HostRoute::Closed => true,
            HostRoute::Estimated(_) => false,
        }
    }

    pub(super) fn check_may_leave(&self, caller: &Caller<'_>, reason: &Decline) -> Result<()> {
        match self.is_strict() {
            true => Err(Error::strict(caller.operator, self.device().name(), reason)),
            false => Ok(()),
        }
    }

    /// Begins a round trip that moves about that many bytes, unless strict mode refuses it. On a
    /// stand-in there is none to make, and the caller skips the work.
    pub fn leave<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        reason: &Decline,
        bytes: impl FnOnce() -> usize,
    ) -> Result<Option<Trip<'a>>> {
        self.check_may_leave(caller, reason)?;
        let turn = match &self.host_route {
            HostRoute::Open { turn, .. } => Some(turn.lock()),
            HostRoute::Closed => None,
            HostRoute::Estimated(estimate) => {
                let mut estimate = estimate.lock();
                estimate.first_reason.get_or_insert_with(|| reason.clone());
                let left = estimate.allowance.checked_sub(bytes().saturating_add(TRANSFER_BYTES));
                (estimate.allowance, estimate.exceeded) = (left.unwrap_or(0), left.is_none());
                let refusal = || Error::strict(caller.operator, self.device().name(), reason);
                return left.map(|_| None).ok_or_else(refusal);
            }
        };
        let mut locked = self.submitter.lock();
        locked.state.counters.host_trips += 1;
        if locked.state.warned.insert(caller.operator) {
            log::warn!("{} takes the host route on {}: {reason}", caller.operator, self.device());
        }
        drop(locked);
        let _scope = self.settings().observer.enter(self.device(), Scope::Trip(reason));
        Ok(Some(Trip { executor: self, caller, images: FxHashMap::default(), turn, _scope }))
    }

    /// Runs a program's groups in one round trip.
    pub(super) fn launch_on_host(
        &self,
        caller: &Caller<'_>,
        program: &Traced,
        groups: &[Group<'_>],
        reason: &Decline,
    ) -> Result<Served> {
        let reads = groups.iter().flat_map(|group| group.reads(program));
        let writes = groups.iter().flat_map(|group| group.writes(program));
        let views = groups.iter().flat_map(|group| &group.operands).filter_map(|it| it.view());
        let bytes = || views.clone().map(|view| view.byte_span().len()).sum();
        let Some(mut trip) = self.leave(caller, reason, bytes)? else { return Ok(Served::Host) };
        self.reserve(caller, writes.clone())?;
        trip.mirror(views.clone())?;
        reads.into_iter().try_for_each(|view| trip.fetch(view))?;

        let images = views.map(|view| trip.image(view)).collect::<Result<Vec<_>>>()?;
        let mut mirrored: Vec<_> = groups.iter().map(Group::duplicate).collect();
        let operands = mirrored.iter_mut().flat_map(|group| &mut group.operands);
        for (operand, image) in operands.filter(|operand| operand.view().is_some()).zip(&images) {
            *operand = image.into();
        }
        self.host()?.launch(caller, program, &mirrored)?;
        writes.map(slice::from_ref).try_for_each(|view| trip.write_back(view))?;
        Ok(Served::Host)
    }
}

/// About the bytes that it costs to move the elements of `table` that `index` names. Both are
/// `[outer, length, inner]`, and the index counts along the table's length.
pub fn indexed_bytes(table: &View, index: &View) -> usize {
    let dims = index.shape().iter().zip(index.layout().strides());
    let rows: i64 = dims.filter(|&(_, &stride)| stride != 0).map(|(extent, _)| extent).product();
    let elements = (index.numel() as usize).saturating_mul(table.dtype().size());
    elements.saturating_add((rows as usize).saturating_mul(ROW_BYTES)).min(table.byte_span().len())
}

/// One round trip, with copies of its storages on the host, in which views alias as they did.
///
/// The device is locked only for each transfer, so other threads work on while the host computes.
pub struct Trip<'a> {
    executor: &'a Executor,
    caller: &'a Caller<'a>,
    /// For each storage, the first byte that is mirrored, and the bytes from there.
    images: FxHashMap<usize, (usize, View)>,
    turn: Option<MutexGuard<'a, ()>>,
    _scope: Entered,
}

impl Trip<'_> {
    /// Makes room on the host for all the views of the trip.
    pub fn mirror<'v>(&mut self, views: impl Iterator<Item = &'v View>) -> Result<()> {
        let mut spans: FxHashMap<usize, Range<usize>> = FxHashMap::default();
        for view in views {
            let bytes = if view.numel() == 0 { 0..0 } else { view.byte_span() };
            let span = spans.entry(view.storage().id()).or_insert(bytes.clone());
            *span = span.start.min(bytes.start)..span.end.max(bytes.end);
        }
        for (storage, span) in spans {
            let start = span.start - span.start % MIRROR_ALIGNMENT;
            let shape = [(span.end - start) as i64];
            let image = self.executor.host()?.temporary(self.caller, &shape, DType::U8)?;
            self.images.insert(storage, (start, image));
        }
        Ok(())
    }

    /// The view on the host that stands for a mirrored one.
    pub fn image(&self, view: &View) -> Result<View> {
        let ((start, image), layout) = (&self.images[&view.storage().id()], view.layout());
        let offset = (layout.offset() - (start / view.dtype().size()) as i64).max(0);
        Ok(image.reinterpret(Layout::new(layout.shape(), layout.strides(), offset)?, view.dtype()))
    }

    /// Downloads a mirrored view's elements to its image.
    pub fn fetch(&self, view: &View) -> Result<()> {
        for piece in pieces(view)? {
            let mut bytes = zeroed(piece.byte_span().len())?;
            self.executor.download(self.caller, &piece, &mut bytes)?;
            self.executor.host()?.upload(self.caller, &self.image(&piece)?, &bytes)?;
        }
        Ok(())
    }

    /// Uploads the images of the mirrored views that make up one tensor's update. If that stops
    /// partway, the tensor is neither old nor new, so it is poisoned.
    pub fn write_back(&self, views: &[View]) -> Result<()> {
        let pieces = views.iter().map(pieces).collect::<Result<Vec<_>>>()?;
        for (index, piece) in pieces.iter().flatten().enumerate() {
            let poison = |error: &Error| {
                if index > 0 {
                    self.executor.poison(piece, error);
                }
            };
            self.write_piece(piece).inspect_err(poison)?;
        }
        Ok(())
    }

    fn write_piece(&self, piece: &View) -> Result<()> {
        let span = piece.byte_span();
        let mut computed = zeroed(span.len())?;
        self.executor.host()?.download(self.caller, &self.image(piece)?, &mut computed)?;
        if piece.layout().is_dense() {
            return self.executor.upload(self.caller, piece, &computed);
        }
        // The upload also writes the gaps, which another thread may have changed meanwhile.
        let (mut current, size) = (zeroed(span.len())?, piece.dtype().size());
        let mut locked = self.executor.submitter.lock();
        locked.download(self.caller, piece, &mut current)?;
        piece.layout().for_each_run(|run| {
            let [start, end] = [run.start, run.end].map(|at| at as usize * size - span.start);
            current[start..end].copy_from_slice(&computed[start..end]);
        })?;
        locked.upload(self.caller, piece, &current)
    }

    /// A copy on the device of a dense view on the host.
    pub fn upload_result(&self, result: &View) -> Result<View> {
        let layout = result.layout().like(MemoryFormat::Preserve)?;
        let copy = self.executor.allocate(self.caller, layout, result.dtype())?;
        if result.numel() > 0 {
            let mut bytes = zeroed(result.byte_span().len())?;
            self.executor.host()?.download(self.caller, result, &mut bytes)?;
            self.executor.upload(self.caller, &copy, &bytes)?;
        }
        Ok(copy)
    }

    /// Views that cover the elements of `table` that a fetched `index` names, as in
    /// [`indexed_bytes`]: the table itself, unless moving just those is cheaper.
    pub fn indexed(&self, table: &View, index: &View) -> Result<Vec<View>> {
        if indexed_bytes(table, index) == table.byte_span().len() {
            return Ok(vec![table.clone()]);
        }
        let mut bytes = zeroed(index.numel() as usize * size_of::<i64>())?;
        self.executor.host()?.read(self.caller, &self.image(index)?, &mut bytes)?;
        let (layout, [_, length, inner]) =
            (table.layout(), [0, 1, 2].map(|dim| index.shape()[dim]));
        let mut positions = Vec::new();
        for (at, row) in (0..).zip(bytes.as_chunks().0.iter().map(|&row| i64::from_ne_bytes(row))) {
            if (0..layout.shape()[1]).contains(&row) {
                let coordinates = [at / (length * inner), row, at % inner];
                let steps =
                    coordinates.iter().zip(layout.strides()).map(|(at, stride)| at * stride);
                positions.push(layout.offset() + steps.sum::<i64>());
            }
        }
        positions.sort_unstable();
        positions.dedup();
        let runs = positions.chunk_by(|a, b| a + 1 == *b);
        let run =
            |run: &[i64]| Ok(table.with_layout(Layout::new(&[run.len() as i64], &[1], run[0])?));
        runs.map(run).collect()
    }

    /// Lets other trips begin. Code that may itself use the device must not run before this.
    pub fn end_turn(&mut self) {
        self.turn = None;
    }
}
