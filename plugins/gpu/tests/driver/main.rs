//! What the driver asks of its backend. The kernels themselves are tested where they can run: in
//! the OpenCL driver.

mod backend;

use std::mem::take;

use opdock::program::Builder;
use opdock::{DType, Device, Error, Runtime, Tensor, foreach};

use crate::backend::{COMPILER, open, script};

/// Enough elements to be compiled for at once, and too many for a slab.
const LARGE: i64 = 1 << 25;

fn device() -> Device {
    open::<false>(Runtime::builder())
}

fn floats(device: &Device, shape: &[i64]) -> Tensor {
    Tensor::empty(device, shape, DType::F32).unwrap()
}

/// The commands since the last call. It waits, since the host may hold work back.
fn launched(device: &Device) -> Vec<String> {
    device.synchronize().unwrap();
    script(|script| take(&mut script.launched))
}

#[test]
fn a_list_of_small_tensors_is_one_launch() {
    let device = device();
    let tensors: Vec<_> = (1..=1000).map(|length| floats(&device, &[length])).collect();
    foreach::mul_(&tensors, 2).unwrap();
    assert_eq!(launched(&device).len(), 1);
}

#[test]
fn large_tensors_share_a_launch_only_where_memory_has_addresses() {
    for (device, launches) in [(device(), 3), (open::<true>(Runtime::builder()), 1)] {
        foreach::mul_(&[(); 3].map(|()| floats(&device, &[LARGE])), 2).unwrap();
        assert_eq!(launched(&device), vec!["opdock_map_packed"; launches]);
    }
}

#[test]
fn a_small_program_is_interpreted_until_it_has_been_repeated() {
    let device = device();
    let tensor = floats(&device, &[10]);
    let mut kernels = Vec::new();
    for step in 0..600 {
        tensor.mul_(2.5 + f64::from(step)).unwrap();
        kernels.extend(launched(&device));
    }
    assert_eq!(kernels, [vec!["opdock_interpret"; 512], vec!["opdock_map"; 88]].concat());
    assert_eq!(script(|script| script.compiled), 2);
}

#[test]
fn no_launch_waits_for_the_compilers_thread() {
    let device = open::<false>(Runtime::builder().option("recorder.concurrent", 1).unwrap());
    let tensor = floats(&device, &[10]);
    let launch = |work: fn(&Tensor) -> opdock::Result<()>| {
        work(&tensor).unwrap();
        launched(&device).concat()
    };
    let (scale, shift) = (|it: &Tensor| it.mul_(2.5), |it: &Tensor| it.add_(2.5));

    let held = COMPILER.lock();
    assert_eq!(launch(scale), "opdock_map");
    drop(held);
    // Each length of the chain is a new program, which is compiled unless the interpreter is there.
    for length in 1.. {
        let program = Builder::new(&device);
        let value = (0..length).fold(program.load(&tensor), |value, _| value.sin());
        program.store(&[(value, &tensor)]).unwrap();
        if launched(&device) == ["opdock_interpret"] {
            break;
        }
    }
    script(|script| script.compiled = 0);
    let held = COMPILER.lock();
    assert!((0..100).all(|_| launch(shift) == "opdock_interpret"));
    drop(held);
    while launch(shift) != "opdock_map" {}
    assert_eq!(script(|script| script.compiled), 0);
}

#[test]
fn each_layout_has_its_kernel() {
    let device = device();
    let matrix = floats(&device, &[1 << 13, 1 << 12]);
    let odd = matrix.narrow(1, 1, 4001).unwrap();
    let kernel = |result: opdock::Result<Tensor>| (result.unwrap(), launched(&device).concat()).1;
    assert_eq!(kernel(matrix.transpose(0, 1).and_then(|it| it.contiguous())), "opdock_transpose");
    assert_eq!(kernel(matrix.softmax(1)), "opdock_rows_packed");
    assert_eq!(kernel(odd.softmax(1)), "opdock_rows");
}

#[test]
fn blocks_shrink_to_what_a_kernel_allows() {
    for work in [|it: &Device| floats(it, &[LARGE]).mul_(2), |it: &Device| sort(it).map(drop)] {
        script(|script| script.kernel_threads = Some(96));
        work(&device()).unwrap();
        assert_eq!(script(|script| take(&mut script.most_threads_launched)), 64);
    }
}

#[test]
fn a_device_that_keeps_up_is_never_waited_for() {
    let device = device();
    script(|script| (script.is_quick, script.faulty) = (true, true));
    let spoiled = sort(&device).unwrap();
    script(|script| script.faulty = false);
    (0..1000).for_each(|_| drop(sort(&device).unwrap()));
    assert_eq!(script(|script| script.finishes), 0);
    assert!(spoiled.to_bytes().is_err());
}

