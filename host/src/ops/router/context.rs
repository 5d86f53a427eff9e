//! What a thread's running call has in common with the calls that it is made of.
//!
//! This is the host's one thread-local. Definitions and users' functions call `Tensor`'s methods,
//! which take no context, so it cannot be passed to them. The layers below are given a [`Caller`].

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use opdock_base::{Error, Result};
use opdock_exec::Caller;
use opdock_exec::observer::Observer;

use super::Route;
use crate::ops::device::Purpose;
use crate::ops::vmap::Level;
use crate::{Device, Operator};

/// Hears of the calls of operators, besides the work that they come down to.
pub(crate) trait CallObserver: Observer + Any {
    /// Opens a call of the operator of that name, which a driver could claim as `kernel`.
    fn enter_call(&self, device: &str, name: &'static str, kernel: Option<&'static str>);

    /// Closes this thread's innermost call, which has no route if it failed.
    fn leave_call(&self, route: Option<Route>);

    /// The innermost call runs as a loop under vmap.
    fn note_loop(&self);

    /// The open trip runs a custom operator's closure, which no core kernel replaces.
    fn note_closure(&self);
}

struct Context {
    /// The operator that the user called.
    operator: Cell<Option<&'static str>>,
    /// The id of the latest call that the user made on this thread.
    call: Cell<u64>,
    /// The slowest route so far.
    route: Cell<Route>,
    /// The next call is all that the running one does.
    single_step: Cell<bool>,
    /// It is empty whenever the thread is in no user's code, so it needs no destructor, which would
    /// make every access to the context check for one.
    inside: ManuallyDrop<RefCell<Inside>>,
}

impl Context {
    /// Gives the next call an id that no other has had. Threads take ids a block at a time.
    #[inline]
    fn begin_call(&self) -> u64 {
        const BLOCK: u64 = 1 << 16;
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(0);
        let mut latest = self.call.get();
        if latest.is_multiple_of(BLOCK) {
            latest = NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed);
        }
        self.call.set(latest + 1);
        latest + 1
    }
}

/// The user's code that a thread is inside of.
#[derive(Clone, Default)]
struct Inside {
    /// The addresses of custom operators' functions.
    functions: Vec<usize>,
    /// The calls of vmap that a random operator must heed, the outermost first.
    levels: Vec<Level>,
}

thread_local! {
    static CONTEXT: Context = const {
        Context {
            operator: Cell::new(None),
            call: Cell::new(0),
            route: Cell::new(Route::View),
            single_step: Cell::new(false),
            inside: ManuallyDrop::new(RefCell::new(Inside { functions: Vec::new(), levels: Vec::new() })),
        }
    };
}

/// Runs its closure when dropped, also by a panic.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    #[inline]
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Route {
    /// Runs `calls`, and gives the slowest route that any of them took on this thread.
    #[inline]
    pub fn of<T>(calls: impl FnOnce() -> T) -> (T, Self) {
        let (result, route) = Self::apart(calls);
        note(route);
        (result, route)
    }

    /// As [`of`](Self::of), but the route does not count for the running call.
    #[inline]
    pub(crate) fn apart<T>(calls: impl FnOnce() -> T) -> (T, Self) {
        let swap = |route| CONTEXT.with(|context| context.route.replace(route));
        let earlier = swap(Self::View);
        (calls(), swap(earlier))
    }
}

#[inline]
pub(crate) fn note(route: impl Into<Route>) {
    CONTEXT.with(|context| context.route.set(context.route.get().max(route.into())));
}

/// Runs the host's own checks or copies, which change a call's route only by leaving the device.
pub(crate) fn unnoted<T>(staging: impl FnOnce() -> T) -> T {
    let (result, route) = Route::apart(staging);
    if route == Route::Host {
        note(route);
    }
    result
}

/// For whom this thread is working.
#[inline]
pub(crate) fn caller() -> Caller<'static> {
    CONTEXT.with(|context| match context.operator.get() {
        Some(operator) => Caller::new(operator, context.call.get()),
        None => Caller::new("a transfer", context.begin_call()),
    })
}

