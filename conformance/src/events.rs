//! Checks of a driver's events.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use opdock_driver::{Ability, Buffer, Event, Waited};

use crate::device::{Attempt, Device};
use crate::memory::Scenario;

/// How long the device is left idle between two timed events.
const PAUSE: Duration = Duration::from_millis(40);
/// What a device's clock may be off by, besides a tenth of the time.
const RESOLUTION: Duration = Duration::from_millis(2);

/// Work for events to follow.
struct Work<'a> {
    device: &'a Device,
    buffers: [Buffer; 2],
    bytes: Vec<u8>,
}

impl<'a> Work<'a> {
    fn new(device: &'a Device, size: usize) -> Result<Self> {
        let bytes = vec![0; size.max(1)];
        Ok(Self { device, buffers: [device.store(&bytes)?, device.store(&bytes)?], bytes })
    }

    fn queue(&self) -> Result<()> {
        let [first, second] = &self.buffers;
        self.device.upload(first, 0, &self.bytes)?;
        _ = self.device.copy((second, 0), (first, 0), self.bytes.len())?;
        Ok(())
    }

    fn record(&self) -> Result<Event> {
        let recorded = self.device.record_event(false)?;
        recorded.map_err(|reason| anyhow!("only a timed event may be declined: {reason}"))
    }

    /// What a download has written when an event after it is complete must be all that it writes.
    /// Whether that is right is for the checks of pinned memory to say.
    fn check_covers_copies(&mut self, random: &mut Rng) -> Result<()> {
        let Self { device, buffers: [source, _], bytes } = self;
        random.fill(bytes);
        device.upload(source, 0, bytes)?;
        let Ok(mut block) = device.driver.allocate_pinned(bytes.len()) else { return Ok(()) };
        device.download_pinned(&mut block, 0..bytes.len(), (source, 0))?;
        if random.bool() {
            poll(|| block.is_idle())?;
        }
        let early = block.bytes()?.to_vec();
        device.synchronize()?;
        ensure!(early == block.bytes()?, "an event was complete before an earlier copy had ended");
        Ok(())
    }
}

/// Asks until the answer is yes. If it never is, the suite finds a hang.
pub(crate) fn poll(mut is_complete: impl FnMut() -> opdock::Result<bool>) -> Result<()> {
    while !is_complete()? {
        std::thread::yield_now();
    }
    Ok(())
}

fn wait(event: &Event) -> Result<()> {
    ensure!(event.wait()? == Waited::Clean, "`wait_event` says that sound work has failed");
    ensure!(event.query()?, "an event is not complete after `wait_event`");
    Ok(())
}

pub(crate) fn sequence(
    Scenario { seed, size, steps, .. }: Scenario,
    device: &Device,
) -> Result<()> {
    let (random, mut work) = (&mut Rng::with_seed(seed), Work::new(device, size)?);
    // The oldest first, of which the first `complete` must be so.
    let (mut live, mut complete) = (Vec::<Event>::new(), 0);
    for step in 0..steps {
        let index = random.usize(..live.len().max(1));
        let mut act = || {
            match random.u8(..12) {
                kind if live.is_empty() || kind < 5 => {
                    work.queue()?;
                    live.push(work.record()?);
                }
                // It need not be complete.
                5 | 6 => {
                    live.remove(index);
                    complete -= usize::from(index < complete);
                }
                7 | 8 => wait(&live[index]).map(|()| complete = complete.max(index + 1))?,
                9 => poll(|| live[index].query()).map(|()| complete = complete.max(index + 1))?,
                10 if device.driver.claims().has(Ability::PinnedMemory) => {
                    work.check_covers_copies(random)?;
                }
                _ => device.synchronize().map(|()| complete = live.len())?,
            }
            live[..complete].iter().try_for_each(|event| {
                ensure!(event.query()?, "an event is not complete, though later work has ended");
                Ok(())
            })
        };
        act().with_context(|| format!("in step {step}"))?;
    }
    Ok(())
}

/// This thread queues work and records, while others wait, poll and release.
pub(crate) fn threads(Scenario { size, steps, .. }: Scenario, device: &Device) -> Result<()> {
    let work = Work::new(device, size)?;
    std::thread::scope(|scope| {
        let (senders, waiters): (Vec<_>, Vec<_>) = [false, false, true]
            .into_iter()
            .map(|polls| {
                let (sender, events) = mpsc::channel::<Event>();
                let finish = move |it: Event| if polls { poll(|| it.query()) } else { wait(&it) };
                (sender, scope.spawn(move || events.into_iter().try_for_each(finish)))
            })
            .unzip();
        for sender in senders.iter().cycle().take(steps) {
            work.queue()?;
            // A waiter that has gone has an error to give.
            _ = sender.send(work.record()?);
        }
        drop(senders);
        waiters
            .into_iter()
            .try_for_each(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}

/// The host's clock bounds the time between two events on both sides, however slow the machine is.
pub(crate) fn times(Scenario { size, steps, .. }: Scenario, device: &Device) -> Result<Attempt> {
    let (work, before) = (Work::new(device, size)?, Instant::now());
    let start = match device.record_event(true)? {
        Ok(event) => event,
        Err(declined) => return Ok(Err(declined)),
    };
    let record = || {
        work.queue()?;
        device.record_event(true)?.map_err(|why| anyhow!("it keeps the time only at first: {why}"))
    };
    wait(&start)?;
    std::thread::sleep(PAUSE);
    let middle = record()?;
    let (first, most) = (middle.elapsed_since(&start)?, before.elapsed());
    let near = |time: Duration| time / 10 + RESOLUTION;
    ensure!(
        first >= PAUSE - near(PAUSE) && first <= most + near(most),
        "it gives {first:?} between two events that are {PAUSE:?} to {most:?} apart"
    );
    let none = start.elapsed_since(&start)?;
    ensure!(none.is_zero(), "it gives {none:?} from an event to itself");

    // Many are alive at once, and none may take the place of another.
    let later = (0..steps.max(1)).map(|_| record()).collect::<Result<Vec<_>>>()?;
    let end = &later[later.len() - 1];
    let (second, whole) = (end.elapsed_since(&middle)?, end.elapsed_since(&start)?);
    let again = middle.elapsed_since(&start)?;
    ensure!(again == first, "it gave {first:?} between two events, and later {again:?}");
    ensure!(
        whole.abs_diff(first + second) <= near(whole),
        "it gives {first:?} and {second:?} for two stretches, and {whole:?} for both"
    );
    Ok(Ok(()))
}
