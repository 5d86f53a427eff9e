//! A loaded kernel, and its launch.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};
use opdock_gpu::Argument;
use opdock_plugin::Result;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::memory::Memory;
use crate::staging::Staging;
use crate::status::cuda;
use crate::stream::Stream;

/// A table of up to so many words travels among the parameters, which saves a copy for nearly every
/// launch on a single tensor. With an address for each of 64 operands, they stay within CUDA's 4 KiB.
pub(crate) const INLINE_WORDS: usize = 128;

pub(crate) struct Kernel {
    pub(crate) image: Vec<u8>,
    module: CUmodule,
    function: CUfunction,
    stream: Arc<Stream>,
}

// SAFETY: a module has no state of its own, and serves any thread that enters its context.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// `image` is one that NVRTC made: the driver takes its length on trust.
    pub(crate) fn load(stream: &Arc<Stream>, entry: &str, image: Vec<u8>) -> Result<Self> {
        let entry = CString::new(entry)?;
        let _entered = stream.enter()?;
        let mut module = ptr::null_mut();
        // SAFETY: the context is current, and the image is whole.
        unsafe { cuda!(cuModuleLoadData(&mut module, image.as_ptr().cast())) }?;
        let mut kernel = Self { image, module, function: ptr::null_mut(), stream: stream.clone() };
        // SAFETY: the module is loaded, and the name ends in a NUL.
        unsafe { cuda!(cuModuleGetFunction(&mut kernel.function, module, entry.as_ptr())) }?;
        Ok(kernel)
    }

    /// # Safety
    /// The context is current. The arguments are those of the kernel's parameters, and keep it within
    /// its buffers.
    pub(crate) unsafe fn launch(
        &self,
        blocks: u32,
        threads: u32,
        arguments: &[Argument<'_, Memory>],
        staging: &Mutex<Staging>,
    ) -> Result<()> {
        let mut words = SmallVec::<[u64; 32]>::new();
        let mut inline = None;
        for argument in arguments {
            words.push(match *argument {
                Argument::Memory(memory) => memory.at(0),
                Argument::Word(word) => word as u64,
                // The dialect's `TABLE_PARAMETER`: an address, or null and then the words.
                Argument::Table(table) => {
                    match inline.insert([0; INLINE_WORDS]).get_mut(..table.len()) {
                        Some(room) => {
                            room.copy_from_slice(table);
                            0
                        }
                        None => staging.lock().upload_table(table)?,
                    }
                }
            });
        }
        let words = words.iter_mut().map(|word| ptr::from_mut(word).cast());
        let inline = inline.as_mut().map(|table| table.as_mut_ptr().cast());
        let mut parameters: SmallVec<[*mut c_void; 32]> = words.chain(inline).collect();
        let (function, stream, all) = (self.function, self.stream.raw(), parameters.as_mut_ptr());
        let extra = ptr::null_mut();
        // SAFETY: the caller vouches for the parameters, which CUDA has copied when it returns.
        unsafe {
            cuda!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, all, extra))
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: this is the module's last use, by the host and by the stream.
        self.stream.release_when_idle(|| unsafe { cuda!(cuModuleUnload(self.module)) });
    }
}
