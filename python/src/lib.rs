//! The module `opdock._native`: the host, as PyTorch's device reaches it.
//!
//! It links no libtorch. `opdock/runtime.cpp` calls it through the `interface`, with no Python in
//! between, and a device tensor's data pointer is one of the `handles`. A `kernel` reads its
//! `arguments`, and calls the operator in the `runtime`.

mod arguments;
mod error;
mod events;
mod file;
mod handles;
mod interface;
mod kernel;
mod memory;
mod pinned;
mod profile;
mod runtime;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        error::{DeviceError, StrictError, take_refusal},
        file::replace_file,
        interface::interface,
        kernel::{Kernel, operators},
        memory::{download, upload},
        profile::{Recording, finish_profile, start_profile, stop_profile},
        runtime::{
            counters, describe, device_names, drivers, forked, leave, load, open, random_state,
            set_fusion, set_index_checks, set_random_state, set_strict, synchronize,
            take_random_state,
        },
    };
}
