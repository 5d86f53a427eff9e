//! The host heeds a certificate.

use opdock::{Route, Runtime, Tensor};
use opdock_conformance::{Certificate, Level, Suite};

use crate::plugin;

fn fail(certificate: &mut Certificate, kernel: &str, dtype: Option<&str>) {
    let mut claims = certificate.claims.iter_mut();
    claims
        .find(|claim| claim.kernel == kernel && claim.dtype.as_deref() == dtype)
        .unwrap()
        .failed = 1;
}

#[test]
fn the_host_switches_off_what_failed_and_refuses_what_does_not_match() {
    let path = plugin("kernels");
    let mut certificate = Suite::plugin(&path).every(40).run().unwrap().certificate().clone();
    // A whole run takes too long for this test.
    certificate.every = 1;
    fail(&mut certificate, "exp", Some("f32"));

    let runtime = Runtime::new();
    let device = runtime.load_certified(&path, &certificate).unwrap();
    assert_eq!(runtime.device("kernels").unwrap(), device);
    let single = Tensor::from_slice(&device, &[0.0_f32], &[1]).unwrap();
    let half = Tensor::from_slice(&device, &[opdock::f16::ZERO], &[1]).unwrap();
    let route =
        |name, tensor: &Tensor| Route::of(|| device.call(name, &[tensor.into()]).unwrap()).1;
    assert_eq!(
        [route("exp", &single), route("exp", &half), route("sqrt", &single)],
        [Route::Host, Route::Native, Route::Native]
    );

    // However a device of that plugin is opened, before or after, the kernel stays off.
    let runtime = Runtime::new();
    let plugin = runtime.load(&path).unwrap();
    let earlier = runtime.open(&plugin, 0).unwrap();
    let certified = runtime.load_certified(&path, &certificate).unwrap();
    let again = runtime.load(&path).unwrap();
    let plugins = [&plugin, certified.plugin(), &again];
    let opened = plugins.map(|plugin| runtime.open(plugin, 0).unwrap());
    let others =
        [earlier, runtime.device("kernels").unwrap(), Runtime::new().open(&again, 0).unwrap()];
    for device in opened.iter().chain(&others) {
        let single = Tensor::from_slice(device, &[0.0_f32], &[1]).unwrap();
        assert_eq!(Route::of(|| single.exp().unwrap()).1, Route::Host);
    }

    type Change = fn(&mut Certificate);
    let refusals: [(Change, &str); 6] = [
        (|certificate| certificate.subject.sha256 = Some("0".repeat(64)), "SHA-256"),
        (|certificate| certificate.subject.description = "another chip".into(), "another chip"),
        (|certificate| certificate.subject.runtime_version = "9.9".into(), "9.9"),
        (|certificate| certificate.every = 10, "vouches for no kernel"),
        (|certificate| certificate.whole = false, "left claims out"),
        (|certificate| fail(certificate, "memory", None), "memory functions"),
    ];
    for (change, cause) in refusals {
        let (mut changed, runtime) = (certificate.clone(), Runtime::new());
        change(&mut changed);
        let error = runtime.load_certified(&path, &changed).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert!(runtime.device("kernels").is_err());
    }
}

#[test]
fn a_certificate_of_version_1_opens_and_a_sampled_one_loses_its_level() {
    let text = r#"{"version": 1, "suite": "0.1.0", "seed": 0, "thorough": false, "every": EVERY,
        "whole": true, "level": "partial", "reduced_precision": null, "untested": [],
        "subject": {"driver": "acme", "driver_version": "1.0.0", "sha256": null, "index": 0,
            "description": "a chip", "runtime_version": ""},
        "claims": [{"kernel": "mul", "dtype": "f32", "variants": [], "reduced_precision": false, "passed": 9,
            "failed": 0, "declined": 0, "worst_ulps": 0.0, "worst_share": 0.0, "fault": null}]}"#;
    let file = tempfile::NamedTempFile::new().unwrap();
    for (every, level) in [("1", Some(Level::Partial)), ("10", None)] {
        std::fs::write(&file, text.replace("EVERY", every)).unwrap();
        let certificate = Certificate::read(&file).unwrap();
        assert_eq!((certificate.level, &certificate.date), (level, &None));
        assert!(certificate.claims[0].holds());
    }
}
