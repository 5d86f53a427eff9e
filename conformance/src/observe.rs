//! Puts a case on the device under test, and runs it there.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use opdock::internal::testing::{self, KernelResult, Use};
use opdock::{DType, Operator, Runtime, Tensor};
use opdock_base::layout::Layout;
use opdock_driver::{Buffer, Group, KernelOperands};
use opdock_plugin::program::{Input, InputKind, Instruction, Opcode, Output, Program};

use crate::case::{
    Argument, Block, Call, Case, Observation, Rewrite, Storage, View, values, with_groups,
};
use crate::device::{Attempt, Device, Region, SizedOutput};

/// Holds tensors without data, from whose shapes the operator table says how a kernel is called.
static META: LazyLock<opdock::Device> =
    LazyLock::new(|| Runtime::new().device("meta").expect("every runtime has it"));

/// The storages of a case on a device, with their gaps.
pub(crate) struct Uploaded<'a> {
    case: &'a Case,
    device: &'a Device,
    buffers: Vec<Buffer>,
}

/// An output of a custom operator says itself that its kernel sizes it.
fn sized_by_data(output: &Argument) -> Option<KernelResult> {
    let Argument::Plain(json) = output else { return None };
    let (dtype, rank) = (DType::from_name(json["dtype"].as_str()?)?, json["rank"].as_u64()?);
    Some(KernelResult::Sized { dtype, rank: (rank as usize).min(opdock::MAX_RANK) })
}

/// The ranges of a storage's bytes before and after its gap, each with its offset on the device.
fn pieces(storage: &Storage) -> [(Range<usize>, usize); 2] {
    let (length, size) = (storage.len() as i64, storage.dtype.size());
    let cut = storage.gap.map_or(length, |gap| gap.at.clamp(0, length));
    [0..cut, cut..length].map(|Range { start, end }| {
        (
            start as usize * size..end as usize * size,
            (storage.place(start) as usize).saturating_mul(size),
        )
    })
}

impl<'a> Uploaded<'a> {
    pub(crate) fn new(case: &'a Case, device: &'a Device) -> Result<Self> {
        let upload = |storage: &Storage| {
            anyhow::ensure!(storage.gap.is_none_or(|gap| gap.length >= 0), "a gap is negative");
            let length = storage.place(storage.len() as i64) as usize;
            let buffer = device.allocate(length.saturating_mul(storage.dtype.size()))?;
            for (bytes, offset) in pieces(storage) {
                device.upload(&buffer, offset, &storage.bytes[bytes])?;
            }
            Ok(buffer)
        };
        Ok(Self { case, device, buffers: case.storages.iter().map(upload).collect::<Result<_>>()? })
    }

    fn storage(&self, view: &View) -> Result<&Storage> {
        self.case.storages.get(view.storage).context("a view has no storage")
    }

