//! A thread that compiles while the caller goes on.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use opdock_plugin::Result;
use parking_lot::RwLock;

/// A job that has not begun is dropped when this moves on.
static GENERATION: AtomicU64 = AtomicU64::new(1);
/// Each running job shares it.
static RUNNING: RwLock<()> = RwLock::new(());

/// `exit` runs a compiler's static destructors, and would pull them from under a running job. Before
/// those it runs the destructors of the calling thread, so each thread that uses a device has this.
struct ExitGuard {
    process: u32,
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        // A forked process has the lock, but not the thread that holds it.
        if self.process == std::process::id() {
            GENERATION.fetch_add(1, Ordering::SeqCst);
            drop(RUNNING.write());
        }
    }
}

thread_local!(static EXIT_GUARD: ExitGuard = ExitGuard { process: std::process::id() });

/// What a job that is queued now belongs to. Once that differs, it may have been dropped.
pub(super) fn generation() -> u64 {
    GENERATION.load(Ordering::SeqCst)
}

type Job = (u64, Box<dyn FnOnce() + Send>);

/// Dropping it waits for the running job, and drops the others.
pub(super) struct Background {
    /// The thread ends when both are gone.
    open: Option<(Sender<Job>, Arc<()>)>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    pub(super) fn new() -> Result<Self> {
        let _ = EXIT_GUARD.try_with(|_| ());
        let ((sender, jobs), alive) = (mpsc::channel::<Job>(), Arc::new(()));
        let owner: Weak<()> = Arc::downgrade(&alive);
        let work = move || {
            for (queued_in, job) in jobs {
                let _running = RUNNING.read();
                if queued_in == generation() && owner.strong_count() > 0 {
                    job();
                }
            }
        };
        // Compilers recurse deeply, and count on a main thread's stack.
        let thread = thread::Builder::new().name("opdock-compiler".into()).stack_size(16 << 20);
        Ok(Self { open: Some((sender, alive)), thread: Some(thread.spawn(work)?) })
    }

    pub(super) fn queue(&self, generation: u64, job: impl FnOnce() + Send + 'static) {
        let _ = EXIT_GUARD.try_with(|_| ());
        if let Some((sender, _)) = &self.open {
            // If a job has panicked, the kernel is compiled when a launch must wait for it.
            let _ = sender.send((generation, Box::new(job)));
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.open = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
