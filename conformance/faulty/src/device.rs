//! The driver: it hands each piece of work to its device's defect, if that applies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use opdock_plugin::program::{Opcode, Program};
use opdock_plugin::{
    Context, DeviceCopy, DeviceInfo, Driver, Error, Groups, Kernel, KernelInfo, Kernels, Options,
    ProgramInfo, Programs, Result, Synchronize,
};
use parking_lot::Mutex;

use crate::call::Call;
use crate::cpu::{Block, Cpu};
use crate::defects::{Defect, Fault, Lapse, MEMORY, PROGRAM, ROW_PROGRAM, Slip, Transfer, defects};
use crate::group::Group;
use crate::kernels::{self, Body};
use crate::queue::{Event, Queue};
use crate::{BASE, LEGAL, TILED, UNDECLARED, legal, rows, tiled};

/// The memory that each device declares.
pub(crate) const BYTES: usize = 20 << 30;

pub(crate) struct Faulty {
    cpu: Arc<Cpu>,
    kernels: Vec<(KernelInfo, Body)>,
    defect: Option<&'static Defect>,
    legal: bool,
    /// It declines products that are not of whole tiles with this side.
    undeclared_tile: Option<i64>,
    pub(crate) queue: Queue,
    /// The bytes in its buffers.
    pub(crate) allocated: AtomicUsize,
    /// Its latest events, if its defect is to use them again.
    pub(crate) ring: Mutex<Vec<Event>>,
}

impl Faulty {
    fn fault_in(&self, kernel: &str) -> Option<Fault> {
        self.defect.filter(|defect| defect.kernel() == kernel).map(|defect| defect.fault)
    }

    fn has(&self, lapse: Lapse) -> bool {
        self.defect.is_some_and(|defect| matches!(defect.fault, Fault::Queue(own) if own == lapse))
    }

    pub(crate) fn slip(&self) -> Option<Slip> {
        if let Fault::Slot(slip) = self.defect?.fault { Some(slip) } else { None }
    }

    pub(crate) fn submit(
        &self,
        kernel: &str,
        job: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        // The CPU declines some of these, which a queue could not.
        let queued = self.legal && !["convolution", "_softmax"].contains(&kernel);
        if queued || self.slip().is_some() || matches!(self.fault_in(kernel), Some(Fault::Queue(_)))
        {
            self.queue.push(job);
            return Ok(());
        }
        self.wait().and_then(|()| job())
    }

    fn wait(&self) -> Result<()> {
        self.queue.finish()
    }

    /// The offset and the length that a transfer really has.
    fn range(&self, transfer: Transfer, offset: usize, bytes: usize) -> (usize, usize) {
        match self.fault_in(MEMORY) {
            Some(Fault::Range(own, change)) if own == transfer => change(offset, bytes),
            _ => (offset, bytes),
        }
    }

    fn call(&self, kernel: &str, mut call: Call) -> Result<()> {
        if let Some(tile) = self.undeclared_tile.filter(|_| kernel.starts_with("core::matmul")) {
            tiled::admit(&call, tile)?;
        } else if self.legal {
            legal::admit_call(&mut call)?;
            let kernel_name = kernel.to_owned();
            return self.submit(kernel, move || legal::call(&kernel_name, call));
        }
        match self.defect.filter(|defect| defect.kernel() == kernel) {
            Some(defect) => self.submit(kernel, move || defect.call(call)),
            None => call.run(),
        }
    }
}

impl Driver for Faulty {
    type Buffer = Arc<Block>;

    fn devices() -> Result<Vec<DeviceInfo>> {
        let sound =
            [DeviceInfo::new("no defect"), legal::device(), tiled::device(), tiled::undeclared()];
        let defective = defects().map(|(_, defect)| {
            let device = DeviceInfo::new(defect.to_string());
            // With no type to compute in, it is given no programs.
            if [PROGRAM, ROW_PROGRAM].contains(&defect.kernel()) {
                device
            } else {
                device.compute_types(&[])
            }
        });
        Ok(sound.into_iter().chain(defective).map(|device| device.memory(BYTES)).collect())
    }