    fn region(&self, view: &View) -> Result<Region<'_>> {
        let storage = self.storage(view)?;
        let offset = storage.place(view.offset);
        let strides = view.shape.iter().zip(&view.strides).map(|(&extent, &stride)| match extent {
            1 => stride,
            _ => storage.place(view.offset + stride) - offset,
        });
        let layout = Layout::new(&view.shape, &strides.collect::<Vec<_>>(), offset)?;
        Region::new(&self.buffers[view.storage], layout, storage.dtype)
    }

    fn output(&self, output: &Argument) -> Result<opdock_driver::Argument<'static, Region<'_>>> {
        use opdock_driver::Argument::{Absent, List, Tensor};
        match output {
            Argument::Tensor(view) => self.region(view).map(Tensor),
            Argument::List(items) => {
                items.iter().map(|item| self.output(item)).collect::<Result<_>>().map(List)
            }
            Argument::Plain(_) => Ok(Absent),
        }
    }

    fn run_kernel(
        &self,
        operator: &Operator,
        kernel: (&str, u32),
        args: &BTreeMap<String, Argument>,
        outputs: &[Argument],
    ) -> Result<Attempt<Vec<SizedOutput>>> {
        let blank = |view: &View| Ok(Tensor::empty(&META, &view.shape, self.storage(view)?.dtype)?);
        let mut values = values(operator, args, &blank)?;
        let results = testing::kernel_results(operator, &META, &values)?;
        let mut operands =
            KernelOperands { arguments: Vec::new(), mutated: Vec::new(), outputs: Vec::new() };
        for (parameter, argument) in testing::kernel_arguments(operator, &mut values)? {
            let regions = args[parameter.name].views().into_iter().map(|view| self.region(view));
            let mut regions = regions.collect::<Result<Vec<_>>>()?.into_iter();
            operands
                .mutated
                .extend((parameter.usage == Use::Mutated).then_some(operands.arguments.len()));
            operands
                .arguments
                .push(argument.map(&mut |_| regions.next().expect("each tensor has a view")));
        }
        let mut sized = Vec::new();
        for (place, output) in outputs.iter().enumerate() {
            match results.get(place).copied().or_else(|| sized_by_data(output)) {
                Some(KernelResult::Argument) => continue,
                Some(KernelResult::Sized { dtype, rank }) => {
                    let index = operands.outputs.len();
                    sized.push(SizedOutput { index, dtype, shape: vec![0; rank], buffer: None });
                }
                _ => {}
            }
            operands.outputs.push(self.output(output)?);
        }
        Ok(self.device.run_kernel(operator.name(), kernel, &operands, &mut sized)?.map(|()| sized))
    }

    /// Gives the results whose size the kernel chose.
    pub(crate) fn submit(&self, call: &Call, variant: u32) -> Result<Attempt<Vec<SizedOutput>>> {
        match call {
            Call::Launch { program, groups } => {
                let attempt = with_groups(
                    self.case,
                    (program, groups),
                    |view| self.region(view),
                    |groups| self.device.launch(program, variant, groups),
                );
                Ok(attempt??.map(|()| Vec::new()))
            }
            Call::Kernel { op, args, outputs } => {
                self.run_kernel(crate::case::operator(op)?, (call.kernel(), variant), args, outputs)
            }
        }
    }

    /// What a storage holds now.
    pub(crate) fn download(&self, index: usize) -> Result<Storage> {
        download(self.device, &self.case.storages[index], &self.buffers[index])
    }

    /// It is an error if some elements of a storage without a gap are not as they were.
    pub(crate) fn check_unchanged(&self, index: usize, elements: Range<usize>) -> Result<()> {
        const CHUNK: usize = 1 << 20;
        let (Storage { dtype, bytes, .. }, mut found) = (&self.case.storages[index], Vec::new());
        let (start, end) = (elements.start * dtype.size(), elements.end * dtype.size());
        for (offset, before) in (start..).step_by(CHUNK).zip(bytes[start..end].chunks(CHUNK)) {
            found.resize(before.len(), 0);
            self.device.download(&self.buffers[index], offset, &mut found)?;
            if found != before {
                let same = found.iter().zip(before).take_while(|(a, b)| a == b).count();
                let element = (offset + same) / dtype.size();
                anyhow::bail!("element {element} of storage {index} is no output, but was changed");
            }
        }
        Ok(())
    }

    /// The middle half of each storage of floats that is only read, with its range in bytes. A cache
    /// that is dropped only for a write at a buffer's start keeps what this held.
    fn middles(&self) -> impl Iterator<Item = (&Buffer, &Storage, Range<usize>)> {
        let written = Vec::from_iter(self.case.writes().map(|view| view.storage));
        let all = self.buffers.iter().zip(&self.case.storages).enumerate();
        let inputs = all.filter(move |(at, (_, it))| it.dtype.is_float() && !written.contains(at));
        inputs.map(|(_, (buffer, it))| {
            (buffer, it, it.len() / 4 * it.dtype.size()..it.len() * 3 / 4 * it.dtype.size())
        })
    }

    /// Negates part of each input.
    pub(crate) fn disturb(&self) -> Result<()> {
        for (buffer, storage, range) in self.middles() {
            let (mut bytes, size) = (storage.bytes[range.clone()].to_vec(), storage.dtype.size());
            bytes.chunks_exact_mut(size).for_each(|element| element[size - 1] ^= 0x80);
            self.device.upload(buffer, range.start, &bytes)?;
        }
        Ok(())
    }

    /// Undoes [`disturb`](Self::disturb) in that way if the driver can, and puts the outputs back.
    pub(crate) fn restore(&self, way: Rewrite) -> Result<()> {
        for (buffer, Storage { dtype, bytes, .. }, range) in self.middles() {
            let (device, bytes) = (self.device, &bytes[range.clone()]);
            let attempt = match way {
                Rewrite::Copy if device.driver.copies() => {
                    device.copy((buffer, range.start), (&device.store(bytes)?, 0), bytes.len())?
                }
                Rewrite::Program if device.driver.claims().programs().is_some() => {
                    let (source, shape) =
                        (device.store(bytes)?, [(bytes.len() / dtype.size()) as i64]);
                    let region = |buffer, offset: usize| {
                        Region::new(
                            buffer,
                            Layout::new(&shape, &[1], (offset / dtype.size()) as i64)?,
                            *dtype,
                        )
                    };
                    let regions = [region(&source, 0)?, region(buffer, range.start)?];
                    let load = Instruction::new(Opcode::Input, dtype.loads_as(), &[], 0);
                    let (input, output) =
                        (Input::new(InputKind::Tensor, *dtype), Output::new(0, *dtype, None));
                    let copy = Program::new(vec![load], vec![input], vec![output], 0)?;
                    let group = Group::new(
                        &shape,
                        regions.iter().map(Into::into).collect(),
                        Default::default(),
                    );
                    device.launch(&copy, 0, &[group])?
                }
                _ => Err(String::new()),
            };
            attempt.or_else(|_| device.upload(buffer, range.start, bytes))?;
        }
        for View { storage, .. } in self.case.writes() {
            self.device.upload(&self.buffers[*storage], 0, &self.case.storages[*storage].bytes)?;
        }
        Ok(())
    }
}

