//! A vendor's own operators.

use std::path::Path;

use opdock::{Runtime, Tensor};
use opdock_conformance::{Certificate, Level};

use crate::command::conformance;
use crate::plugin;

const FILE: &str = include_str!("../../../examples/custom/operators.json");

/// The exit code and the output of a run with those definitions.
fn run(folder: &Path, definitions: &str, more: &[&str]) -> (i32, String) {
    std::fs::write(folder.join("ops.json"), definitions).unwrap();
    conformance(
        folder,
        &[&[plugin("custom").to_str().unwrap(), "--operators", "ops.json"], more].concat(),
    )
}

#[test]
fn they_work_under_a_certificate_that_tested_them_and_say_why_not_under_another() {
    let folder = tempfile::tempdir().unwrap();
    let as_saved_on_windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let (code, text) = run(folder.path(), &as_saved_on_windows, &["--report", "c.json"]);
    let mut certificate = Certificate::read(folder.path().join("c.json")).unwrap();
    assert_eq!((code, certificate.level), (0, Some(Level::Partial)), "{text}");
    assert_eq!(certificate.untested, ["swarm::rastrigin"]);
    assert!(certificate.claims.iter().all(|it| it.passed > 50 || it.dtype.is_none()), "{text}");

    let horner = |certificate: &Certificate| {
        let device = Runtime::new().load_certified(plugin("custom"), certificate)?;
        let x = Tensor::from_slice(&device, &[2.0_f32], &[1])?;
        device.call("acme::horner", &[x.into(), [3.0, 1.0].into()])?[0]
            .as_tensor()
            .unwrap()
            .to_vec::<f32>()
    };
    assert_eq!(horner(&certificate).unwrap(), [7.0]);
    certificate.claims.retain(|claim| claim.kernel != "acme::horner");
    let error = horner(&certificate).unwrap_err().to_string();
    assert!(error.contains("certificate") && error.contains("--operators"), "{error}");
}

#[test]
fn a_kernel_that_differs_from_its_definition_fails_and_replays() {
    let (folder, other) = (tempfile::tempdir().unwrap(), FILE.replace("gt.Scalar", "lt.Scalar"));
    let (code, text) = run(folder.path(), &other, &["--filter", "acme"]);
    assert!(
        code == 1
            && text.contains("FAILED acme::above/f32")
            && !text.contains("FAILED acme::horner"),
        "{text}"
    );
    assert!(text.contains("--operators"), "{text}");
    let replay = ["--replay", "conformance-failures/custom-acme-above-f32.json"];
    assert_eq!([&other, FILE].map(|it| run(folder.path(), it, &replay).0), [1, 0]);
}

#[test]
fn a_faulty_file_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let faults = [
        ("\"version\": 1", "\"version\": 2", "version 2"),
        ("\"results\": [\"$y\"]", "\"result\": []", "result"),
        ("[\"$kept\"]", "[\"$lost\"]", "lost is no argument"),
        ("$coefficients[2]", "$coefficients[3]", "has no item 3"),
        ("masked_select", "masked_selection", "masked_selection"),
        (", \"threshold\": 0.5", "", "lacks threshold"),
        ("acme::above(", "acme::abov(", "acme::abov"),
        ("float threshold=0.", "int threshold", "another schema"),
    ];
    for (old, new, cause) in faults {
        let (code, text) = run(folder.path(), &FILE.replace(old, new), &[]);
        assert!(code == 2 && text.contains(cause), "{new}: {text}");
    }
}
