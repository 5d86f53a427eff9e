//! The CPU driver, called through its table as a host would call it.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::Arc;

use opdock_plugin::abi::*;
use opdock_plugin::program::{InputKind, Program};
use opdock_plugin::{Error, KernelInfo, Options, Properties, Result};
use parking_lot::Mutex;

use crate::call::{Argument, output_mask};
use crate::group::Group;
use crate::view::View;

static TABLE: OpdockPlugin = *opdock_cpu_driver::DRIVER.raw();
static SERVICES: OpdockServices =
    OpdockServices { size: size_of::<OpdockServices>(), log, declare, scratch, output };

/// Bytes behind each buffer, so that a small overrun is as silent as it is on a real device.
const SLACK: usize = 256;

/// An open CPU device. Its slots run within those of the driver around it, so in the host's order.
pub(crate) struct Cpu {
    device: OpdockDevice,
    programs: Mutex<HashMap<Arc<Program>, OpdockPrepared>>,
}

/// A buffer of the CPU device.
pub(crate) struct Block {
    pub(crate) cpu: Arc<Cpu>,
    pub(crate) bytes: usize,
    handle: OpdockBuffer,
}

// SAFETY: no handle is tied to a thread.
unsafe impl Send for Cpu {}
// SAFETY: as above.
unsafe impl Sync for Cpu {}
// SAFETY: as above.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

/// What the services of one call work on.
#[derive(Default)]
struct Host {
    cpu: Option<Arc<Cpu>>,
    lent: Vec<Arc<Block>>,
    declared: Vec<KernelInfo>,
}

impl Host {
    fn call(&mut self, slot: impl FnOnce(*mut OpdockCall) -> OpdockStatus) -> Result<()> {
        let mut call = OpdockCall {
            services: &SERVICES,
            host: std::ptr::from_mut(self).cast(),
            submission: 1,
            failed_submission: 0,
            variant: 0,
            message: [0; _],
        };
        let status = slot(&mut call);
        let message = CStr::from_bytes_until_nul(bytemuck::cast_slice(&call.message))?;
        match status {
            OPDOCK_STATUS_OK => Ok(()),
            OPDOCK_STATUS_DECLINED => Err(Error::declined(message.to_string_lossy())),
            OPDOCK_STATUS_OUT_OF_MEMORY => Err(Error::out_of_memory(message.to_string_lossy())),
            _ => Err(Error::failed(message.to_string_lossy())),
        }
    }
}

/// Calls a slot, with the last argument added.
macro_rules! slot {
    ($host:expr, $slot:ident($($argument:expr),*)) => {
        // SAFETY: every handle is the CPU driver's and alive, every pointer outlives the call, and
        // every view has passed `Block::reach`. Operands that a defect has made overlap are its fault.
        $host.call(|call| unsafe { TABLE.$slot.expect("the CPU has it")($($argument,)* call) })
    };
    ($slot:ident $arguments:tt) => {
        slot!(Host::default(), $slot $arguments)
    };
}

extern "C" fn log(_: OpdockLogLevel, _: *const c_char) {}

unsafe extern "C" fn declare(
    call: *mut OpdockCall,
    _: OpdockSubject,
    properties: *const OpdockProperty,
    count: usize,
) {
    // SAFETY: the call is from `Host::call`, and the driver vouches for its list.
    let (host, properties) =
        unsafe { (&mut *(*call).host.cast::<Host>(), Properties::from_raw(properties, count)) };
    host.declared.push(KernelInfo::from_properties(&properties));
}

unsafe extern "C" fn scratch(
    call: *mut OpdockCall,
    bytes: u64,
    buffer: *mut OpdockBuffer,
) -> OpdockStatus {
    // SAFETY: the call is from `Host::call`, and the driver vouches for its pointer.
    let (host, buffer) = unsafe { (&mut *(*call).host.cast::<Host>(), &mut *buffer) };
    let Some(Ok(block)) = host.cpu.as_ref().map(|cpu| cpu.allocate(bytes as usize)) else {
        return OPDOCK_STATUS_OUT_OF_MEMORY;
    };
    *buffer = block.handle;
    host.lent.push(block);
    OPDOCK_STATUS_OK
}

/// No kernel that is wrapped here chooses the size of an output.
extern "C" fn output(
    _: *mut OpdockCall,
    _: usize,
    _: *const i64,
    _: u32,
    _: *mut OpdockTensor,
) -> OpdockStatus {
    OPDOCK_STATUS_FAILED
}

