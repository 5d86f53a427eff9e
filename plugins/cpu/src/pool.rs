//! Parallel regions in which the calling thread takes part.
//!
//! Every thread claims tasks from shared counters, and the caller waits just for tasks that a helper
//! has begun, so a helper that wakes late delays nobody. Rayon will not do: a caller that is a worker
//! of the application's pool would run that pool's jobs while it waits, with the device's lock held,
//! and rayon's idle workers fall asleep between two calls of a model.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use opdock_plugin::Result;

/// A rough guess of how long something takes on one core.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Work {
    picoseconds: u64,
}

impl Work {
    /// Less than this gains too little from a helper to pay for calling one.
    const PARALLEL: Self = Self { picoseconds: 16_000_000 };
    /// Claiming a task and finding its data should be nothing beside running it.
    const TASK: Self = Self { picoseconds: 8_000_000 };

    #[inline]
    pub(crate) fn picoseconds(items: usize, each: usize) -> Self {
        Self { picoseconds: (items as u64).saturating_mul(each as u64) }
    }

    #[inline]
    pub(crate) fn is_small(self) -> bool {
        self < Self::PARALLEL
    }
}

/// Enough to even out threads that start late or are held up.
const TASKS_PER_THREAD: usize = 32;
/// How long a waiting thread keeps its core to itself.
const SPINNING: Duration = Duration::from_micros(100);
/// How long it stays awake in all. Waking takes longer than many a call, and this outlasts the
/// application's own work between two calls of a model.
const WAKEFUL: Duration = Duration::from_millis(1);

pub(crate) struct Pool {
    /// The caller included.
    threads: usize,
    crew: Arc<Crew>,
}

impl Pool {
    pub(crate) fn new(most_threads: Option<usize>) -> Result<Self> {
        let threads = match most_threads {
            Some(threads) => threads.max(1),
            None => thread::available_parallelism()?.get(),
        };
        let pool = Self { threads, crew: Arc::default() };
        for index in 1..threads {
            let (crew, name) = (Arc::clone(&pool.crew), format!("opdock-cpu-{index}"));
            let helper = thread::Builder::new().name(name).spawn(move || crew.serve(index))?;
            pool.crew.change(|state| state.helpers.push(helper.thread().clone()));
        }
        Ok(pool)
    }

    /// How many threads compute, the caller included.
    #[inline]
    pub(crate) fn threads(&self) -> usize {
        self.threads
    }

    /// How many tasks to cut that much work into. It depends on nothing else but the number of
    /// threads, so sums come out the same in every run.
    #[inline]
    pub(crate) fn tasks(&self, work: Work) -> usize {
        if work.is_small() || self.threads == 1 {
            return 1;
        }
        let most = (self.threads * TASKS_PER_THREAD) as u64;
        most.min(work.picoseconds / Work::TASK.picoseconds) as usize
    }

    /// Like [`tasks`](Self::tasks), for work where each task has a cost of its own to pay.
    pub(crate) fn large_tasks(&self, work: Work, per_thread: usize) -> usize {
        self.tasks(work).min(self.threads * per_thread)
    }

    /// Runs `task` on non-empty ranges that together are `0..items`.
    pub(crate) fn split(&self, items: usize, work: Work, task: impl Fn(Range<usize>) + Sync) {
        self.split_into(items, self.tasks(work), task);
    }

    /// Like [`split`](Self::split), into at most that many ranges.
    pub(crate) fn split_into(
        &self,
        items: usize,
        tasks: usize,
        task: impl Fn(Range<usize>) + Sync,
    ) {
        let tasks = tasks.min(items);
        self.run(tasks, &|index| task(share(items, tasks, index)));
    }

    /// The result of `task` for each of `0..tasks`.
    pub(crate) fn map<T: Send + Sync>(
        &self,
        tasks: usize,
        task: impl Fn(usize) -> T + Sync,
    ) -> Vec<T> {
        let results: Vec<_> = (0..tasks).map(|_| OnceLock::new()).collect();
        self.run(tasks, &|index| _ = results[index].set(task(index)));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// Runs `task` for each of `0..tasks`. A panic in one resumes here, once all have ended.
    pub(crate) fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let threads = self.threads.min(tasks);
        if threads <= 1 {
            return (0..tasks).for_each(task);
        }
        let queue = |thread| {
            let Range { start, end } = share(tasks, threads, thread);
            Queue { next: start.into(), end }
        };
        let region = Arc::new(Region {
            // SAFETY: only the lifetime changes; see the field.
            task: unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) },
            queues: (0..threads).map(queue).collect(),
            unfinished: tasks.into(),
            panic: Mutex::new(None),
            caller: thread::current(),
        });
        self.crew.change(|state| {
            state.region = Some(Arc::clone(&region));
            self.crew.regions.fetch_add(1, Ordering::Release);
        });
        self.crew.join(0);
        region.take_part(0);
        wait_until(|| region.unfinished.load(Ordering::Acquire) == 0);
        if let Some(payload) = region.panic.lock().ok().and_then(|mut panic| panic.take()) {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.crew.is_dismissed.store(true, Ordering::Release);
        self.crew.change(|state| state.helpers.iter().for_each(Thread::unpark));
    }
}

