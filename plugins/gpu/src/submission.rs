//! One call from the host, which may queue several commands.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use opdock_plugin::abi::{OPDOCK_STATUS_DECLINED, OPDOCK_STATUS_OUT_OF_MEMORY};
use opdock_plugin::{Context, Error, Result};
use smallvec::SmallVec;

use crate::cache::Built;
use crate::memory::Place;
use crate::source::Source;
use crate::{Argument, Backend, Buffer, Capabilities, Gpu};

pub(crate) type Arguments<'a, M> = SmallVec<[Argument<'a, M>; 24]>;

pub(crate) struct Submission<'a, B: Backend> {
    pub(crate) gpu: &'a Gpu<B>,
    context: &'a Context<'a, Buffer<B::Memory>>,
    may_have_written: Cell<bool>,
}

impl<'a, B: Backend> Submission<'a, B> {
    /// Runs `work`. Once it has queued a command, it can no longer promise that it wrote nothing.
    ///
    /// It runs again, with smaller blocks, if a kernel turns out to allow fewer threads. So it must
    /// have all its kernels before it queues one that is not safe to repeat.
    pub(crate) fn run(
        gpu: &'a Gpu<B>,
        context: &'a Context<'a, Buffer<B::Memory>>,
        work: impl Fn(&Self) -> Result<()>,
    ) -> Result<()> {
        let submission = Self { gpu, context, may_have_written: Cell::new(false) };
        loop {
            let most_threads = submission.most_threads();
            let Err(error) = work(&submission) else { return Ok(()) };
            if submission.most_threads() == most_threads {
                let promises = [OPDOCK_STATUS_DECLINED, OPDOCK_STATUS_OUT_OF_MEMORY];
                let broken =
                    submission.may_have_written.get() && promises.contains(&error.status());
                return Err(if broken { Error::failed(error) } else { error });
            }
            log::info!("{error}, so blocks are smaller from now on");
        }
    }

    /// The most threads that a block may have, a power of two.
    pub(crate) fn most_threads(&self) -> usize {
        self.gpu.most_threads.load(Ordering::Relaxed)
    }

    /// Fails if the device cannot run a kernel's blocks, and then lowers the limit for all.
    pub(crate) fn check_fit(&self, built: &Built<B>) -> Result<()> {
        let Built { entry, threads, most_threads, .. } = *built;
        if threads <= most_threads {
            return Ok(());
        }
        self.gpu.most_threads.fetch_min(1 << most_threads.max(1).ilog2(), Ordering::Relaxed);
        Err(Error::failed(format!("the device runs {entry} on {most_threads} threads at most")))
    }

    pub(crate) fn backend(&self) -> &'a B {
        &self.gpu.backend
    }

    /// Notes that the commands so far wrote only scratch memory, so the host may still try again.
    pub(crate) fn wrote_only_scratch(&self) {
        self.may_have_written.set(false);
    }

    pub(crate) fn capabilities(&self) -> &'a Capabilities {
        &self.gpu.capabilities
    }

    /// The one of `variants` that the host asked for.
    pub(crate) fn variant<'v, T>(&self, variants: &'v [T]) -> Result<&'v T> {
        let index = self.context.variant();
        variants.get(index).ok_or_else(|| Error::declined(format!("there is no variant {index}")))
    }

    pub(crate) fn scratch(&self, bytes: usize) -> Result<Place<'a, B::Memory>> {
        Ok(self.context.scratch(bytes)?.at(0))
    }

    pub(crate) fn copy(
        &self,
        target: Place<'_, B::Memory>,
        source: Place<'_, B::Memory>,
        bytes: usize,
    ) -> Result<()> {
        let [target, source] = [target, source].map(|place| (place.memory, place.offset));
        self.record(self.gpu.backend.copy(target, source, bytes)?)
    }

    /// Takes over a command that the backend queued with no kernel of ours.
    pub(crate) fn record(&self, command: B::Command) -> Result<()> {
        self.may_have_written.set(true);
        self.gpu.queue.push(&self.gpu.backend, self.context.submission(), command, None)
    }

    /// Queues a kernel whose parameters are a `TENSOR` for each place, and then `i64`s.
    pub(crate) fn launch(
        &self,
        source: &Source,
        blocks: usize,
        places: &[Place<'_, B::Memory>],
        words: &[usize],
    ) -> Result<()> {
        let word = |word: usize| Argument::Word(word as i64);
        let tensors = places.iter().flat_map(|at| [Argument::Memory(at.memory), word(at.offset)]);
        let arguments: Arguments<'_, _> = tensors.chain(words.iter().copied().map(word)).collect();
        let built = self.gpu.cache.get(source, || Ok(source.clone()))?;
        self.check_fit(&built)?;
        self.enqueue(&built, blocks, &arguments)
    }

    /// Queues a kernel that [fits](Self::check_fit).
    pub(crate) fn enqueue(
        &self,
        built: &Arc<Built<B>>,
        blocks: usize,
        arguments: &[Argument<'_, B::Memory>],
    ) -> Result<()> {
        if i32::try_from(blocks).is_err() {
            return Err(Error::declined(format!("{blocks} blocks are more than a grid holds")));
        }
        let Gpu { backend, queue, .. } = self.gpu;
        // SAFETY: each caller passes what its kernel's text declares, made from views that the host
        // has checked against their buffers. Kernels check the indices that they read.
        let command = unsafe { backend.launch(&built.kernel, blocks, built.threads, arguments) }?;
        log::debug!("enqueued {} on {blocks} blocks of {}", built.entry, built.threads);
        self.may_have_written.set(true);
        queue.push(backend, self.context.submission(), command, Some(built.clone()))
    }
}
