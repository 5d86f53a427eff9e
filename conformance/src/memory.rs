//! Checks of the memory functions. Each runs beside the driver, against a model of its buffers.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fastrand::Rng;
use opdock_base::Error;
use opdock_driver::Buffer;
use serde::{Deserialize, Serialize};

use crate::device::{Attempt, Device};
use crate::generate::mix;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Check {
    /// Buffers of up to `size` bytes come and go, and ranges of them are written, copied and read.
    Sequence,
    /// The same on several threads, which share one open device or have one each.
    Threads,
    /// Ranges on both sides of byte `size` of one buffer.
    Far,
    /// Buffers of `size` bytes in all are allocated and freed, one at a time.
    Leak,
    /// More is asked for than any device has.
    Impossible,
    /// Programs run over `size` elements. It counts for them, and not for the memory functions.
    Count,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Scenario {
    pub(crate) check: Check,
    pub(crate) seed: u64,
    pub(crate) size: usize,
    pub(crate) steps: usize,
}

pub(crate) fn scenarios(
    seed: u64,
    thorough: bool,
    can_hold: impl Fn(usize) -> bool,
) -> Vec<Scenario> {
    let sizes = [1, 7, 64, 257, 4097, 70_001, 1 << 20 | 3, 9 << 20 | 5].into_iter().cycle();
    let sequences = sizes
        .take(if thorough { 80 } else { 16 })
        .map(|size| (Check::Sequence, size, if size > 1 << 20 { 24 } else { 200 }));
    let far = [1 << 31, 1 << 32]
        .into_iter()
        .take(1 + usize::from(thorough))
        .map(|size| (Check::Far, size, 40));
    let sized =
        sequences.chain([(Check::Threads, 300, 1500), (Check::Threads, 70_001, 200)]).chain(far);
    let all = sized.filter(|scenario| can_hold(scenario.1)).chain([
        (Check::Leak, if thorough { 1 << 37 } else { 1 << 31 }, 0),
        (Check::Impossible, 1 << 60, 0),
    ]);
    all.enumerate()
        .map(|(index, (check, size, steps))| Scenario {
            check,
            seed: mix((seed, index)),
            size,
            steps,
        })
        .collect()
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

    fn far(self, device: &Device) -> Result<()> {
        const WINDOW: usize = 4096;
        let random = &mut Rng::with_seed(self.seed);
        let far = Mirrored::new(device, self.size.max(2 * WINDOW) - WINDOW / 2, WINDOW, random)?;
        // An offset that wraps lands here.
        let mut live = vec![Mirrored { start: 0, model: vec![0; WINDOW], ..far.clone() }, far];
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

fn mapped_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size =
        status.lines().find_map(|line| line.strip_prefix("VmSize:")?.trim().strip_suffix(" kB"));
    Ok(size.context("the process has no VmSize")?.parse::<usize>()? * 1024)
}

/// The end of a buffer, and what it should hold.
#[derive(Clone)]
struct Mirrored<'a> {
    device: &'a Device,
    buffer: Rc<Buffer>,
    start: usize,
    model: Vec<u8>,
}

type Range = std::ops::Range<usize>;

/// It has a byte at least, and often touches an end or is short.
fn range(random: &mut Rng, length: usize) -> Range {
    let start = if random.u8(..4) == 0 { 0 } else { random.usize(..length) };
    match random.u8(..4) {
        0 => start..length,
        1 => start..length.min(start + random.usize(1..=9)),
        _ => start..random.usize(start + 1..=length),
    }
}

impl<'a> Mirrored<'a> {
    fn new(device: &'a Device, start: usize, length: usize, random: &mut Rng) -> Result<Self> {
        let buffer = device.allocate(start.saturating_add(length))?.into();
        let mut mirrored = Self { device, buffer, start, model: vec![0; length] };
        mirrored.write(0..length, random).map(|()| mirrored)
    }

    /// Where a range of the model starts on the device.
    fn place(&self, range: &Range) -> (&Buffer, usize) {
        (&self.buffer, self.start + range.start)
    }

    fn upload(&mut self, random: &mut Rng) -> Result<()> {
        self.write(range(random, self.model.len()), random)
    }

    fn write(&mut self, range: Range, random: &mut Rng) -> Result<()> {
        // The source is misaligned too.
        let skew = random.usize(..4);
        let mut source = vec![0; skew + range.len()];
        random.fill(&mut source);
        self.model[range.clone()].copy_from_slice(&source[skew..]);
        self.device.upload(&self.buffer, self.start + range.start, &source[skew..])?;
        // An upload has read its source when it returns.
        source.fill(0xee);
        std::hint::black_box(source);
        Ok(())
    }

    fn verify(&self, range: Range) -> Result<()> {
        const GUARD: [u8; 67] = [0xa5; _];
        let mut target = [&GUARD, &vec![GUARD[0]; range.len()][..], &GUARD].concat();
        let inside = GUARD.len()..GUARD.len() + range.len();
        let (first, size) = (self.start + range.start, self.buffer.bytes());
        self.device.download(&self.buffer, first, &mut target[inside.clone()])?;
        let what =
            format!("a download of {} bytes from byte {first} of a buffer of {size}", range.len());
        ensure!(
            target.starts_with(&GUARD) && target.ends_with(&GUARD),
            "{what} wrote outside its target"
        );
        let (found, right) = (&target[inside], &self.model[range]);
        if found != right {
            let at = found.iter().zip(right).take_while(|(found, right)| found == right).count();
            bail!(
                "{what} gave {:#04x} for byte {}, which should be {:#04x}",
                found[at],
                first + at,
                right[at]
            );
        }
        Ok(())
    }
}

/// Copies a range to another buffer, or within one. The driver may decline.
fn copy(live: &mut [Mirrored<'_>], to: usize, from: usize, random: &mut Rng) -> Result<()> {
    let (mut target, mut source) =
        (range(random, live[to].model.len()), range(random, live[from].model.len()));
    let apart = if to == from { target.start.abs_diff(source.start) } else { usize::MAX };
    let length = target.len().min(source.len()).min(apart);
    (target.end, source.end) = (target.start + length, source.start + length);
    let device = live[to].device;
    if length > 0
        && device.copy(live[to].place(&target), live[from].place(&source), length)?.is_ok()
    {
        let bytes = live[from].model[source].to_vec();
        live[to].model[target].copy_from_slice(&bytes);
    }
    Ok(())
}
