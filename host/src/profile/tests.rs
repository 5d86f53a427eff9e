//! The hooks that only the host itself calls.

use opdock_exec::observer::Scope;

use super::{Profile, Row};
use crate::ops::router::scoped;
use crate::{DType, Device, Result, Route, Runtime, Tensor};

fn profiled(calls: impl FnOnce(&Device, &Tensor) -> Result<()>) -> Profile {
    let runtime = Runtime::new();
    let device = runtime.device("reference").unwrap();
    let x = Tensor::ones(&device, &[4], DType::F32).unwrap();
    device.synchronize().unwrap();
    runtime.start_profile().unwrap();
    calls(&device, &x).unwrap();
    runtime.stop_profile().unwrap()
}

fn row<'a>(profile: &'a Profile, operator: &str) -> &'a Row {
    profile.rows.iter().find(|row| row.operator == operator).expect(operator)
}

fn launch_a_kernel(x: &Tensor) -> Result<()> {
    x.device().call("core::sort", &[x.view(&[1, 4])?.into(), false.into()]).map(drop)
}

fn fused<T>(device: &Device, operators: &[&'static str], launch: impl FnOnce() -> T) -> T {
    let observer = device.settings().observer.get().unwrap();
    observer.enter(device.driver(), Scope::Fused(operators));
    (launch(), observer.leave()).0
}

#[test]
fn a_fused_launch_is_not_charged_to_the_call_that_needed_it() {
    let profile = profiled(|device, x| {
        scoped("reader", None, device, || {
            fused(device, &["mul.Tensor", "relu"], || launch_a_kernel(x))?;
            x.to_bytes().map(drop)
        })
    });
    let (reader, merged) = (row(&profile, "reader"), row(&profile, "merged"));
    assert_eq!((reader.launches, reader.bytes_downloaded), (0, 16));
    assert_eq!((merged.launches, merged.calls, merged.called_for.len()), (1, 1, 0));
    assert!(profile.to_string().contains("merged (mul.Tensor, relu)"), "{profile}");
    let whole = profile.events.iter().find(|event| event.name == "reader").unwrap().dur;
    assert!(super::event::microseconds(reader.time + merged.time) <= whole);

    let file = tempfile::NamedTempFile::new().unwrap();
    profile.save(&file).unwrap();
    assert_eq!(Profile::read(&file).unwrap().rows, profile.rows);
}

#[test]
fn a_loop_of_vmap_is_counted_and_shown() {
    let profile = profiled(|device, _| {
        scoped("mapped", None, device, || {
            device.settings().observer.get().unwrap().note_loop();
            Ok(())
        })
    });
    assert_eq!(row(&profile, "mapped").looped, 1);
    assert!(profile.to_string().contains("looped"));
    assert!(!profiled(|_, x| launch_a_kernel(x)).to_string().contains("looped"));
}

#[test]
fn a_panic_leaves_no_call_open() {
    let profile = profiled(|device, x| {
        let panics = || scoped::<()>("panics", None, device, || panic!("on purpose"));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
        launch_a_kernel(x)
    });
    assert!(row(&profile, "panics").routes.is_empty());
    let sort = row(&profile, "core::sort");
    assert_eq!((sort.called_for.len(), sort.routes[&Route::Native]), (0, 1));
}

#[test]
fn rows_and_events_stop_at_their_limits() {
    let profile = profiled(|device, _| {
        for shape in 0..10_050 {
            let names = Vec::from_iter((0..14).map(|bit| ["neg", "abs"][shape >> bit & 1]));
            fused(device, &names, || ());
        }
        (0..90_000).for_each(|_| scoped("neg", None, device, || Ok(())).unwrap());
        Ok(())
    });
    assert_eq!((profile.rows.len(), profile.dropped_calls), (10_000, 90_050));
    assert_eq!((profile.events.len(), profile.dropped_events), (100_000, 50));
    assert_eq!(profile.rows.iter().map(|row| row.calls).sum::<u64>(), 10_000);
}
