//! OpenCL's errors as the host understands them.

use ocl::core::{Error as ClError, Status};
use opdock_plugin::Error;
use opdock_plugin::abi::OPDOCK_STATUS_DEVICE_LOST;

/// Gives the cause alone, where `ocl` prints a banner.
pub(crate) fn convert(error: ClError) -> Error {
    if let ClError::ProgramBuild(report) = &error {
        let report = report.to_string();
        let log: Vec<_> =
            report.lines().filter(|line| !line.is_empty() && !line.starts_with("###")).collect();
        return Error::failed(format_args!("a kernel does not compile: {}", log.join("\n")));
    }
    let Some(status) = error.api_status() else { return Error::failed(error) };
    let text = error.to_string();
    let function = text.lines().find_map(|line| line.strip_prefix("Error executing function: "));
    let cause = format!("{} gave {status:?}", function.unwrap_or("OpenCL").trim());
    match status {
        Status::CL_MEM_OBJECT_ALLOCATION_FAILURE
        | Status::CL_INVALID_BUFFER_SIZE
        | Status::CL_OUT_OF_RESOURCES
        | Status::CL_OUT_OF_HOST_MEMORY => Error::out_of_memory(cause),
        // Our handles are valid, so a driver that disowns them has been reset.
        Status::CL_DEVICE_NOT_AVAILABLE
        | Status::CL_INVALID_CONTEXT
        | Status::CL_INVALID_COMMAND_QUEUE => Error::device_lost(cause),
        _ => Error::failed(cause),
    }
}

/// For a call that comes after work was queued. Its error may be that work's, so it must not promise
/// that nothing was written: NVIDIA reports a kernel's fault as `CL_OUT_OF_RESOURCES`.
pub(crate) fn after_queueing(error: ClError) -> Error {
    let error = convert(error);
    if error.status() == OPDOCK_STATUS_DEVICE_LOST { error } else { Error::failed(error) }
}
