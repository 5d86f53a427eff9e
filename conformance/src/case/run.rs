//! Puts a case on the device under test, and runs it there.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use opdock::internal::testing::{self, KernelResult, Use};
use opdock::{Operator, Runtime, Tensor};
use opdock_base::layout::Layout;
use opdock_driver::{Buffer, KernelOperands};
use serde::{Deserialize, Serialize};

use super::{Argument, Block, Call, Case, Storage, View, values, with_groups};
use crate::device::{Attempt, Device, Region, SizedOutput};

/// Holds tensors without data, from whose shapes the operator table says how a kernel is called.
static META: LazyLock<opdock::Device> =
    LazyLock::new(|| Runtime::new().device("meta").expect("every runtime has it"));

/// What a driver left behind.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Observation {
    /// `None` if it was freed.
    pub(crate) storages: Vec<Option<Storage>>,
    /// For each call, the results whose size the kernel chose.
    pub(crate) sized: Vec<Vec<Block>>,
}

/// The storages of a case on a device, with their gaps.
struct Uploaded<'a> {
    case: &'a Case,
    device: &'a Device,
    buffers: Vec<Buffer>,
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
    fn new(case: &'a Case, device: &'a Device) -> Result<Self> {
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
            match results.get(place) {
                Some(KernelResult::Argument) => continue,
                Some(&KernelResult::Sized { dtype, rank }) => {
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
    fn submit(&self, call: &Call, variant: u32) -> Result<Attempt<Vec<SizedOutput>>> {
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
                self.run_kernel(Operator::named(op)?, (call.kernel(), variant), args, outputs)
            }
        }
    }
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
        let download = |buffer| {
            let mut after = Storage::new(storage.dtype, vec![0; storage.bytes.len()]);
            for (bytes, offset) in pieces(storage) {
                device.download(buffer, offset, &mut after.bytes[bytes])?;
            }
            anyhow::Ok(after)
        };
        storages.push(buffer.as_ref().map(download).transpose()?);
    }
    storages.reverse();
    device.synchronize()?;
    let block = |SizedOutput { dtype, shape, buffer, .. }| {
        let mut bytes = opdock_base::zeroed(shape.iter().product::<i64>() as usize * dtype.size())?;
        buffer.map(|buffer| device.download(&buffer, 0, &mut bytes)).transpose()?;
        Ok(Block { shape, elements: Storage::new(dtype, bytes) })
    };
    let sized = sized.into_iter().map(|results| results.into_iter().map(block).collect());
    Ok(Ok(Observation { storages, sized: sized.collect::<Result<_>>()? }))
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
