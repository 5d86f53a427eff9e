//! Builds a driver's table, and exports it.

use std::ffi::CStr;
use std::marker::PhantomData;

use opdock_abi as abi;

use crate::{
    DeviceCopy, Driver, Events, FreeMemory, Kernels, Operators, PinnedMemory, Programs,
    Synchronize, Timing, logger, slots,
};

/// A driver's table, valid for as long as the process lives. [`driver_table!`](crate::driver_table) makes one.
#[derive(Clone, Copy)]
pub struct Table<D = ()> {
    raw: abi::OpdockPlugin,
    driver: PhantomData<fn() -> D>,
}

impl Table {
    /// A table that was filled in by hand: that of a linked C driver, say, or one that wraps another.
    ///
    /// # Safety
    /// Its slots keep the ABI's contract, and what it points to lives as long as the process.
    pub const unsafe fn from_raw(raw: abi::OpdockPlugin) -> Self {
        Self { raw, driver: PhantomData }
    }

    /// The table as the ABI has it.
    pub const fn raw(&self) -> &abi::OpdockPlugin {
        &self.raw
    }

    /// The body of the exported entry.
    ///
    /// # Safety
    /// `services` is what a host passed to the entry.
    #[doc(hidden)]
    pub unsafe fn enter(
        &'static self,
        services: *const abi::OpdockServices,
    ) -> *const abi::OpdockPlugin {
        // SAFETY: a host's services live as long as the process.
        logger::install(unsafe { &*services });
        &self.raw
    }
}

// The macro calls the method that has each trait's name.
#[doc(hidden)]
#[allow(non_snake_case)]
impl<D: Driver> Table<D> {
    pub const fn new(name: &'static str, version: &'static str) -> Self {
        let raw = abi::OpdockPlugin {
            size: size_of::<abi::OpdockPlugin>(),
            abi_version: abi::ABI_VERSION.as_ptr(),
            name: terminated(name).as_ptr(),
            version: terminated(version).as_ptr(),
            rust_layout: (&raw const abi::layout::RUST_LAYOUT).cast(),
            list_devices: Some(slots::list_devices::<D>),
            open: Some(slots::open::<D>),
            close: Some(slots::close::<D>),
            allocate: Some(slots::allocate::<D>),
            free: Some(slots::free::<D>),
            upload: Some(slots::upload::<D>),
            download: Some(slots::download::<D>),
            synchronize: None,
            copy: None,
            busy_time: None,
            list_kernels: None,
            run_kernel: None,
            describe_programs: None,
            prepare_program: None,
            launch_program: None,
            release_program: None,
            list_operators: None,
            infer_outputs: None,
            free_memory: None,
            record_event: None,
            query_event: None,
            wait_event: None,
            elapsed_time: None,
            release_event: None,
            allocate_pinned: None,
            free_pinned: None,
            upload_pinned: None,
            download_pinned: None,
        };
        Self { raw, driver: PhantomData }
    }

    pub const fn Synchronize(mut self) -> Self
    where
        D: Synchronize,
    {
        self.raw.synchronize = Some(slots::synchronize::<D>);
        self
    }

    pub const fn DeviceCopy(mut self) -> Self
    where
        D: DeviceCopy,
    {
        self.raw.copy = Some(slots::copy::<D>);
        self
    }

    pub const fn Timing(mut self) -> Self
    where
        D: Timing,
    {
        self.raw.busy_time = Some(slots::busy_time::<D>);
        self
    }

    pub const fn Kernels(mut self) -> Self
    where
        D: Kernels,
    {
        self.raw.list_kernels = Some(slots::list_kernels::<D>);
        self.raw.run_kernel = Some(slots::run_kernel::<D>);
        self
    }

    pub const fn Programs(mut self) -> Self
    where
        D: Programs,
    {
        self.raw.describe_programs = Some(slots::describe_programs::<D>);
        self.raw.prepare_program = Some(slots::prepare_program::<D>);
        self.raw.launch_program = Some(slots::launch_program::<D>);
        self.raw.release_program = Some(slots::release_program::<D>);
        self
    }

    pub const fn Operators(mut self) -> Self
    where
        D: Operators,
    {
        self.raw.list_operators = Some(slots::list_operators::<D>);
        self.raw.infer_outputs = Some(slots::infer_outputs::<D>);
        self
    }

    pub const fn FreeMemory(mut self) -> Self
    where
        D: FreeMemory,
    {
        self.raw.free_memory = Some(slots::free_memory::<D>);
        self
    }

    pub const fn Events(mut self) -> Self
    where
        D: Events,
    {
        self.raw.record_event = Some(slots::record_event::<D>);
        self.raw.query_event = Some(slots::query_event::<D>);
        self.raw.wait_event = Some(slots::wait_event::<D>);
        self.raw.elapsed_time = Some(slots::elapsed_time::<D>);
        self.raw.release_event = Some(slots::release_event::<D>);
        self
    }

    pub const fn PinnedMemory(mut self) -> Self
    where
        D: PinnedMemory,
    {
        self.raw.allocate_pinned = Some(slots::allocate_pinned::<D>);
        self.raw.free_pinned = Some(slots::free_pinned);
        self.raw.upload_pinned = Some(slots::upload_pinned::<D>);
        self.raw.download_pinned = Some(slots::download_pinned::<D>);
        self
    }

    pub const fn finish(self) -> Table {
        Table { raw: self.raw, driver: PhantomData }
    }
}

const fn terminated(text: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("a driver's name holds no NUL"),
    }
}

/// The [`Table`] of a driver, for a host that links it: `driver_table!("name", Type: Kernels +
/// Programs)`. It exports nothing. The driver's version is that of the calling crate.
#[macro_export]
macro_rules! driver_table {
    ($name:literal, $driver:ty $(: $first:ident $(+ $ability:ident)*)?) => {
        $crate::Table::<$driver>::new(concat!($name, "\0"), concat!(env!("CARGO_PKG_VERSION"), "\0"))
            $(.$first() $(.$ability())*)?
            .finish()
    };
}

/// Makes this crate a plugin, and defines `pub static DRIVER: Table` for its tests.
///
/// It takes the name of the devices, the [`Driver`], and the optional traits that it implements:
/// `export_driver!("name", Type: Synchronize + Kernels)`. Or it takes a [`Table`] from another
/// crate. Use it once, in a crate of type `cdylib`.
#[macro_export]
macro_rules! export_driver {
    ($name:literal, $($driver:tt)+) => {
        $crate::export_driver!($crate::driver_table!($name, $($driver)+));
    };
    ($table:expr) => {
        /// This plugin's table.
        pub static DRIVER: $crate::Table = $table;

        #[unsafe(no_mangle)]
        unsafe extern "C" fn opdock_plugin(
            services: *const $crate::abi::OpdockServices,
        ) -> *const $crate::abi::OpdockPlugin {
            // SAFETY: only a host calls the entry, and with its services.
            unsafe { DRIVER.enter(services) }
        }
    };
}
