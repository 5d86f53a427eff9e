//! Compiled kernels: in memory, then on disk, then from the compiler.

mod background;
mod disk;

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use lru::LruCache;
use opdock_plugin::Result;
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3Default;

use self::background::Background;
use self::disk::Disk;
use crate::source::Source;
use crate::{Backend, Capabilities};

const KERNELS_IN_MEMORY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const BYTES_ON_DISK: u64 = 256 << 20;

/// 128 bits that stand for a value.
pub(crate) fn digest(value: &impl Hash) -> u128 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.digest128()
}

pub(crate) struct Built<B: Backend> {
    pub(crate) kernel: B::Kernel,
    pub(crate) entry: &'static str,
    pub(crate) threads: usize,
    /// The most threads that the device gives a block of this kernel.
    pub(crate) most_threads: usize,
}

/// Whoever builds a kernel holds the lock of its slot.
struct Slot<B: Backend> {
    built: Option<Arc<Built<B>>>,
    /// The [generation](background::generation) in which a job for it was last queued.
    requested_in: Option<u64>,
}

pub(crate) struct Cache<B: Backend> {
    background: Option<Background>,
    slots: Mutex<LruCache<u128, Arc<Mutex<Slot<B>>>>>,
    builder: Arc<Builder<B>>,
}

impl<B: Backend> Cache<B> {
    pub(crate) fn new(
        backend: Arc<B>,
        device: Capabilities,
        folder: Option<&Path>,
    ) -> Result<Self> {
        let disk = folder.map(|folder| Disk::new(folder, BYTES_ON_DISK));
        Ok(Self {
            background: device.compiles_concurrently.then(Background::new).transpose()?,
            slots: Mutex::new(LruCache::new(KERNELS_IN_MEMORY)),
            builder: Arc::new(Builder { backend, device, disk }),
        })
    }

    fn slot(&self, key: &impl Hash) -> Arc<Mutex<Slot<B>>> {
        let empty = || Arc::new(Mutex::new(Slot { built: None, requested_in: None }));
        self.slots.lock().get_or_insert(digest(key), empty).clone()
    }

    /// The kernel that `key` stands for, whose `source` is needed only to build it.
    pub(crate) fn get(
        &self,
        key: &impl Hash,
        source: impl FnOnce() -> Result<Source>,
    ) -> Result<Arc<Built<B>>> {
        let slot = self.slot(key);
        let mut slot = slot.lock();
        if let Some(built) = &slot.built {
            return Ok(built.clone());
        }
        let source = source()?;
        let built = self.builder.load(&source).map_or_else(|| self.builder.compile(&source), Ok)?;
        Ok(slot.built.insert(built).clone())
    }

    /// As [`get`](Self::get), but it gives `None` while another thread compiles the kernel.
    pub(crate) fn request(
        &self,
        key: &impl Hash,
        source: impl FnOnce() -> Result<Source>,
    ) -> Result<Option<Arc<Built<B>>>> {
        let Some(background) = &self.background else { return self.get(key, source).map(Some) };
        let (shared, generation) = (self.slot(key), background::generation());
        let Some(mut slot) = shared.try_lock() else { return Ok(None) };
        if slot.built.is_none() && slot.requested_in.replace(generation) != Some(generation) {
            let (source, builder, shared) = (source()?, self.builder.clone(), shared.clone());
            slot.built = builder.load(&source);
            if slot.built.is_none() {
                // An error comes again, to a launch that must wait for the kernel.
                background.queue(generation, move || {
                    let mut slot = shared.lock();
                    slot.built = slot.built.take().or_else(|| builder.compile(&source).ok());
                });
            }
        }
        Ok(slot.built.clone())
    }
}

struct Builder<B: Backend> {
    backend: Arc<B>,
    device: Capabilities,
    disk: Option<Disk>,
}

impl<B: Backend> Builder<B> {
    fn name(&self, text: &str) -> u128 {
        digest(&(&self.device.identity, text))
    }

    fn built(&self, source: &Source, kernel: B::Kernel) -> Arc<Built<B>> {
        let most_threads = self.backend.max_threads(&kernel);
        Arc::new(Built { kernel, entry: source.entry, threads: source.threads, most_threads })
    }

    fn load(&self, source: &Source) -> Option<Arc<Built<B>>> {
        let (disk, entry) = (self.disk.as_ref()?, source.entry);
        let name = self.name(&source.text(&self.device));
        let kernel = self.backend.load(entry, &disk.read(name)?);
        let refused = |error: &_| log::debug!("the device refused the stored {entry}: {error}");
        let kernel = kernel.inspect_err(refused).ok()?;
        log::debug!("loaded {entry} {name:032x} from disk");
        Some(self.built(source, kernel))
    }

    fn compile(&self, source: &Source) -> Result<Arc<Built<B>>> {
        let (entry, text, start) = (source.entry, source.text(&self.device), Instant::now());
        let kernel = self.backend.compile(entry, &text).inspect_err(|error| {
            log::debug!("this source does not compile: {error}\n{text}");
        })?;
        let name = self.name(&text);
        if let Some(disk) = &self.disk {
            match self.backend.binary(&kernel) {
                Ok(binary) => disk.write(name, &binary),
                Err(error) => log::debug!("the device has no binary of {entry}: {error}"),
            }
        }
        log::debug!("compiled {entry} {name:032x} in {:.0?}", start.elapsed());
        Ok(self.built(source, kernel))
    }
}