pub(crate) fn in_operator() -> bool {
    CONTEXT.with(|context| context.operator.get()).is_some()
}

impl Operator {
    /// Runs the body of a call. Inside another operator, it makes that one a composite.
    #[inline]
    pub(crate) fn scoped<T>(&self, device: &Device, body: impl FnOnce() -> Result<T>) -> Result<T> {
        scoped(self.name(), self.kernel_name(), device, body)
    }
}

/// As [`Operator::scoped`], for any call of that name that a driver could claim as `kernel`.
#[inline]
pub(crate) fn scoped<T>(
    name: &'static str,
    kernel: Option<&'static str>,
    device: &Device,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let outer = CONTEXT.with(|context| {
        let outer = context.operator.get();
        if outer.is_none() {
            context.operator.set(Some(name));
            context.begin_call();
        } else if !context.single_step.take() {
            context.route.update(|route| route.max(Route::Composite));
        }
        outer
    });
    let _restore = Finally(|| CONTEXT.with(|context| context.operator.set(outer)));
    let mut observed = None;
    if device.settings().observer.is_on() {
        observed = Observed::enter(device, name, kernel);
    }
    let result = body();
    if let Some(observed) = &mut observed {
        observed.succeeded = result.is_ok();
    }
    result.map_err(|error: Error| error.in_operator(name))
}

/// A call that an observer has been told of. It ends when this is dropped.
struct Observed {
    observer: Arc<dyn CallObserver>,
    /// The route that its caller had taken so far.
    earlier: Route,
    succeeded: bool,
}

impl Observed {
    /// The parts of a call on the host route belong to its trip, and are no calls of their own.
    #[cold]
    fn enter(device: &Device, name: &'static str, kernel: Option<&'static str>) -> Option<Self> {
        let observer = device.settings().observer.get();
        let observer = observer.filter(|_| device.purpose() != Purpose::HostRoute)?;
        observer.enter_call(device.name(), name, kernel);
        let earlier = CONTEXT.with(|context| context.route.replace(Route::View));
        Some(Self { observer, earlier, succeeded: false })
    }
}

impl Drop for Observed {
    #[cold]
    fn drop(&mut self) {
        let route = CONTEXT.with(|context| context.route.get());
        note(self.earlier);
        self.observer.leave_call(self.succeeded.then_some(route));
    }
}

/// Runs the one call that an operator comes down to, whose route is then the operator's own.
pub(crate) fn single_step<T>(call: impl FnOnce() -> T) -> T {
    CONTEXT.with(|context| context.single_step.set(true));
    let _reset = Finally(|| CONTEXT.with(|context| context.single_step.set(false)));
    call()
}

/// Runs the user's function at that address, unless this thread is already inside it.
pub(crate) fn in_user_function<T>(address: usize, function: impl FnOnce() -> T) -> Option<T> {
    let is_new = CONTEXT.with(|context| !context.inside.borrow().functions.contains(&address));
    is_new.then(|| inside(|inside| inside.functions.push(address), function))
}

/// The calls of vmap that a random operator must heed, the outermost first.
pub(crate) fn open_levels() -> Vec<Level> {
    CONTEXT.with(|context| context.inside.borrow().levels.clone())
}

/// Runs `body` with the [`open_levels`] changed.
pub(crate) fn with_open_levels<T>(
    change: impl FnOnce(&mut Vec<Level>),
    body: impl FnOnce() -> T,
) -> T {
    inside(|inside| change(&mut inside.levels), body)
}

fn inside<T>(change: impl FnOnce(&mut Inside), body: impl FnOnce() -> T) -> T {
    let swap = |inside| CONTEXT.with(|context| context.inside.replace(inside));
    let mut inner = CONTEXT.with(|context| context.inside.borrow().clone());
    change(&mut inner);
    let mut outer = swap(inner);
    let _restore = Finally(|| drop(swap(std::mem::take(&mut outer))));
    body()
}
