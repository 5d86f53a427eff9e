//! Events, pinned memory, free memory and options, with a driver's help and without.

mod driver;

use std::time::Instant;

use opdock::{DType, Device, Error, PinnedBuffer, Runtime, Tensor};
use opdock_plugin::Table;

use crate::command::opdock;
use crate::support::{counting, device, devices, read, refused};
use driver::{PLAIN, QUEUED, hold};

fn queued(table: &Table, option: &str, value: usize) -> Device {
    let runtime = Runtime::builder().option(option, value).unwrap().build();
    runtime.register(table).unwrap();
    runtime.device("queued").unwrap()
}

/// With a queue and without, and with each of the abilities or none.
fn all_devices() -> Vec<Device> {
    let with_queue = [QUEUED, PLAIN].map(|table| queued(&table, "queued.unknown", 0));
    devices().into_iter().chain(with_queue).collect()
}

fn pinned(device: &Device, values: &[f32]) -> PinnedBuffer {
    let mut buffer = PinnedBuffer::new(device, size_of_val(values)).unwrap();
    buffer.as_mut_slice().unwrap().copy_from_slice(values);
    buffer
}

fn empty(device: &Device, length: i64) -> Tensor {
    Tensor::empty(device, &[length], DType::F32).unwrap()
}

#[test]
fn pinned_copies_give_the_same_values_on_every_device() {
    let other = queued(&QUEUED, "queued.unknown", 0);
    for device in all_devices() {
        for owner in [&device, &other] {
            let mut buffer = pinned(owner, &[9.0, 1.0, 2.0, 3.0, 4.0, 9.0]);
            let x = counting(&device, &[3, 2]);
            let corner = x.narrow(0, 1, 2).unwrap().t().unwrap();
            corner.copy_from_pinned(&mut buffer, 4).unwrap();
            x.mul_(2).unwrap();
            x.t().unwrap().copy_to_pinned(&mut buffer, 0).unwrap();
            x.zero_().unwrap();
            assert_eq!(
                buffer.as_slice::<f32>().unwrap(),
                [0.0, 2.0, 4.0, 2.0, 6.0, 8.0],
                "{device}"
            );
        }
    }
}

#[test]
fn a_pinned_copy_comes_after_pending_work() {
    let device = device("cpu");
    let x = Tensor::ones(&device, &[1 << 13], DType::F32).unwrap();
    let (doubled, mut buffer) = (x.mul(2).unwrap(), pinned(&device, &[5.0; 1 << 13]));
    x.copy_from_pinned(&mut buffer, 0).unwrap();
    x.add(&doubled).unwrap().copy_to_pinned(&mut buffer, 0).unwrap();
    assert_eq!(buffer.as_slice::<f32>().unwrap(), [7.0; 1 << 13]);
}

#[test]
fn nothing_waits_for_the_queue_until_the_bytes_are_read() {
    let device = queued(&QUEUED, "queued.gate", 0);
    let (x, mut target) = (empty(&device, 2), pinned(&device, &[0.0; 2]));
    let before = device.record_event().unwrap();
    before.wait().unwrap();

    let held = hold(0);
    x.copy_from_pinned(&mut pinned(&device, &[1.0, 2.0]), 0).unwrap();
    // The block that was just dropped is still to be read, so this must be another.
    drop(pinned(&device, &[8.0, 8.0]));
    x.copy_to_pinned(&mut target, 0).unwrap();
    let after = device.record_event().unwrap();
    before.wait().unwrap();
    assert!(target.is_pinned() && !target.is_ready().unwrap() && !after.is_complete().unwrap());

    std::thread::scope(|scope| {
        let reader = scope.spawn(|| target.as_slice::<f32>().unwrap().to_vec());
        let waiter = scope.spawn(|| after.wait().unwrap());
        // Neither keeps this thread from the device.
        counting(&device, &[2]);
        drop(held);
        waiter.join().unwrap();
        assert_eq!(reader.join().unwrap(), [1.0, 2.0]);
    });
    assert!(target.is_ready().unwrap() && after.is_complete().unwrap());
    let counters = device.counters();
    assert_eq!((counters.bytes_uploaded, counters.bytes_downloaded), (16, 8));
}

#[test]
fn an_idle_block_is_used_again() {
    let device = queued(&QUEUED, "queued.unknown", 0);
    let mut first = pinned(&device, &[1.0; 100]);
    empty(&device, 100).copy_from_pinned(&mut first, 0).unwrap();
    drop(first);
    device.synchronize().unwrap();
    assert_eq!(PinnedBuffer::new(&device, 400).unwrap().as_slice::<f32>().unwrap(), [1.0; 100]);
    device.empty_pool();
    assert_eq!(PinnedBuffer::new(&device, 400).unwrap().as_slice::<f32>().unwrap(), [0.0; 100]);
}

