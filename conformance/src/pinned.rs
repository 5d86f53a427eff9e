//! Checks of a driver's pinned memory, against a model of its blocks.

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use opdock_base::Error;
use opdock_driver::Pinned;

use crate::device::Device;
use crate::events::poll;
use crate::memory::{Scenario, mapped_bytes};
use crate::mirrored::{Mirrored, Range, range};

/// A block, and what it should hold once its copies have ended.
struct Block {
    pinned: Pinned,
    model: Vec<u8>,
}

impl Block {
    fn new(device: &Device, length: usize, random: &mut Rng) -> Result<Self> {
        let mut block =
            Self { pinned: device.driver.allocate_pinned(length)?, model: vec![0; length] };
        block.write(0..length, random).map(|()| block)
    }

    fn write(&mut self, range: Range, random: &mut Rng) -> Result<()> {
        random.fill(&mut self.model[range.clone()]);
        self.pinned.bytes_mut()?[range.clone()].copy_from_slice(&self.model[range]);
        Ok(())
    }

    fn verify(&self) -> Result<()> {
        let (found, right) = (self.pinned.bytes()?, &self.model[..]);
        if found != right {
            let at = found.iter().zip(right).take_while(|(found, right)| found == right).count();
            let (length, found, right) = (found.len(), found[at], right[at]);
            bail!("byte {at} of a pinned block of {length} is {found:#04x}, not {right:#04x}");
        }
        Ok(())
    }

    /// Equally long ranges of it and of a buffer.
    fn ranges(&self, buffer: &Mirrored<'_>, random: &mut Rng) -> [Range; 2] {
        let ranges = [self.model.len(), buffer.model.len()].map(|length| range(random, length));
        let length = ranges[0].len().min(ranges[1].len());
        ranges.map(|range| range.start..range.start + length)
    }
}

/// Copies ranges among two buffers and a few blocks. It waits only to read or write a block, so
/// each copy must keep its place in the queue. The first buffer's ranges lie from byte `start` on.
pub(crate) fn sequence(scenario: Scenario, device: &Device, start: usize) -> Result<()> {
    let (random, size) = (&mut Rng::with_seed(scenario.seed), scenario.size.max(1));
    let mut buffers =
        [Mirrored::new(device, start, size, random)?, Mirrored::new(device, 0, size, random)?];
    let mut blocks = [Block::new(device, size, random)?, Block::new(device, size, random)?];
    for step in 0..scenario.steps {
        let (index, which) = (random.usize(..blocks.len()), random.usize(..buffers.len()));
        let (block, buffer) = (&mut blocks[index], &mut buffers[which]);
        let [own, other] = block.ranges(buffer, random);
        let mut act = || match random.u8(..16) {
            0..=3 => {
                buffer.model[other.clone()].copy_from_slice(&block.model[own.clone()]);
                Ok(device.upload_pinned(buffer.place(&other), &mut block.pinned, own.clone())?)
            }
            4..=7 => {
                block.model[own.clone()].copy_from_slice(&buffer.model[other.clone()]);
                Ok(device.download_pinned(&mut block.pinned, own.clone(), buffer.place(&other))?)
            }
            8 => buffer.upload(random),
            9 => buffer.verify(other.clone()),
            10 => block.write(own.clone(), random),
            11 => block.verify(),
            12 => poll(|| block.pinned.is_idle()).and_then(|()| block.verify()),
            // With any copies of it still in flight.
            13 if which > 0 => Mirrored::new(device, 0, size, random).map(|new| *buffer = new),
            14 => Block::new(device, random.usize(1..=size), random)
                .and_then(|new| std::mem::replace(block, new).verify()),
            _ => Ok(()),
        };
        act().with_context(|| format!("in step {step}"))?;
    }
    let verified = blocks.iter().try_for_each(Block::verify);
    verified
        .and_then(|()| buffers.iter().try_for_each(|it| it.verify(0..size)))
        .context("at the end")
}

/// A leak shows as growth of this process. More than any host has must be out of memory.
pub(crate) fn limits(Scenario { size, .. }: Scenario, device: &Device) -> Result<()> {
    const CYCLES: usize = 32;
    const IMPOSSIBLE: usize = 1 << 60;
    let cycle = || device.driver.allocate_pinned((size / CYCLES).max(1)).map(drop);
    // A driver may keep a few freed blocks for itself.
    (0..4).try_for_each(|_| cycle())?;
    let before = mapped_bytes()?;
    for done in 0..CYCLES {
        let failed = |error| anyhow::anyhow!("after {done} more blocks, all freed: {error}");
        cycle().map_err(failed)?;
    }
    let grown = mapped_bytes()?.saturating_sub(before);
    ensure!(
        grown < (size / 4 * 3).max(1 << 28),
        "the process grew by {grown} bytes while {size} were pinned and freed"
    );
    match device.driver.allocate_pinned(IMPOSSIBLE) {
        Err(Error::OutOfMemory { .. }) => Ok(()),
        Err(error) => Err(error).context("`allocate_pinned` must succeed or be out of memory"),
        Ok(_) => bail!("it claims to have pinned {IMPOSSIBLE} bytes"),
    }
}