#[test]
fn one_kernel_serves_every_size_and_scalar() {
    let device = device();
    for (length, factor) in [(LARGE, 2.0), (LARGE + 1, 3.0), (5000, 0.5)] {
        floats(&device, &[length]).mul_(factor).unwrap();
        assert_eq!(launched(&device), ["opdock_map_packed"]);
    }
    assert_eq!(script(|script| script.compiled), 1);
}

#[test]
fn stored_kernels_are_loaded_unless_the_device_refuses_them() {
    let folder = tempfile::tempdir().unwrap();
    let compiled_and_loaded = [false, false, true].map(|refuses| {
        script(|script| script.refuses_binaries = refuses);
        let device = open::<false>(Runtime::builder().cache_folder(folder.path()));
        let tensor = floats(&device, &[LARGE]);
        tensor.mul_(2).unwrap();
        device.synchronize().unwrap();
        script(|script| (take(&mut script.compiled), take(&mut script.loaded)))
    });
    assert_eq!(compiled_and_loaded, [(1, 0), (0, 1), (1, 0)]);
}

fn sort(device: &Device) -> opdock::Result<Tensor> {
    let results = device.call("core::sort", &[floats(device, &[1, 5000]).into(), false.into()])?;
    Ok(results[0].as_tensor().unwrap().clone())
}

#[test]
fn a_deferred_failure_spoils_only_its_own_results() {
    let device = device();
    let before = sort(&device).unwrap();
    script(|script| script.faulty = true);
    let spoiled = sort(&device).unwrap();
    script(|script| script.faulty = false);
    let after = sort(&device).unwrap();

    assert!(matches!(device.synchronize(), Err(Error::Driver { work: "core::sort", .. })));
    assert_eq!(
        [before, spoiled, after].map(|sorted| sorted.to_bytes().is_ok()),
        [true, false, true]
    );
    device.synchronize().unwrap();
}

#[test]
fn a_failure_is_kept_while_a_long_queue_is_drained() {
    let device = device();
    script(|script| script.faulty = true);
    let spoiled = sort(&device).unwrap();
    script(|script| script.faulty = false);
    while script(|script| script.finishes) == 0 {
        sort(&device).unwrap();
    }
    assert!(script(|script| script.launched.len()) < 4200);
    assert!(spoiled.to_bytes().is_err());
}

#[test]
fn a_failure_of_no_one_command_spoils_all() {
    let device = device();
    let results = [(); 2].map(|()| sort(&device).unwrap());
    script(|script| script.finish_error = Some(opdock_plugin::Error::failed("a fault")));
    assert!(matches!(device.synchronize(), Err(Error::Driver { .. })));
    assert_eq!(results.map(|sorted| sorted.to_bytes().is_ok()), [false, false]);
}

#[test]
fn a_lost_device_is_reported_as_such() {
    let device = device();
    sort(&device).unwrap();
    script(|script| script.finish_error = Some(opdock_plugin::Error::device_lost("a reset")));
    assert!(matches!(device.synchronize(), Err(Error::DeviceLost { .. })));
}

#[test]
fn a_list_is_tried_again_only_if_none_of_it_was_written() {
    for (no_memory_at, succeeds, launches) in [(0, true, 2), (1, false, 1)] {
        let device = device();
        let tensors = [(); 2].map(|()| floats(&device, &[LARGE]));
        script(|script| script.no_memory_at = Some(no_memory_at));
        let result = foreach::mul_(&tensors, 2).and_then(|()| device.synchronize());
        assert_eq!((result.is_ok(), launched(&device).len()), (succeeds, launches));
    }
}

#[test]
fn the_tiles_take_what_the_library_declines() {
    let device = device();
    let table = [
        (DType::F32, 4, "library"),
        (DType::I32, 4, "opdock_matmul"),
        (DType::I32, 1, "opdock_matvec"),
    ];
    for (dtype, rows, kernel) in table {
        let factors =
            [rows, 4].map(|rows| Tensor::empty(&device, &[1, rows, 4], dtype).unwrap().into());
        device.call("core::matmul", &factors).unwrap();
        assert_eq!(launched(&device), [kernel]);
    }
}

#[test]
fn busy_time_adds_up_every_command_when_profiling() {
    assert_eq!(device().busy_time().unwrap(), None);
    let device = open::<false>(Runtime::builder().profiling());
    sort(&device).unwrap();
    assert_eq!(device.busy_time().unwrap().unwrap().as_millis(), 12);
    assert_eq!(launched(&device).len(), 12);
}
