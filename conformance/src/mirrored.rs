//! A buffer on the device under test, beside a model of what it should hold.

use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use opdock_driver::Buffer;

use crate::device::Device;

/// The end of a buffer, and what it should hold.
#[derive(Clone)]
pub(crate) struct Mirrored<'a> {
    device: &'a Device,
    buffer: Rc<Buffer>,
    start: usize,
    pub(crate) model: Vec<u8>,
}

pub(crate) type Range = std::ops::Range<usize>;

/// It has a byte at least, and often touches an end or is short.
pub(crate) fn range(random: &mut Rng, length: usize) -> Range {
    let start = if random.u8(..4) == 0 { 0 } else { random.usize(..length) };
    match random.u8(..4) {
        0 => start..length,
        1 => start..length.min(start + random.usize(1..=9)),
        _ => start..random.usize(start + 1..=length),
    }
}

impl<'a> Mirrored<'a> {
    pub(crate) fn new(
        device: &'a Device,
        start: usize,
        length: usize,
        random: &mut Rng,
    ) -> Result<Self> {
        let buffer = device.allocate(start.saturating_add(length))?.into();
        let mut mirrored = Self { device, buffer, start, model: vec![0; length] };
        mirrored.write(0..length, random).map(|()| mirrored)
    }

    /// The first `length` bytes of the same buffer, with no content yet.
    pub(crate) fn beginning(&self, length: usize) -> Self {
        Self { start: 0, model: vec![0; length], ..self.clone() }
    }

    /// Where a range of the model starts on the device.
    pub(crate) fn place(&self, range: &Range) -> (&Buffer, usize) {
        (&self.buffer, self.start + range.start)
    }

    pub(crate) fn upload(&mut self, random: &mut Rng) -> Result<()> {
        self.write(range(random, self.model.len()), random)
    }

    pub(crate) fn write(&mut self, range: Range, random: &mut Rng) -> Result<()> {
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

    /// Copies a range of another buffer to that offset, if the driver copies.
    pub(crate) fn copy_from(&mut self, offset: usize, source: &Self, range: Range) -> Result<()> {
        let (own, device) = (offset..offset + range.len(), self.device);
        if device.driver.copies()
            && device.copy(self.place(&own), source.place(&range), range.len())?.is_ok()
        {
            self.model[own].copy_from_slice(&source.model[range]);
        }
        Ok(())
    }

    pub(crate) fn verify(&self, range: Range) -> Result<()> {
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
pub(crate) fn copy(
    live: &mut [Mirrored<'_>],
    to: usize,
    from: usize,
    random: &mut Rng,
) -> Result<()> {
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
