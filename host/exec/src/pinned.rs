//! The host's end of copies that do not wait. Without a driver's pinned memory, they do.

use std::ops::Range;
use std::sync::Arc;

use opdock_base::layout::Layout;
use opdock_base::{Error, Result, zeroed};
use opdock_driver::{Ability, Pinned};
use opdock_plugin::DType;
use parking_lot::Mutex;

use crate::caller::Caller;
use crate::executor::Executor;
use crate::storage::View;

/// Bytes in the host's memory, aligned for any dtype.
pub struct HostBuffer {
    executor: Arc<Executor>,
    length: usize,
    memory: Memory,
    /// Stands for the content in the record of failure, from a queued download until that has been
    /// checked. It never gets a buffer.
    token: Mutex<Option<View>>,
}

enum Memory {
    Pinned(Pinned),
    Plain(Vec<u64>),
}

impl HostBuffer {
    /// That many bytes with unspecified content, pinned for the device if its driver can.
    pub fn new(executor: &Arc<Executor>, length: usize) -> Result<Self> {
        let device = executor.device();
        let memory = match length > 0 && device.claims().has(Ability::PinnedMemory) {
            true => Memory::Pinned(executor.submitter.pinned.take(device, length)?),
            false => Memory::Plain(zeroed(length.div_ceil(size_of::<u64>()))?),
        };
        Ok(Self { executor: executor.clone(), length, memory, token: Mutex::default() })
    }

    /// Its size in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Whether the driver has pinned it.
    pub fn is_pinned(&self) -> bool {
        matches!(self.memory, Memory::Pinned(_))
    }

    /// Whether no copy uses it. It does not wait.
    pub fn is_idle(&self) -> Result<bool> {
        if let Memory::Pinned(block) = &self.memory { block.is_idle() } else { Ok(true) }
    }

    /// Its content, once its copies have ended.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.check_downloads()?;
        let all = match &self.memory {
            Memory::Pinned(block) => block.bytes()?,
            Memory::Plain(words) => bytemuck::cast_slice(words),
        };
        Ok(&all[..self.length])
    }

    /// As [`bytes`](Self::bytes), to write.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.check_downloads()?;
        let all = match &mut self.memory {
            Memory::Pinned(block) => block.bytes_mut()?,
            Memory::Plain(words) => bytemuck::cast_slice_mut(words),
        };
        Ok(&mut all[..self.length])
    }

    /// Waits for the downloads since the last check. It is an error if one failed, or copied what
    /// failed work had written.
    fn check_downloads(&self) -> Result<()> {
        let mut token = self.token.lock();
        if token.is_some()
            && let Memory::Pinned(block) = &self.memory
            && let Some(fence) = block.fence()?
        {
            self.executor.reach(fence)?;
        }
        self.check_token(&mut token)?;
        *token = None;
        Ok(())
    }

    /// Gives the failure of a download that is already known, and forgets it.
    fn check_token(&self, token: &mut Option<View>) -> Result<()> {
        let Some(view) = token else { return Ok(()) };
        let locked = self.executor.submitter.lock();
        let cause = locked.state.failures.obstacle(view.storage(), false).cloned();
        cause.map_or(Ok(()), |cause| {
            *token = None;
            Err(Error::unwritten(cause))
        })
    }

    /// Its block, if that executor's driver can queue copies of it.
    fn block_for<'m>(
        memory: &'m mut Memory,
        owner: &Executor,
        executor: &Executor,
    ) -> Option<&'m mut Pinned> {
        let Memory::Pinned(block) = memory else { return None };
        let queues = executor.device().claims().has(Ability::PinnedMemory);
        (std::ptr::eq(owner, executor) && queues).then_some(block)
    }

    /// Copies a range to a contiguous view of as many bytes, which are not 0.
    pub fn upload(
        &mut self,
        (executor, caller): (&Executor, &Caller<'_>),
        range: Range<usize>,
        target: &View,
    ) -> Result<()> {
        self.check_token(&mut self.token.lock())?;
        match Self::block_for(&mut self.memory, &self.executor, executor) {
            Some(block) => {
                let token = self.token.get_mut().as_ref();
                executor.submitter.lock().upload_pinned(caller, target, (block, range), token)
            }
            None => executor.upload(caller, target, &self.bytes()?[range]),
        }
    }

    /// Fills a range from a contiguous view of as many bytes, which are not 0.
    pub fn download(
        &mut self,
        (executor, caller): (&Executor, &Caller<'_>),
        source: &View,
        range: Range<usize>,
    ) -> Result<()> {
        // What is overwritten whole owes nothing to an earlier failure.
        let earlier = self.token.get_mut().take_if(|_| range.len() == self.length);
        let done = match Self::block_for(&mut self.memory, &self.executor, executor) {
            Some(block) => {
                let pool = &executor.submitter.pool;
                let new = || View::new(pool, Layout::contiguous(&[1])?, DType::U8, true);
                let token = self.token.get_mut();
                let token = &*token.insert(token.clone().map_or_else(new, Ok)?);
                executor.submitter.lock().download_pinned(caller, (block, range), source, token)
            }
            None => {
                self.bytes_mut().and_then(|all| executor.download(caller, source, &mut all[range]))
            }
        };
        if done.is_err() && earlier.is_some() {
            *self.token.get_mut() = earlier;
        }
        done
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Memory::Pinned(block) =
            std::mem::replace(&mut self.memory, Memory::Plain(Vec::new()))
        {
            self.executor.submitter.pinned.give(block);
        }
    }
}