impl Cpu {
    /// The device, and its kernels in the order of their indices.
    pub(crate) fn open() -> Result<(Arc<Self>, Vec<KernelInfo>)> {
        let (mut device, mut host) = (null_mut(), Host::default());
        let options = Options::default().threads(1).to_properties();
        options.with_raw(|raw| slot!(open(0, raw.as_ptr(), raw.len(), &mut device)))?;
        let cpu = Arc::new(Self { device, programs: Mutex::default() });
        slot!(host, list_kernels(device))?;
        Ok((cpu, host.declared))
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block>> {
        let mut handle = null_mut();
        slot!(allocate(self.device, bytes.saturating_add(SLACK) as u64, &mut handle))?;
        Ok(Arc::new(Block { cpu: self.clone(), bytes, handle }))
    }

    fn host(self: &Arc<Self>) -> Host {
        Host { cpu: Some(self.clone()), ..Host::default() }
    }

    pub(crate) fn launch(self: &Arc<Self>, group: &Group) -> Result<()> {
        let mut programs = self.programs.lock();
        let prepared = programs.entry(group.program.clone()).or_insert(null_mut());
        if prepared.is_null() {
            group.program.with_raw(|raw| slot!(prepare_program(self.device, raw, prepared)))?;
        }
        let kinds = group.program.inputs().iter().map(|input| input.kind);
        let kinds = kinds.chain(std::iter::repeat(InputKind::Tensor));
        let operands = group.inputs.iter().chain(&group.outputs).zip(kinds).map(|(view, kind)| {
            let buffer =
                if kind == InputKind::Position { null_mut() } else { tensor(view)?.buffer };
            let strides = if view.strides.is_empty() { &[0] } else { &view.strides[..] };
            Ok(OpdockOperand { buffer, offset: view.offset, strides: strides.as_ptr() })
        });
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let shape = if group.shape().is_empty() { &[1] } else { group.shape() };
        let raw = OpdockGroup {
            rank: shape.len() as u32,
            reduced_rank: group.reduced as u32,
            shape: shape.as_ptr(),
            operands: operands.as_ptr(),
            scalars: group.scalars.as_ptr().cast(),
        };
        slot!(self.host(), launch_program(self.device, *prepared, &raw, 1))
    }

    pub(crate) fn run_kernel(
        self: &Arc<Self>,
        index: usize,
        arguments: &[Argument],
        outputs: &[View],
    ) -> Result<()> {
        let views = arguments.iter().filter_map(Argument::view).chain(outputs);
        let tensors = views.map(tensor).collect::<Result<Vec<_>>>()?;
        let mut tensors = tensors.iter().map(OpdockValue::tensor);
        let wanted = output_mask(arguments).unwrap_or_else(|| vec![true; outputs.len()]);
        let arguments: Vec<_> = (arguments.iter())
            .map(|argument| match argument {
                Argument::Tensor(_) => tensors.next().expect("it was counted"),
                Argument::Integer(integer) => OpdockValue::integer(*integer),
                Argument::Real(real) => OpdockValue::real(*real),
                Argument::Integers(integers) => OpdockValue::integers(integers),
                Argument::List(_) | Argument::Absent => OpdockValue::absent(),
            })
            .collect();
        let output = |wanted: bool| wanted.then(|| tensors.next()).flatten();
        let outputs = wanted.into_iter().map(output);
        let outputs: Vec<_> = outputs.map(|it| it.unwrap_or_else(OpdockValue::absent)).collect();
        let operands = OpdockKernelOperands {
            arguments: arguments.as_ptr(),
            argument_count: arguments.len(),
            outputs: outputs.as_ptr(),
            output_count: outputs.len(),
        };
        slot!(self.host(), run_kernel(self.device, index, &operands))
    }
}

fn tensor(view: &View) -> Result<OpdockTensor> {
    let View { block, dtype, offset, shape, strides } = view;
    let span: i64 = shape.iter().zip(strides).map(|(extent, stride)| (extent - 1) * stride).sum();
    let backwards = strides.iter().any(|&stride| stride < 0);
    block.reach(if backwards { -1 } else { *offset }, (offset + span + 1) * dtype.size() as i64)?;
    Ok(OpdockTensor {
        buffer: block.handle,
        dtype: dtype.code(),
        rank: shape.len() as u32,
        offset: *offset,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
    })
}

impl Block {
    /// Stands for the page tables, which stop what a defect would do to the rest of the process.
    fn reach(&self, start: i64, end_byte: i64) -> Result<()> {
        let inside = start >= 0 && end_byte as usize <= self.bytes + SLACK;
        if inside { Ok(()) } else { Err(Error::failed("an illegal address was accessed")) }
    }

    pub(crate) fn upload(&self, offset: usize, source: &[u8]) -> Result<()> {
        slot!(upload(self.cpu.device, self.handle, offset as u64, source.as_ptr(), source.len()))
    }

    pub(crate) fn download(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let (device, bytes) = (self.cpu.device, target.len());
        slot!(download(device, self.handle, offset as u64, target.as_mut_ptr(), bytes))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        _ = slot!(free(self.cpu.device, self.handle));
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        for &prepared in self.programs.get_mut().values().filter(|prepared| !prepared.is_null()) {
            _ = slot!(release_program(self.device, prepared));
        }
        _ = slot!(close(self.device));
    }
}