    fn open(index: usize, options: &Options) -> Result<Self> {
        let defect = defects().find(|&(own, _)| own == index).map(|(_, defect)| defect);
        if defect.is_none() && ![BASE, LEGAL, TILED, UNDECLARED].contains(&index) {
            return Err(Error::failed(format_args!("there is no device {index}")));
        }
        let (cpu, kernels) = Cpu::open()?;
        let (mut kernels, legal) = (kernels::all(kernels), index == LEGAL);
        let tile = tiled::tile(options)?;
        let undeclared_tile = (index == UNDECLARED).then_some(tile);
        if [TILED, UNDECLARED].contains(&index) {
            let declared = (index == TILED).then_some(tile);
            let constrained = |(info, body)| Some((tiled::kernel(info, declared)?, body));
            kernels = kernels.into_iter().filter_map(constrained).collect();
        }
        let (queue, allocated, ring) = Default::default();
        let device = Self { cpu, kernels, defect, legal, undeclared_tile, queue, allocated, ring };
        match options.vendor.keys().find(|&key| key != "faulty.tile") {
            Some(key) if device.slip() == Some(Slip::UnknownOptionRefused) => {
                Err(Error::failed(format_args!("there is no option {key}")))
            }
            _ => Ok(device),
        }
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<Block>> {
        let block = match self.fault_in(MEMORY) {
            Some(Fault::Allocate(allocate)) => allocate(&self.cpu, bytes),
            _ if self.legal => legal::allocate(&self.cpu, bytes),
            _ => self.cpu.allocate(bytes),
        };
        block.inspect(|block| _ = self.allocated.fetch_add(block.bytes, Ordering::Relaxed))
    }

    fn free(&self, block: Arc<Block>) {
        self.allocated.fetch_sub(block.bytes, Ordering::Relaxed);
        if self.has(Lapse::FreeOvertakes) {
            // Its next owner writes to it.
            _ = block.upload(0, &vec![0; block.bytes.min(1 << 20)]);
        }
    }

    fn upload(&self, block: &Arc<Block>, offset: usize, source: &[u8]) -> Result<()> {
        let (block, (offset, bytes)) =
            (block.clone(), self.range(Transfer::Upload, offset, source.len()));
        if self.has(Lapse::UploadReadsLate) {
            // SAFETY: none. The host may have freed the source by then, and that is the defect.
            let source: &'static [u8] = unsafe { &*std::ptr::from_ref(source) };
            return self.submit(MEMORY, move || block.upload(offset, source));
        } else if self.legal || self.slip().is_some() {
            let source = source.to_vec();
            return self.submit(MEMORY, move || block.upload(offset, &source));
        } else if !self.has(Lapse::UploadOvertakes) {
            self.wait()?;
        }
        block.upload(offset, &source[..bytes])
    }

    fn download(&self, block: &Arc<Block>, offset: usize, target: &mut [u8]) -> Result<()> {
        if !self.has(Lapse::DownloadOvertakes) {
            self.wait()?;
        }
        let (offset, bytes) = self.range(Transfer::Download, offset, target.len());
        block.download(offset, &mut target[..bytes])
    }
}

impl Synchronize for Faulty {
    fn synchronize(&self) -> Result<()> {
        self.wait().map_err(|error| Error::deferred(None, error))
    }
}

impl DeviceCopy for Faulty {
    fn copy(
        &self,
        (target, to): (&Arc<Block>, usize),
        (source, from): (&Arc<Block>, usize),
        bytes: usize,
        _: &Context<'_, Arc<Block>>,
    ) -> Result<()> {
        let (target, source) = (target.clone(), source.clone());
        let (from, bytes) = self.range(Transfer::Copy, from, bytes);
        self.submit(MEMORY, move || {
            let mut passing = vec![0; bytes];
            source.download(from, &mut passing).and_then(|()| target.upload(to, &passing))
        })
    }
}

impl Kernels for Faulty {
    /// A device with a defect has no other kernel, so that a whole run on it is short.
    fn kernels(&self) -> Vec<Kernel<Self>> {
        let listed = |info: &KernelInfo| self.defect.is_none_or(|own| own.kernel() == info.name);
        let kernels = self.kernels.iter().filter(|(info, _)| listed(info)).cloned();
        let kernel = |(info, body): (KernelInfo, Body)| {
            let name = info.name.clone();
            let info = match self.defect {
                Some(defect) => info.constraints(defect.constraints),
                None if self.legal => legal::kernel(info),
                None => info,
            };
            Kernel::new(info, move |own: &Self, call| own.call(&name, Call::new(body, call)?))
        };
        kernels.map(kernel).collect()
    }
}

impl Programs for Faulty {
    type Prepared = Arc<Program>;

    fn programs(&self) -> ProgramInfo {
        if self.legal {
            return legal::programs();
        }
        // Most defects do without the property, so that they are caught within the wider bounds.
        let mut info = ProgramInfo::new(Opcode::ALL).reductions();
        info.never_contracts = self.defect.is_none_or(|defect| defect.never_contracts);
        let has_rows = self.defect.is_none_or(|defect| defect.kernel() == ROW_PROGRAM);
        info.max_row = has_rows.then_some(rows::MAX_ROW as usize);
        info
    }

    fn prepare(&self, program: &Program) -> Result<Arc<Program>> {
        Ok(Arc::new(if self.legal { legal::compile(program)? } else { program.clone() }))
    }

    fn launch(
        &self,
        program: &Arc<Program>,
        groups: Groups<'_, Arc<Block>>,
        _: &Context<'_, Arc<Block>>,
    ) -> Result<()> {
        let groups: Vec<_> = groups.iter().map(|group| Group::new(program, &group)).collect();
        if self.legal {
            legal::admit_launch(&groups)?;
            return self.submit(PROGRAM, || legal::launch(groups));
        }
        let kernel = if program.is_row_program() { ROW_PROGRAM } else { PROGRAM };
        match self.defect.filter(|defect| defect.kernel() == kernel) {
            Some(defect) => self.submit(kernel, move || defect.launch(groups)),
            None => groups.iter().try_for_each(Group::run),
        }
    }
}