fn download(device: &Device, storage: &Storage, buffer: &Buffer) -> Result<Storage> {
    let mut after = Storage::new(storage.dtype, opdock_base::zeroed(storage.bytes.len())?);
    for (bytes, offset) in pieces(storage) {
        device.download(buffer, offset, &mut after.bytes[bytes])?;
    }
    Ok(after)
}

/// Runs the calls from `first` on, and then those before it.
pub(crate) fn observe(
    case: &Case,
    device: &Device,
    variant: u32,
    first: usize,
) -> Result<Attempt<Observation>> {
    let (uploaded, mut sized) = (Uploaded::new(case, device)?, Vec::new());
    sized.resize_with(case.calls.len(), Vec::new);
    for index in (0..case.calls.len()).map(|index| (first + index) % case.calls.len()) {
        match uploaded.submit(&case.calls[index], variant)? {
            Ok(results) => sized[index] = results,
            Err(declined) => return Ok(Err(declined)),
        }
    }
    let mut buffers: Vec<Option<Buffer>> = uploaded.buffers.into_iter().map(Some).collect();
    // Freeing these might wait for the device, so they outlive the downloads.
    let _scribbled = case.release.then(|| release(case, device, &mut buffers)).transpose()?;

    // The last output comes first, since it is the likeliest to be still in flight.
    let mut storages = Vec::new();
    for (storage, buffer) in case.storages.iter().zip(&buffers).rev() {
        storages.push(buffer.as_ref().map(|it| download(device, storage, it)).transpose()?);
    }
    storages.reverse();
    device.synchronize()?;
    let block = |SizedOutput { dtype, shape, buffer, .. }| {
        let mut bytes = opdock_base::zeroed(shape.iter().product::<i64>() as usize * dtype.size())?;
        buffer.map(|buffer| device.download(&buffer, 0, &mut bytes)).transpose()?;
        Ok(Block { shape, elements: Storage::new(dtype, bytes) })
    };
    let sized = sized.into_iter().map(|results| results.into_iter().map(block).collect());
    Ok(Ok(Observation { storages, sized: sized.collect::<Result<_>>()?, origins: Vec::new() }))
}

/// Frees the inputs and the programs, and scribbles on the buffers that take their place. The last
/// input is used again instead, as the host's pool would use it. Gives all that it scribbled on.
fn release(case: &Case, device: &Device, buffers: &mut [Option<Buffer>]) -> Result<Vec<Buffer>> {
    let written: Vec<usize> = case.writes().map(|view| view.storage).collect();
    let read_only = || (0..case.storages.len()).filter(|index| !written.contains(index));
    let reused = read_only().filter_map(|index| buffers[index].take()).last();
    device.release();
    if let Some(buffer) = &reused {
        device.upload(buffer, 0, &vec![0x55; buffer.bytes()])?;
    }
    let junk = |index: usize| device.store(&vec![0x55; case.storages[index].bytes.len()]);
    Ok(read_only().map(junk).chain(reused.map(Ok)).collect::<opdock::Result<_>>()?)
}
