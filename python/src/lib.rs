//! The module `opdock._native`: the call path from PyTorch's dispatcher to the host.
//!
//! It links no libtorch. Tensors cross through `dlpack`, and a device tensor's data pointer is one
//! of the `handles`. A `kernel` reads its `arguments`, and calls the operator in the `runtime`.

mod arguments;
mod dlpack;
mod error;
mod file;
mod guard;
mod handles;
mod kernel;
mod memory;
mod profile;
mod runtime;
mod torch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        error::{DeviceError, StrictError},
        file::replace_file,
        guard::{guard_type, raise_interrupted},
        kernel::{Kernel, operators},
        memory::{download, empty, empty_strided, upload},
        profile::{Recording, finish_profile, start_profile, stop_profile},
        runtime::{
            counters, device_names, drivers, empty_pool, forked, leave, load, open, random_state,
            reset_peak, set_fusion, set_index_checks, set_random_state, set_seed, set_strict,
            synchronize, take_random_state,
        },
        torch::bind,
    };
}
