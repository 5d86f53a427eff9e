//! Checks of the slots that compute nothing. Each runs beside the driver, against a model of its buffers.

use anyhow::{Context, Result, anyhow, bail, ensure};
use fastrand::Rng;
use opdock_base::Error;
use opdock_driver::Ability;
use serde::{Deserialize, Serialize};

use crate::device::{Attempt, Device};
use crate::generate::{Depth, mix};
use crate::mirrored::{Mirrored, copy, range};
use crate::{events, pinned};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Check {
    /// Buffers of up to `size` bytes come and go, and ranges of them are written, copied and read.
    Sequence,
    /// The same on several threads, which share one open device or have one each.
    Threads,
    /// Transfers and copies of up to `size` bytes, as long as a model's largest weight.
    Long,
    /// `steps` small buffers are alive at once.
    Many,
    /// `steps` large buffers, of `size` bytes in all, are alive at once.
    Crowd,
    /// Ranges on both sides of byte `size` of one buffer.
    Far,
    /// Buffers of `size` bytes in all are allocated and freed, one at a time.
    Leak,
    /// More is asked for than any device has.
    Impossible,
    /// Programs run over `size` elements. It counts for them, and not for the memory functions.
    Count,
    /// The device is opened with options that the driver does not know.
    Options,
    /// The free memory is plausible.
    FreeMemory,
    /// Events are recorded among copies of `size` bytes, and polled, waited for and released.
    Events,
    /// The same, while other threads wait for them.
    EventThreads,
    /// The time between events agrees with the host's clock.
    EventTimes,
    /// Pinned blocks of up to `size` bytes come and go, and ranges of them are copied.
    Pinned,
    /// The same, with ranges on both sides of byte `size` of one buffer.
    PinnedFar,
    /// Blocks of `size` bytes in all are pinned and freed, and then more than any host has.
    PinnedLimits,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Scenario {
    pub(crate) check: Check,
    pub(crate) seed: u64,
    pub(crate) size: usize,
    pub(crate) steps: usize,
}

/// Those for the memory functions, or for the [`Ability`] of that name.
pub(crate) fn scenarios(
    claim: &str,
    seed: u64,
    depth: Depth,
    can_hold: impl Fn(usize) -> bool,
) -> Vec<Scenario> {
    let Depth { thorough, every } = depth;
    let sizes = [1, 7, 64, 257, 4097, 70_001, 1 << 20 | 3, 9 << 20 | 5];
    let sequences = |check, count: usize| {
        let sizes = sizes.into_iter().cycle().take(if thorough { 5 * count } else { count });
        sizes.map(move |size| (check, size, if size > 1 << 20 { 24 } else { 200 }))
    };
    let far = |check| {
        let distances = [1 << 31, 1 << 32].into_iter().take(1 + usize::from(thorough));
        distances.map(move |size| (check, size, 40))
    };
    let (mut all, others): (Vec<_>, _) = match Ability::named(claim) {
        None => {
            let threads = [(Check::Threads, 300, 1500), (Check::Threads, 70_001, 200)];
            let long = [
                (Check::Long, (41 << 20) / every + 3, 4),
                (Check::Long, (depth.budget().min(4.0) * 272e6) as usize | 1, 1),
            ];
            let many = (Check::Many, 300, 70_000 / every);
            let sized = sequences(Check::Sequence, 16).chain(threads).chain(far(Check::Far));
            let sized = sized.chain(long).chain([many, (Check::Crowd, (5 << 29) / every, 80)]);
            let leak = (Check::Leak, if thorough { 1 << 37 } else { 1 << 31 }, 0);
            (sized.collect(), vec![leak, (Check::Impossible, 1 << 60, 0), (Check::Options, 0, 0)])
        }
        Some(Ability::Events) => {
            let more = [(Check::EventThreads, 70_001, 200), (Check::EventTimes, 4097, 1100)];
            (sequences(Check::Events, 8).chain(more).collect(), Vec::new())
        }
        Some(Ability::PinnedMemory) => {
            let sized = sequences(Check::Pinned, 8).chain(far(Check::PinnedFar));
            (sized.collect(), vec![(Check::PinnedLimits, 1 << 29, 0)])
        }
        Some(Ability::FreeMemory) => (Vec::new(), vec![(Check::FreeMemory, 0, 0)]),
    };
    all.retain(|scenario| can_hold(scenario.1));
    let scenario =
        |(index, (check, size, steps))| Scenario { check, seed: mix((seed, index)), size, steps };
    all.into_iter().chain(others).enumerate().map(scenario).collect()
}

impl Scenario {
    pub(crate) fn run(self, device: &Device) -> Result<Attempt> {
        device.release();
        match self.check {
            Check::Sequence => self.sequence(device)?,
            Check::Threads => std::thread::scope(|scope| {
                let threads = [0, 1, 2, 3, 4].map(|index| {
                    let own = Self { seed: mix((self.seed, index)), ..self };
                    scope.spawn(move || {
                        if index < 3 {
                            own.sequence(device)
                        } else {
                            own.sequence(&device.reopen()?)
                        }
                    })
                });
                threads.into_iter().try_for_each(|thread| {
                    thread.join().map_err(|_| anyhow!("a thread panicked"))?
                })
            })?,
            Check::Count => return crate::count::run(device, self.size as i64),
            Check::Options => self.unknown_options(device)?,
            Check::FreeMemory => free_memory(device)?,
            Check::Events => events::sequence(self, device)?,
            Check::EventThreads => events::threads(self, device)?,
            Check::EventTimes => {
                if let Err(declined) = events::times(self, device)? {
                    return Ok(Err(declined));
                }
            }
            Check::Pinned => pinned::sequence(self, device, 0)?,
            Check::PinnedFar => {
                const WINDOW: usize = 4096;
                let start = self.size.saturating_sub(WINDOW / 2);
                pinned::sequence(Self { size: WINDOW, ..self }, device, start)?;
            }
            Check::PinnedLimits => pinned::limits(self, device)?,
            Check::Long => self.long(device)?,
            Check::Many => self.many(device)?,
            Check::Crowd => self.crowd(device)?,
            Check::Far => self.far(device)?,
            Check::Leak => self.leak(device)?,
            // The host never asks for more than the largest buffer that a driver declares.
            Check::Impossible => {
                let bytes = device
                    .driver
                    .info()
                    .max_allocation
                    .map_or(self.size, |largest| largest.min(1 << 28));
                let given = match device.driver.allocate(bytes) {
                    Err(Error::OutOfMemory { .. }) => false,
                    other => other
                        .map(|_| true)
                        .context("`allocate` must succeed or be out of memory")?,
                };
                ensure!(!given || bytes < self.size, "it claims to have allocated {bytes} bytes");
                Self { size: 100, steps: 20, ..self }.sequence(device)?;
            }
        }
        device.read_busy_time()?;
        Ok(Ok(device.synchronize()?))
    }

    fn sequence(self, device: &Device) -> Result<()> {
        let (random, mut live) = (&mut Rng::with_seed(self.seed), Vec::<Mirrored<'_>>::new());
        for step in 0..self.steps {
            let (index, other) =
                (random.usize(..live.len().max(1)), random.usize(..live.len().max(1)));
            let done = match random.u8(..10) {
                kind if live.is_empty() || (kind < 2 && live.len() < 12) => {
                    let size = if random.bool() { self.size } else { random.usize(1..=self.size) };
                    Mirrored::new(device, 0, size, random).map(|buffer| live.push(buffer))
                }
                // With any work on it still in flight.
                0..=2 => {
                    live.swap_remove(index);
                    Ok(())
                }
                3..=5 => live[index].upload(random),
                6 | 7 if device.driver.copies() => copy(&mut live, index, other, random),
                _ => live[index].verify(range(random, live[index].model.len())),
            };
            done.with_context(|| format!("in step {step}"))?;
        }
        live.iter()
            .try_for_each(|buffer| buffer.verify(0..buffer.model.len()))
            .context("at the end")
    }

    /// An application gives all its options to every driver. No host did before ABI 1.1.
    fn unknown_options(self, device: &Device) -> Result<()> {
        let (plugin, mut options) = (device.driver.plugin(), device.options.clone());
        if (plugin.abi_version().major, plugin.abi_version().minor) >= (1, 1) {
            let keys = [format!("{}.no_such_option", plugin.name()), "other.threads".into()];
            options.vendor.extend(keys.map(|key| (key, "%s \u{e9}".repeat(200))));
        }
        let opened = Device::open(plugin, device.driver.index(), options);
        let opened = opened.context("`open` must ignore an option that it does not know")?;
        Self { size: 100, steps: 20, ..self }.sequence(&opened)?;
        Ok(opened.synchronize()?)
    }

    fn long(self, device: &Device) -> Result<()> {
        let random = &mut Rng::with_seed(self.seed);
        let [source, target] = [(); 2].map(|()| Mirrored::new(device, 0, self.size, random));
        let (mut source, mut target) = (source?, target?);
        target.verify(0..self.size)?;
        for _ in 0..self.steps {
            let [from, to, margin] = [(); 3].map(|()| random.usize(..=self.size / 64));
            let length = self.size - from.max(to) - margin;
            source.write(from..from + length, random)?;
            source.verify(to..to + length)?;
            target.copy_from(to, &source, from..from + length)?;
            target.verify(0..self.size)?;
        }
        Ok(())
    }

    /// Half are replaced while the others live, so that a table of buffers is reused when full.
    fn many(self, device: &Device) -> Result<()> {
        let random = &mut Rng::with_seed(self.seed);
        let mut new = |_| Mirrored::new(device, 0, random.usize(1..=self.size), random);
        let mut live = (0..self.steps).map(&mut new).collect::<Result<Vec<_>>>()?;
        for index in (0..self.steps).step_by(2) {
            live[index] = new(index)?;
        }
        let all = live.iter().try_for_each(|buffer| buffer.verify(0..buffer.model.len()));
        all.with_context(|| format!("with {} buffers alive", self.steps))
    }

    /// An address that wraps lands in the first buffers, so those are checked whole, and of the
    /// others only the ends.
    fn crowd(self, device: &Device) -> Result<()> {
        let (random, each) =
            (&mut Rng::with_seed(self.seed), (self.size / self.steps.max(1)).max(1));
        let new = |index| {
            let checked = if index < 2 { each } else { each.min(4096) };
            Mirrored::new(device, each - checked, checked, random)
        };
        let live = (0..self.steps).map(new).collect::<Result<Vec<_>>>()?;
        let all = live.iter().try_for_each(|buffer| buffer.verify(0..buffer.model.len()));
        all.with_context(|| format!("with {} buffers of {each} bytes alive", self.steps))
    }

    fn far(self, device: &Device) -> Result<()> {
        const WINDOW: usize = 4096;
        let random = &mut Rng::with_seed(self.seed);
        let far = Mirrored::new(device, self.size.max(2 * WINDOW) - WINDOW / 2, WINDOW, random)?;
        // An offset that wraps lands here.
        let mut live = vec![far.beginning(WINDOW), far];
        live[0].write(0..WINDOW, random)?;
        for step in 0..self.steps {
            live[step % 2].upload(random)?;
            if device.driver.copies() {
                copy(&mut live, step % 2, 1 - step % 2, random)?;
            }
            live.iter().try_for_each(|buffer| buffer.verify(range(random, WINDOW)))?;
        }
        live.iter().try_for_each(|buffer| buffer.verify(0..WINDOW))
    }

    /// A leak shows as the end of the device's memory, or as growth of this process.
    fn leak(self, device: &Device) -> Result<()> {
        let info = device.driver.info();
        let limits =
            [info.memory.map(|bytes| bytes / 16), info.max_allocation, Some(self.size / 64)];
        let block = limits.into_iter().flatten().min().unwrap_or(1).clamp(1, 1 << 28);
        let cycle = || -> opdock_base::Result<()> {
            device.upload(&device.allocate(block)?, 0, &[1])?;
            device.synchronize()
        };
        // A driver may keep a few freed buffers for itself.
        (0..8).try_for_each(|_| cycle())?;
        let (before, cycles) = (mapped_bytes()?, (self.size / block).min(1024));
        for done in 0..cycles {
            match cycle() {
                Err(Error::OutOfMemory { .. }) => {
                    bail!("it ran out of memory after {done} buffers of {block} bytes, all freed")
                }
                other => other?,
            }
        }
        let (grown, total) = (mapped_bytes()?.saturating_sub(before), cycles * block);
        ensure!(
            grown < (total / 4 * 3).max(1 << 28),
            "the process grew by {grown} bytes while {total} were allocated and freed"
        );
        Ok(())
    }
}

/// Other processes take and free memory at any time, so only a gross error can be told.
fn free_memory(device: &Device) -> Result<()> {
    let read = || device.driver.free_memory()?.context("it tells the free memory only at times");
    let (free, info) = (read()?, device.driver.info());
    let Some(all) = info.memory else { return Ok(()) };
    ensure!(free <= all as u64, "it says that {free} bytes are free, of {all} in all");
    let bytes = (all / 32).min(info.max_allocation.unwrap_or(usize::MAX));
    if free < bytes as u64 / 8 {
        let written = device.allocate(bytes).and_then(|it| device.upload(&it, bytes - 1, &[1]));
        ensure!(
            written.and_then(|()| device.synchronize()).is_err(),
            "it says that {free} bytes are free, but then gave a buffer of {bytes}"
        );
    }
    Ok(())
}

pub(crate) fn mapped_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size =
        status.lines().find_map(|line| line.strip_prefix("VmSize:")?.trim().strip_suffix(" kB"));
    Ok(size.context("the process has no VmSize")?.parse::<usize>()? * 1024)
}
