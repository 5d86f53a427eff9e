//! Two defects from end to end. `prove-suite` runs them all.

use std::path::PathBuf;

use opdock::program::{Builder, Reduction};
use opdock::{DType, Device, Route, Runtime, Tensor};
use opdock_conformance::{Certificate, Replay, Suite};
use opdock_faulty::{BASE, Kind, defects};
use serde_json::Value as Json;

fn plugin() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libopdock_faulty.so")
}

#[test]
fn every_kind_has_a_defect() {
    assert_eq!(Kind::ALL.len(), 27);
    for &kind in Kind::ALL {
        assert!(defects().any(|(_, defect)| defect.kind == kind), "{kind:?} has none");
    }
}

#[test]
fn a_bad_kernel_is_named_and_its_certificate_routes_around_it() {
    let (index, _) = defects().find(|(_, defect)| defect.claim == "floor_divide").unwrap();
    let (name, failures) = (format!("faulty:{index}"), tempfile::tempdir().unwrap());
    let suite = Suite::plugin(plugin()).device(&name).failures(failures.path());
    let report = suite.run().unwrap();
    let failed = report.certificate().claims.iter().filter(|claim| !claim.holds());
    assert_eq!(failed.map(|claim| &claim.kernel).collect::<Vec<_>>(), ["floor_divide"]);

    let halves = |device: &Device| {
        let numbers = Tensor::from_slice(device, &[-7_i32, 7], &[2]).unwrap();
        let results = device.call("floor_divide.Scalar", &[numbers.into(), 2.into()]).unwrap();
        results[0].as_tensor().unwrap().to_vec::<i32>().unwrap()
    };
    let (trusting, careful) = (Runtime::new(), Runtime::new());
    trusting.load(plugin()).unwrap();
    assert_eq!(halves(&trusting.device(&name).unwrap()), [-3, 3]);
    assert_eq!(halves(&careful.load_certified(plugin(), report.certificate()).unwrap()), [-4, 3]);

    // Beside the plugin, it lets only the device that it is for open.
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(plugin(), folder.path().join("libfaulty.so")).unwrap();
    std::fs::write(folder.path().join("libfaulty.certificate.json"), report.to_json()).unwrap();
    let deployed = Runtime::new();
    let choice = deployed.best_device_of(&deployed.load_folder(folder.path()).unwrap()).unwrap();
    assert_eq!((choice.device.name(), halves(&choice.device)), (&*name, vec![-4, 3]));
    let error = deployed.device(&format!("faulty:{BASE}")).unwrap_err().to_string();
    assert!(error.contains("no certificate of its plugin is for that"), "{error}");
}

/// Each of -3 and -1 less the greater, by programs on the device, and the launches that it took.
fn centered(device: &Device) -> (Vec<f32>, u64) {
    let x = Tensor::from_slice(device, &[-3.0_f32, -1.0], &[2]).unwrap();
    let (before, p) = (device.counters().launches, Builder::new(device));
    let below = p.load(&x) - p.load(&x).over_row(Reduction::Max);
    let (below, route) = Route::of(|| p.map_rows(&[0], [(below, DType::F32)]).unwrap());
    assert_ne!(route, Route::Host);
    (below[0].to_vec().unwrap(), device.counters().launches - before)
}

#[test]
fn a_bad_row_program_is_shrunk_and_its_certificate_keeps_the_other_programs() {
    let wanted = "row_program/f32: a maximum starts from 0";
    let (index, _) = defects().find(|(_, defect)| defect.to_string() == wanted).unwrap();
    let (name, failures) = (format!("faulty:{index}"), tempfile::tempdir().unwrap());
    let suite = |name: &str| Suite::plugin(plugin()).device(name).failures(failures.path());
    let report = suite(&name).every(13).jobs(1).run().unwrap();
    let mut failed = report.certificate().claims.iter().filter(|claim| !claim.holds());
    assert!(!report.passed() && failed.all(|claim| claim.kernel == "row_program"), "{report}");

    let failure = report.failures().iter().find(|it| it.dtypes == [DType::F32]).unwrap();
    let saved: Json = serde_json::from_slice(&std::fs::read(&failure.file).unwrap()).unwrap();
    assert_eq!(saved["listing"].as_array().unwrap().len(), 3, "{saved}");
    let replay = |name: &str| suite(name).replay(&failure.file).unwrap();
    assert_eq!(replay(&name), Replay::Failed(failure.message.clone()));
    assert_eq!(replay(&format!("faulty:{BASE}")), Replay::Passed);

    let under = |certificate: &Certificate| {
        centered(&Runtime::new().load_certified(plugin(), certificate).unwrap())
    };
    let (whole, cut) = ((vec![-3.0, -1.0], 1), (vec![-2.0, 0.0], 2));
    let mut certificate = report.certificate().clone();
    // A whole run takes too long for this test.
    certificate.every = 1;
    assert_eq!(under(&certificate), cut);
    certificate.claims.retain(|claim| claim.holds());
    assert_eq!(under(&certificate), whole);
    // An earlier release's suite tested no row programs.
    certificate.claims.retain(|claim| claim.kernel != "row_program");
    assert_eq!(under(&certificate), cut);
}