/// What a pool shares with its helpers.
#[derive(Default)]
struct Crew {
    state: RwLock<State>,
    /// How many regions have begun. Idle helpers watch it.
    regions: AtomicUsize,
    is_dismissed: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Threads 1 and up; the caller is thread 0.
    helpers: Vec<Thread>,
    /// The latest, which may have ended.
    region: Option<Arc<Region>>,
}

impl Crew {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.write().unwrap_or_else(PoisonError::into_inner));
    }

    /// The life of a helper.
    fn serve(&self, thread: usize) {
        let is_dismissed = || self.is_dismissed.load(Ordering::Acquire);
        while !is_dismissed() {
            let seen = self.regions.load(Ordering::Acquire);
            if let Some(region) = self.join(thread).filter(|region| region.take_part(thread)) {
                region.caller.unpark();
            }
            wait_until(|| self.regions.load(Ordering::Acquire) != seen || is_dismissed());
        }
    }

    /// The latest region, if it has a queue for that thread. Each thread that joins wakes two more,
    /// so the caller's cost does not grow with their number.
    fn join(&self, thread: usize) -> Option<Arc<Region>> {
        let state = self.state.read().unwrap_or_else(PoisonError::into_inner);
        let region = state.region.as_ref().filter(|region| thread < region.queues.len())?;
        let wanted = &state.helpers[..region.queues.len() - 1];
        wanted.iter().skip(2 * thread).take(2).for_each(Thread::unpark);
        Some(Arc::clone(region))
    }
}

/// Spins, then yields, and at last sleeps. Whoever makes the condition true must unpark the thread.
fn wait_until(condition: impl Fn() -> bool) {
    let mut start = None;
    while !condition() {
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPINNING => std::hint::spin_loop(),
            waited if waited < WAKEFUL => thread::yield_now(),
            _ => thread::park(),
        }
    }
}

/// Part `index` of `0..items`, cut into `parts` nearly equal ranges.
pub(crate) fn share(items: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| items / parts * index + index.min(items % parts);
    start(index)..start(index + 1)
}

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Region {
    /// Valid while a task is unfinished, since the caller waits for that.
    task: *const Task<'static>,
    /// Each thread begins with its own, so it meets the same data in one call as in the last.
    queues: Vec<Queue>,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    caller: Thread,
}

// SAFETY: the one raw pointer leads to a closure that is `Sync`.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

#[repr(align(64))]
struct Queue {
    next: AtomicUsize,
    end: usize,
}

impl Region {
    /// Runs tasks until none is left to claim, and tells whether it was the last to end one.
    fn take_part(&self, thread: usize) -> bool {
        let mut finished = 0;
        for Queue { next, end } in self.queues[thread..].iter().chain(&self.queues[..thread]) {
            while let Some(index) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|i| i < end) {
                // SAFETY: the task just claimed is unfinished.
                let task = AssertUnwindSafe(|| unsafe { (*self.task)(index) });
                if let (Err(payload), Ok(mut panic)) =
                    (panic::catch_unwind(task), self.panic.lock())
                {
                    panic.get_or_insert(payload);
                }
                finished += 1;
            }
        }
        finished > 0 && self.unfinished.fetch_sub(finished, Ordering::Release) == finished
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use rayon::ThreadPoolBuilder;
    use rayon::prelude::*;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        for (threads, tasks) in [(1, 5), (2, 0), (2, 1), (3, 2), (3, 1000)] {
            let (pool, runs) = (Pool::new(Some(threads)).unwrap(), AtomicUsize::new(0));
            let results = pool.map(tasks, |index| (runs.fetch_add(1, Ordering::Relaxed), index).1);
            assert_eq!((results, runs.into_inner()), ((0..tasks).collect(), tasks));
        }
    }

    #[test]
    fn every_helper_joins_whether_it_spins_or_sleeps() {
        let (pool, all_began) = (Pool::new(Some(6)).unwrap(), Barrier::new(6));
        for pause in [Duration::ZERO, Duration::ZERO, 20 * WAKEFUL] {
            thread::sleep(pause);
            let leaders = pool.map(6, |_| all_began.wait().is_leader());
            assert_eq!(leaders.into_iter().filter(|&is_leader| is_leader).count(), 1);
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller() {
        let (pool, caller) = (Pool::new(Some(2)).unwrap(), thread::current().id());
        let both_began = Barrier::new(2);
        let task = |_| {
            both_began.wait();
            assert!(thread::current().id() == caller, "in a helper");
        };
        let panic = panic::catch_unwind(AssertUnwindSafe(|| pool.run(2, &task))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"in a helper"));
        assert_eq!(pool.map(3, |index| index), [0, 1, 2]);
    }

    #[test]
    fn a_caller_in_another_pool_may_hold_a_lock() {
        let device = Mutex::new(Pool::new(Some(3)).unwrap());
        let application = ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        let call = |_| device.lock().unwrap().map(8, |_| thread::yield_now()).len();
        assert_eq!(application.install(|| (0..200).into_par_iter().map(call).sum::<usize>()), 1600);
    }
}
