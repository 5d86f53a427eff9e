//! Faults that only a model's sizes reach, from the suite and from a real run.

use std::path::PathBuf;

use opdock::check::Check;
use opdock::{DType, Device, Error, Runtime, Tensor};
use opdock_conformance::{Level, Replay, Suite};
use opdock_faulty::{BASE, UNDECLARED, defects};

const SKIPPED_TILE: &str = "the last is skipped if both its sides are ragged";

fn plugin() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libopdock_faulty.so")
}

fn device_with(words: &str) -> String {
    format!("faulty:{}", defects().find(|(_, it)| it.name.contains(words)).unwrap().0)
}

#[test]
fn a_large_failure_shrinks_and_replays_from_a_small_file() {
    let (name, failures) = (device_with(SKIPPED_TILE), tempfile::tempdir().unwrap());
    let suite = |name: &str| Suite::plugin(plugin()).device(name).failures(failures.path());
    let report = suite(&name).filter("matmul/f32").unwrap().fail_fast().run().unwrap();
    let [failure] = report.failures() else { panic!("{report}") };
    let saved = std::fs::read(&failure.file).unwrap();
    assert!(saved.len() < 1000, "{} bytes", saved.len());
    // The fast path takes 128 rows, and a depth and columns of 512. Each is within a halving of that.
    let saved: serde_json::Value = serde_json::from_slice(&saved).unwrap();
    let extent = |name: &str, dim: usize| saved["args"][name]["shape"][dim].as_i64().unwrap();
    assert!(extent("a", 1) < 320 && extent("a", 2) < 1100 && extent("b", 2) < 1100, "{saved}");
    assert_eq!(
        suite(&name).replay(&failure.file).unwrap(),
        Replay::Failed(failure.message.clone())
    );
    assert_eq!(suite(&format!("faulty:{BASE}")).replay(&failure.file).unwrap(), Replay::Passed);
}

#[test]
fn a_kernel_that_declines_all_but_whole_tiles_is_tested_on_them() {
    let suite = Suite::plugin(plugin()).device(format!("faulty:{UNDECLARED}")).every(3);
    let report = suite
        .option("faulty.tile", 16)
        .unwrap()
        .filter("^core::matmul/f32")
        .unwrap()
        .run()
        .unwrap();
    let [claim] = &report.certificate().claims[..] else { panic!("{report}") };
    assert!(claim.holds() && claim.passed > 30 && claim.declined > 30, "{report}");
    assert_eq!(report.certificate().level, None::<Level>);
}

fn checked(name: &str, check: Check) -> Device {
    let runtime = Runtime::builder().check(check).build();
    runtime.load(plugin()).unwrap();
    runtime.device(name).unwrap()
}

/// Two layers with a norm between them. Only the second has ragged tiles on both sides.
fn layers(device: &Device) -> opdock::Result<Vec<f32>> {
    let weights = |shape: &[i64]| {
        Tensor::arange(device, 0, shape.iter().product::<i64>(), 1, DType::F32)?.sin()?.view(shape)
    };
    let hidden = weights(&[200, 512])?.matmul(&weights(&[512, 640])?)?;
    hidden
        .layer_norm(&[640], None, None, 1e-5)?
        .matmul(&weights(&[640, 700])?)?
        .softmax(1)?
        .to_vec()
}

#[test]
fn the_check_names_a_wrong_kernel_and_saves_a_case_that_replays() {
    let (name, failures) = (device_with(SKIPPED_TILE), tempfile::tempdir().unwrap());
    let error = layers(&checked(&name, Check::sample().failures(failures.path()))).unwrap_err();
    let words = "kernel core::matmul wrong, in f32 [1, 200, 640], f32 [1, 640, 700]";
    assert!(matches!(&error, Error::Driver { message, .. } if message.contains(words)), "{error}");

    let file = failures.path().join("faulty-core-matmul-f32.json");
    let replay = |name: &str| Suite::plugin(plugin()).device(name).replay(&file).unwrap();
    assert!(matches!(replay(&name), Replay::Failed(_)));
    assert_eq!(replay(&format!("faulty:{BASE}")), Replay::Passed);
}

#[test]
fn the_check_changes_nothing_on_a_sound_driver() {
    let runtime = Runtime::new();
    assert_eq!(
        layers(&checked("cpu", Check::all())).unwrap(),
        layers(&runtime.device("cpu").unwrap()).unwrap()
    );
}

#[test]
fn the_check_finds_a_wrong_program_and_a_weight_that_is_stale() {
    let failures = tempfile::tempdir().unwrap();
    let check = || Check::sample().failures(failures.path());
    let device = checked(&device_with("a sum with many long rows"), check());
    let sums = Tensor::ones(&device, &[100, 1000], DType::F32)
        .and_then(|it| it.sum(&[1], false)?.to_vec::<f32>());
    assert!(sums.unwrap_err().to_string().contains("kernel program wrong"));

    let device = checked(&device_with("a large weight is packed once"), check());
    let [input, weight] =
        [[8, 1024], [1024, 1024]].map(|it| Tensor::ones(&device, &it, DType::F32).unwrap());
    input.matmul(&weight).unwrap();
    weight.mul_(2).unwrap();
    assert!(input.matmul(&weight).unwrap_err().to_string().contains("it is 1024"));
}
