//! One defect from end to end. `prove-suite` runs them all.

use std::path::PathBuf;

use opdock::{Device, Runtime, Tensor};
use opdock_conformance::Suite;
use opdock_faulty::{Kind, defects};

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
    let suite = Suite::plugin(plugin()).device(&name).every(10).failures(failures.path());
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
}
