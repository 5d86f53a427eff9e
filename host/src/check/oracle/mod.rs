//! Says what a correct driver may leave behind.
//!
//! The oracle is a driver itself. It runs the core on [`Estimate`]s: each is the reference's value,
//! and an interval that holds whatever the header allows in its place. Every operator is defined
//! by the core, so running its definition here gives it a bound, element by element.

mod convolution;
mod estimate;
mod fold;
mod instruction;
mod interval;
mod kernels;
mod memory;
mod program;
mod rules;
mod tally;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use crate::internal::{framework, testing};
use crate::{Device, Runtime, Tensor, Value};
use anyhow::{Context as _, anyhow, ensure};
use opdock_driver::reference::Passes;
use opdock_plugin::program::{Opcode, Program};
use opdock_plugin::{
    Context, DeviceInfo, Driver, Error, Groups, Kernel, Kernels, Options, ProgramInfo, Programs,
    Result, Table, driver_table,
};

pub use estimate::Estimate;
pub use interval::{Format, Interval};
pub use rules::{Freedom, REDUCED_PRECISION, Rules};

use crate::check::case::{
    Argument, Block, Call, Case, Storage, View, operator, values, with_groups,
};
use memory::Buffer;

const DRIVER: Table = driver_table!("oracle", Oracle: Kernels + Programs);

/// A definition that needs a larger temporary is too slow to be a case.
const LARGEST_BUFFER: usize = 1 << 27;

thread_local! {
    /// The driver works on the caller's thread, and this is how the two speak beside the ABI.
    static STATE: RefCell<State> = RefCell::default();
    static DEVICE: Device = {
        let runtime = Runtime::builder().pool_limit(0).build();
        runtime.set_strict(true);
        runtime.register(&DRIVER).and_then(|plugin| runtime.open(&plugin, 0)).expect("the oracle opens")
    };
}

#[derive(Default)]
struct State {
    rules: Rules,
    last_read: Option<Buffer>,
    /// A definition has read a flag or a size that a correct driver may compute otherwise.
    ambiguous: bool,
}

/// The right values of a storage or of a result.
pub struct Expected {
    /// The reference's.
    pub block: Block,
    buffer: Option<Buffer>,
}

/// What a case should leave behind, in the order of an [`Observation`](crate::check::case::Observation).
pub struct Expectation {
    pub storages: Vec<Expected>,
    pub sized: Vec<Vec<Expected>>,
    pub rules: Rules,
}

impl Expected {
    /// `tensor` is contiguous, at the start of its storage.
    fn of(tensor: &Tensor) -> crate::Result<Self> {
        let block = Block::download(tensor)?;
        Ok(Self { block, buffer: STATE.with_borrow_mut(|state| state.last_read.take()) })
    }

    pub fn values(&self) -> &Storage {
        &self.block.elements
    }

    pub fn get(&self, position: usize) -> Estimate {
        let buffer = self.buffer.as_ref().expect("a tensor with elements has a buffer");
        buffer.0.lock().get(self.values().dtype, position)
    }
}

/// The storages of a case on a device of the host, without their gaps.
pub struct Tensors(pub Vec<Tensor>);

impl Tensors {
    pub fn new(case: &Case, device: &Device) -> crate::Result<Self> {
        let upload = |storage: &Storage| {
            let tensor = Tensor::empty(device, &[storage.len() as i64], storage.dtype)?;
            if !storage.bytes.is_empty() {
                framework::upload(&tensor, &storage.bytes)?;
            }
            Ok(tensor)
        };
        case.storages.iter().map(upload).collect::<crate::Result<_>>().map(Self)
    }

    pub fn get(&self, view: &View) -> anyhow::Result<Tensor> {
        let storage = self.0.get(view.storage).context("a view has no storage")?;
        Ok(storage.as_strided(&view.shape, &view.strides, view.offset)?)
    }
}

/// The calling thread's oracle, which also serves to hold samples.
pub fn device() -> Device {
    DEVICE.with(Device::clone)
}

/// Computes a custom operator on a device.
pub type Definition<'a> = &'a dyn Fn(&Device, &[Value]) -> anyhow::Result<Vec<Value>>;