#[test]
fn a_late_failure_reaches_all_that_was_copied_from_it() {
    for is_reported_first in [false, true] {
        let device = queued(&QUEUED, "queued.failing", 12);
        let (bad, later, sound) = (empty(&device, 3), empty(&device, 2), counting(&device, &[2]));
        let [mut junk, mut good] = [(); 2].map(|()| pinned(&device, &[7.0; 2]));
        bad.copy_from_pinned(&mut pinned(&device, &[1.0; 3]), 0).unwrap();
        bad.narrow(0, 0, 2).unwrap().copy_to_pinned(&mut junk, 0).unwrap();
        later.copy_from_pinned(&mut junk, 0).unwrap();
        sound.copy_to_pinned(&mut good, 0).unwrap();
        let event = device.record_event().unwrap();
        if is_reported_first {
            assert!(event.wait().unwrap_err().to_string().contains("a bus error"));
        }
        assert!(matches!(junk.as_slice::<f32>(), Err(Error::Unwritten { .. })));
        assert!(matches!(later.to_vec::<f32>(), Err(Error::Unwritten { .. })));
        assert_eq!(good.as_slice::<f32>().unwrap(), [0.0, 1.0]);
        assert_eq!(event.wait().is_ok(), is_reported_first);

        sound.copy_to_pinned(&mut junk, 0).unwrap();
        assert_eq!(junk.as_slice::<f32>().unwrap(), [0.0, 1.0]);
    }
}

#[test]
fn timed_events_enclose_the_work_between_them() {
    for device in all_devices() {
        let (outside, start) = (Instant::now(), device.record_timed_event().unwrap());
        start.wait().unwrap();
        let inside = Instant::now();
        let _x = counting(&device, &[1 << 13]).exp().unwrap();
        let least = inside.elapsed();
        let end = device.record_timed_event().unwrap();
        let elapsed = end.elapsed_since(&start).unwrap();
        assert!(least <= elapsed && elapsed <= outside.elapsed(), "{device}");
        assert!(start.is_complete().unwrap() && end.is_complete().unwrap());

        refused(start.elapsed_since(&end), &["after the end"]);
        refused(device.record_event().unwrap().elapsed_since(&start), &["with its time"]);
        let foreign = crate::support::device("cpu").record_timed_event().unwrap();
        refused(foreign.elapsed_since(&start), &["two open devices"]);
    }
}

#[test]
fn switched_off_abilities_are_done_without() {
    let device = queued(&QUEUED, "queued.unknown", 0);
    let (x, mut earlier) = (empty(&device, 2), pinned(&device, &[1.0, 2.0]));
    device.disable_kernel("events", DType::ALL).unwrap();
    assert!(!PinnedBuffer::new(&device, 8).unwrap().is_pinned());
    x.copy_from_pinned(&mut earlier, 0).unwrap();
    assert!(earlier.is_ready().unwrap() && device.record_event().unwrap().is_complete().unwrap());
    assert_eq!(read(&x), [1.0, 2.0]);
}

#[test]
fn a_bad_pinned_copy_is_refused() {
    let device = queued(&QUEUED, "queued.unknown", 0);
    let mut buffer = pinned(&device, &[3.0; 3]);
    refused(empty(&device, 3).copy_from_pinned(&mut buffer, 4), &["12 bytes from byte 4"]);
    refused(empty(&device, 1).copy_to_pinned(&mut buffer, usize::MAX), &["of 12 bytes"]);
    refused(buffer.as_slice::<f64>(), &["no array of f64"]);
    let flags = Tensor::empty(&device, &[12], DType::Bool).unwrap();
    refused(flags.copy_from_pinned(&mut buffer, 0), &["0 or 1"]);
    refused(empty(device.meta().unwrap(), 3).copy_to_pinned(&mut buffer, 0), &["no data"]);
    for device in [device, crate::support::device("core")] {
        for bytes in [1 << 60, usize::MAX] {
            assert!(matches!(PinnedBuffer::new(&device, bytes), Err(Error::OutOfMemory { .. })));
        }
        let mut none = PinnedBuffer::new(&device, 0).unwrap();
        empty(&device, 0).copy_to_pinned(&mut none, 0).unwrap();
        assert!(none.as_slice::<f64>().unwrap().is_empty());
    }
}

#[test]
fn free_memory_is_known_where_the_driver_tells() {
    let cpu = device("cpu");
    assert!((1..=cpu.info().memory.unwrap()).contains(&cpu.free_memory().unwrap().unwrap()));
    assert_eq!(device("core").free_memory().unwrap(), None);
}

#[test]
fn options_reach_a_driver_from_the_command_and_bad_ones_are_named() {
    let run = |option| opdock(&["explain", "relu", "--option", option]).output().unwrap();
    assert!(run("cpu.threads=1").status.success());
    let refused = [
        ("cpu.threads=many", "the option cpu.threads cannot be \"many\""),
        ("cpu.threads=0", "the option cpu.threads cannot be \"0\""),
        ("cpu.threads", "has no =VALUE"),
        ("threads=1", "DRIVER.NAME"),
        ("cup.threads=1", "the driver \"cup\", which is not loaded"),
    ];
    for (option, cause) in refused {
        let output = run(option);
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && said.contains(cause), "{option}: {said}");
    }
}
