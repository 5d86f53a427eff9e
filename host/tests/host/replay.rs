//! A step that is recorded and replayed gives what calling it gives.

use std::cell::Cell;

use opdock::{DType, Device, Replay, Result, Tensor};

use crate::support::{counting, device, devices, floats, read, refused};

/// It has products, rows, coordinates, a copy, a kernel with a text, and an update.
fn step(input: &Tensor, total: &Tensor) -> Result<Tensor> {
    let ramp = Tensor::arange(input.device(), 0, 80, 1, DType::F32)?;
    let scores = input.matmul(&input.t()?)?.mul(1e-3)?.gelu_tanh()?.add(&ramp.mul(0.01)?)?;
    let copy = Tensor::empty(input.device(), &[80, 80], DType::F32)?;
    copy.copy_(&scores.softmax(1)?)?;
    total.add_(&copy.cumsum(0)?.sum(&[0], false)?)?;
    copy.mul(total)
}

#[test]
fn a_replay_gives_what_the_calls_give_on_every_route() -> Result<()> {
    for device in devices() {
        let input = (counting(&device, &[80, 3]) * 0.1)?;
        let [total, plain_total] = [(); 2].map(|()| floats(&device, &[0.0; 80]));
        let (mut replay, calls) = (Replay::new(&device), Cell::new(0));
        for _ in 0..4 {
            input.mul_(-0.9)?;
            let expected = read(&step(&input, &plain_total)?);
            let output = replay.run(|| {
                calls.set(calls.get() + 1);
                step(&input, &total)
            })?;
            assert_eq!((read(output), read(&total)), (expected, read(&plain_total)), "{device}");
        }
        let leaves_device = device.programs().is_none();
        assert_eq!(replay.obstacle().is_some(), leaves_device, "{device}");
        assert_eq!(calls.get(), if leaves_device { 4 } else { 1 }, "{device}");
    }
    Ok(())
}

/// Runs a step twice, and gives its obstacle, with the first element of each result.
fn twice(device: &Device, step: impl Fn() -> Result<Tensor>) -> (&'static str, [f64; 2]) {
    let mut replay = Replay::new(device);
    let values = [(); 2].map(|()| read(replay.run(&step).unwrap())[0]);
    (replay.obstacle().unwrap(), values)
}

#[test]
fn a_step_that_cannot_be_replayed_is_called_each_time() {
    let device = device("cpu");
    let (obstacle, [first, second]) = twice(&device, || Tensor::rand(&device, &[1], DType::F32));
    assert!(obstacle.contains("random") && first != second);

    let count = floats(&device, &[0.0]);
    let reading = || count.add_(1).and_then(|()| count.mul(count.item()?.to_f64()));
    assert_eq!(twice(&device, reading), ("it reads from the device", [1.0, 4.0]));

    let uploaded = Cell::new(0.0);
    let uploading = || Ok(floats(&device, &[uploaded.replace(7.0)]));
    assert_eq!(twice(&device, uploading), ("it uploads data", [0.0, 7.0]));

    let growing = floats(&device, &[0.0, 0.0]);
    let sizing = || growing.i(0)?.fill_(1).and_then(|()| growing.nonzero());
    assert!(twice(&device, sizing).0.contains("size"));

    let elsewhere = floats(&crate::support::device("cpu"), &[0.0]);
    let astray = || elsewhere.add_(1).map(|()| elsewhere.clone());
    assert_eq!(twice(&device, astray), ("it launches nothing on this device", [1.0, 2.0]));

    let large = || Tensor::ones(&device, &[9 << 20], DType::F32)?.cumsum(0)?.i(..1);
    assert!(twice(&device, large).0.contains("64 MiB"));
}

#[test]
fn another_threads_work_is_never_replayed() {
    let device = device("cpu");
    // The second is large enough to stay pending, until the recording thread launches it.
    for length in [1, 1 << 13] {
        let theirs = floats(&device, &vec![0.0; length]);
        let is_first = Cell::new(true);
        let (obstacle, _) = twice(&device, || {
            if is_first.take() {
                std::thread::scope(|scope| scope.spawn(|| theirs.add_(1)).join().unwrap())?;
            }
            Tensor::ones(&device, &[1], DType::F32)
        });
        assert!(obstacle.contains("another thread") && read(&theirs)[0] == 1.0);
    }
}

#[test]
fn a_kernel_that_is_switched_off_is_not_replayed() -> Result<()> {
    let device = device("cpu");
    let (input, mut replay) = (counting(&device, &[2, 2]), Replay::new(&device));
    replay.run(|| input.cumsum(0))?;
    device.disable_kernel("core::scan", &[DType::F32])?;
    let trips = device.counters().host_trips;
    assert_eq!(read(replay.run(|| input.cumsum(0))?), [0.0, 1.0, 2.0, 4.0]);
    assert!(device.counters().host_trips > trips);
    Ok(())
}

#[test]
fn a_failed_step_leaves_no_recording_and_steps_may_nest() -> Result<()> {
    let device = device("cpu");
    let (count, mut outer) = (floats(&device, &[0.0]), Replay::new(&device));
    refused(outer.run(|| count.add_(100).and(count.view(&[3]).map(drop))), &["[3]"]);
    for _ in 0..3 {
        outer.run(|| Replay::new(&device).run(|| count.add_(1)).copied())?;
    }
    assert_eq!((outer.obstacle(), read(&count)), (None, vec![103.0]));
    Ok(())
}

#[test]
fn a_recording_fuses_calls_that_are_too_small_to_defer_otherwise() -> Result<()> {
    let device = device("cpu");
    let (x, mut step) = (Tensor::ones(&device, &[4], DType::F32)?, Replay::new(&device));
    for _ in 0..2 {
        let before = device.counters().launches;
        assert_eq!(read(step.run(|| x.mul(2)?.add(1)?.neg())?), [-3.0; 4]);
        assert_eq!(device.counters().launches - before, 1);
    }
    Ok(())
}