/// It is an error if the case is invalid, or has no one right answer.
pub fn expect(
    case: &Case,
    rules: Rules,
    definition: Option<Definition<'_>>,
) -> anyhow::Result<Expectation> {
    let device = device();
    let uploaded = Tensors::new(case, &device)?;
    STATE.set(State { rules, ..State::default() });
    let mut sized = Vec::new();
    for call in &case.calls {
        sized.push(match call {
            Call::Launch { program, groups } => {
                let place = |view: &View| Ok(testing::view(&uploaded.get(view)?));
                let attempt = with_groups(case, (program, groups), place, |groups| {
                    testing::launch(&device, program, groups)
                });
                opdock_base::or_declined(attempt?)?.map_err(|reason| anyhow!("{reason}"))?;
                Vec::new()
            }
            Call::Kernel { op, args, outputs } => {
                let arguments = values(operator(op)?, args, &|view| uploaded.get(view))?;
                let results = match definition {
                    Some(definition) => definition(&device, &arguments)?,
                    None => device.call(op, &arguments)?,
                };
                deliver(&uploaded, results, outputs)?
            }
        });
    }
    ensure!(!STATE.with_borrow(|state| state.ambiguous), "it has several right answers");
    let all =
        |tensors: &Vec<Tensor>| tensors.iter().map(Expected::of).collect::<crate::Result<_>>();
    let sized = sized.iter().map(all).collect::<crate::Result<_>>()?;
    Ok(Expectation { storages: all(&uploaded.0)?, sized, rules })
}

/// Copies each result to its output, and gives those whose size the kernel chooses.
pub fn deliver(
    uploaded: &Tensors,
    results: Vec<Value>,
    outputs: &[Argument],
) -> anyhow::Result<Vec<Tensor>> {
    ensure!(results.len() == outputs.len(), "it needs {} outputs", results.len());
    let mut sized = Vec::new();
    for (result, output) in results.iter().zip(outputs) {
        let views = output.views();
        if views.is_empty() {
            let is_new =
                |tensor: &&Tensor| !uploaded.0.iter().any(|old| old.shares_storage(tensor));
            sized.extend(result.tensors().filter(is_new).cloned());
            continue;
        }
        ensure!(views.len() == result.tensors().count(), "an output does not fit its result");
        for (tensor, view) in result.tensors().zip(views) {
            let target = uploaded.get(view)?;
            let fits = (target.shape(), target.dtype()) == (tensor.shape(), tensor.dtype());
            ensure!(fits, "an output ({target:?}) does not fit its result ({tensor:?})");
            target.copy_(tensor)?;
        }
    }
    Ok(sized)
}

struct Oracle;

impl Driver for Oracle {
    type Buffer = Buffer;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("the reference, with error bounds").max_allocation(LARGEST_BUFFER)])
    }

    fn open(_index: usize, _options: &Options) -> Result<Self> {
        Ok(Self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Buffer::new(vec![0; bytes]))
    }

    fn upload(&self, buffer: &Buffer, offset: usize, source: &[u8]) -> Result<()> {
        let mut cells = buffer.0.lock();
        cells.bytes[offset..][..source.len()].copy_from_slice(source);
        cells.doubts(offset, source.len()).fill(None);
        Ok(())
    }

    fn download(&self, buffer: &Buffer, offset: usize, target: &mut [u8]) -> Result<()> {
        let mut cells = buffer.0.lock();
        target.copy_from_slice(&cells.bytes[offset..][..target.len()]);
        STATE.with_borrow_mut(|state| {
            state.ambiguous |= cells.doubts(offset, target.len()).contains(&Some(Interval::ANY));
            state.last_read = Some(buffer.clone());
        });
        Ok(())
    }
}

impl Kernels for Oracle {
    fn kernels(&self) -> Vec<Kernel<Self>> {
        kernels::all()
    }
}

impl Programs for Oracle {
    type Prepared = Passes;

    fn programs(&self) -> ProgramInfo {
        // So the host adds no barrier to a definition, within which a kernel is free to contract.
        ProgramInfo::new(Opcode::ALL).reductions().never_contracts().max_row(usize::MAX)
    }

    fn prepare(&self, program: &Program) -> Result<Passes> {
        Ok(Passes::new(program))
    }

    fn launch(
        &self,
        passes: &Passes,
        groups: Groups<'_, Buffer>,
        _: &Context<'_, Buffer>,
    ) -> Result<()> {
        let rules = STATE.with_borrow(|state| state.rules);
        for group in groups.iter() {
            if group.numel() > LARGEST_BUFFER / 4 {
                return Err(Error::failed("the group is too large for the oracle"));
            }
            program::run(passes, &group, rules);
        }
        Ok(())
    }
}
