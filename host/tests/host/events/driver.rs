//! A driver whose queue is a thread, which a test can hold back. It has memory and nothing else.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use opdock_plugin::{
    Context, DeviceInfo, Driver, Error, Events, Options, PinnedBlock, PinnedMemory, PinnedRange,
    Result, Synchronize, Table, driver_table,
};

pub(super) const QUEUED: Table =
    driver_table!("queued", Queued: Synchronize + Events + PinnedMemory);
/// The same driver as ABI 1.0 has it.
pub(super) const PLAIN: Table = driver_table!("queued", Queued: Synchronize);

/// A device runs no work while its gate, which the option `queued.gate` picks, is locked.
static GATES: [Mutex<()>; 8] = [const { Mutex::new(()) }; _];

pub(super) fn hold(gate: usize) -> MutexGuard<'static, ()> {
    GATES[gate].lock().unwrap_or_else(PoisonError::into_inner)
}

type Buffer = Arc<Mutex<Vec<u8>>>;
type Event = Arc<OnceLock<Instant>>;

struct Queued {
    jobs: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    /// A pinned copy of this many bytes fails late: the option `queued.failing`.
    failing: Option<usize>,
    /// The submissions that have failed and are yet to be reported.
    failed: Arc<Mutex<Vec<u64>>>,
}

impl Queued {
    fn push(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        self.jobs.send(Box::new(job)).map_err(Error::failed)
    }

    fn copy(
        &self,
        range: PinnedRange,
        context: &Context<'_, Buffer>,
        copy: impl FnOnce(PinnedRange) + Send + 'static,
    ) -> Result<()> {
        let (failed, submission) = (self.failed.clone(), context.submission());
        match self.failing == Some(range.bytes()) {
            true => self.push(move || failed.lock().unwrap().push(submission)),
            false => self.push(move || copy(range)),
        }
    }
}

impl Driver for Queued {
    type Buffer = Buffer;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("a queue on a thread").max_allocation(1 << 20)])
    }

    fn open(_: usize, options: &Options) -> Result<Self> {
        let gate = options.parse("queued.gate")?;
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(move || {
            for job in queue {
                drop(gate.map(hold));
                job();
            }
        });
        Ok(Self { jobs, failing: options.parse("queued.failing")?, failed: Arc::default() })
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Arc::new(vec![0; bytes].into()))
    }

    fn upload(&self, buffer: &Buffer, offset: usize, source: &[u8]) -> Result<()> {
        let (buffer, source) = (buffer.clone(), source.to_vec());
        self.push(move || buffer.lock().unwrap()[offset..][..source.len()].copy_from_slice(&source))
    }

    fn download(&self, buffer: &Buffer, offset: usize, target: &mut [u8]) -> Result<()> {
        self.record(false)?.wait();
        target.copy_from_slice(&buffer.lock()?[offset..][..target.len()]);
        Ok(())
    }
}

impl Synchronize for Queued {
    fn synchronize(&self) -> Result<()> {
        self.record(false)?.wait();
        let failed = self.failed.lock()?.pop();
        failed.map_or(Ok(()), |submission| Err(Error::deferred(Some(submission), "a bus error")))
    }
}

impl Events for Queued {
    type Event = Event;

    fn record(&self, _: bool) -> Result<Event> {
        let event = Event::default();
        let queued = event.clone();
        self.push(move || _ = queued.set(Instant::now())).map(|()| event)
    }

    fn query(&self, event: &Event) -> Result<bool> {
        Ok(event.get().is_some())
    }

    fn wait(&self, event: &Event) -> Result<()> {
        event.wait();
        if self.failed.lock()?.is_empty() {
            Ok(())
        } else {
            Err(Error::deferred(None, "see above"))
        }
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        let times = start.get().zip(end.get()).ok_or_else(|| Error::failed("one is not complete"));
        times.map(|(start, end)| *end - *start)
    }
}

impl PinnedMemory for Queued {
    fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBlock> {
        PinnedBlock::new(bytes)
    }

    fn upload_pinned(
        &self,
        (target, offset): (&Buffer, usize),
        source: PinnedRange,
        context: &Context<'_, Buffer>,
    ) -> Result<()> {
        let target = target.clone();
        self.copy(source, context, move |it| {
            it.read(&mut target.lock().unwrap()[offset..][..it.bytes()])
        })
    }

    fn download_pinned(
        &self,
        target: PinnedRange,
        (source, offset): (&Buffer, usize),
        context: &Context<'_, Buffer>,
    ) -> Result<()> {
        let source = source.clone();
        self.copy(target, context, move |it| {
            it.write(&source.lock().unwrap()[offset..][..it.bytes()])
        })
    }
}
