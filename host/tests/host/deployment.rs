//! A plugin folder, with its certificates, as an application's customer sets it up.

use std::fs;
use std::path::Path;

use opdock::certificate::{Certificate, Claim, MEMORY, Subject};
use opdock::{Certificates, DType, Route, Runtime, Tensor};
use tempfile::TempDir;

use crate::support::{example, floats};

fn folder_of(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        fs::copy(example(name), folder.path().join(format!("lib{name}.so"))).unwrap();
    }
    folder
}

/// One by which all that an example driver claims has passed, but for one kernel.
fn certificate(driver: &str, failed: &str) -> Certificate {
    let device = crate::support::device(driver);
    let mut certificate = Certificate::new(Subject::of(&device).unwrap());
    let kernels = device.kernels().map(|it| &*it.name).chain(["program"]);
    let claims = kernels.flat_map(|name| DType::ALL.iter().map(move |it| (name, Some(it.name()))));
    for (kernel, dtype) in claims.chain([(MEMORY, None)]) {
        let claim = certificate.claims.push_mut(Claim::default());
        (claim.kernel, claim.dtype) = (kernel.into(), dtype.map(Into::into));
        (claim.passed, claim.failed) = (1, (kernel == failed).into());
    }
    (certificate.whole, certificate.every) = (true, 1);
    certificate
}

fn write(folder: &TempDir, name: &str, certificate: &Certificate) {
    fs::write(folder.path().join(name), serde_json::to_string(certificate).unwrap()).unwrap();
}

fn reasons(policy: Certificates, folder: &Path) -> String {
    let runtime = Runtime::builder().certificates(policy).build();
    runtime.best_device_of(&runtime.load_folder(folder).unwrap()).unwrap_err().to_string()
}

#[test]
fn a_certificate_beside_a_plugin_holds_however_it_is_loaded() {
    let (folder, elsewhere) = (folder_of(&["kernels"]), folder_of(&[]));
    let (file, link) = (folder.path().join("libkernels.so"), elsewhere.path().join("libother.so"));
    std::os::unix::fs::symlink(&file, &link).unwrap();
    write(&folder, "libkernels.chip.certificate.json", &certificate("kernels", "exp"));
    let mut foreign = certificate("kernels", "sqrt");
    foreign.subject.description = "another chip".into();
    write(&folder, "libkernels.other.certificate.json", &foreign);

    let routes = |policy, load: &dyn Fn(&Runtime)| {
        let runtime = Runtime::builder().certificates(policy).build();
        load(&runtime);
        let x = floats(&runtime.device("kernels").unwrap(), &[1.0]);
        [Route::of(|| x.exp().unwrap()).1, Route::of(|| x.sqrt().unwrap()).1]
    };
    for policy in [Certificates::Honour, Certificates::Require] {
        let held = [Route::Host, Route::Native];
        assert_eq!(routes(policy, &|it| _ = it.load(&file)), held);
        assert_eq!(routes(policy, &|it| _ = it.load(&link)), held);
        assert_eq!(routes(policy, &|it| _ = it.load_folder(folder.path())), held);
    }
    assert_eq!(routes(Certificates::Ignore, &|it| _ = it.load(&file)), [Route::Native; 2]);
}

#[test]
fn a_kernel_must_pass_in_every_certificate_for_its_hardware_whatever_their_index() {
    let folder = folder_of(&["kernels"]);
    for (index, failed) in ["exp", "sqrt"].into_iter().enumerate() {
        let mut own = certificate("kernels", failed);
        own.subject.index = index;
        write(&folder, &format!("libkernels.{index}.certificate.json"), &own);
    }
    let runtime = Runtime::new();
    runtime.load_folder(folder.path()).unwrap();
    let x = floats(&runtime.device("kernels").unwrap(), &[1.0]);
    let routes =
        [Tensor::exp, Tensor::sqrt, Tensor::abs].map(|call| Route::of(|| call(&x).unwrap()).1);
    assert_eq!(routes, [Route::Host, Route::Host, Route::Native]);
}

#[test]
fn a_plugin_is_passed_over_if_its_certificate_is_missing_stale_or_damaged() {
    let (folder, name) = (folder_of(&["kernels"]), "libkernels.certificate.json");
    let has = |policy, cause: &str| {
        let text = reasons(policy, folder.path());
        assert!(
            text.contains("libkernels.so") && text.contains(name) && text.contains(cause),
            "{text}"
        );
    };
    has(Certificates::Require, "required");
    write(&folder, name, &certificate("core", ""));
    has(Certificates::Honour, "SHA-256");
    let mut second_card = certificate("kernels", "");
    (second_card.subject.index, second_card.subject.runtime_version) = (1, "9.9".into());
    write(&folder, name, &second_card);
    has(Certificates::Honour, "9.9");
    fs::write(folder.path().join(name), "{").unwrap();
    has(Certificates::Honour, "damaged");
}

#[test]
fn the_best_device_follows_the_documented_order_and_says_why() {
    let folder = folder_of(&["minimal", "kernels", "core"]);
    fs::write(folder.path().join("libbroken.so"), "").unwrap();
    let choices = || {
        let runtime = Runtime::new();
        let plugins = runtime.load_folder(folder.path()).unwrap();
        [runtime.best_device_of(&plugins), runtime.best_device()].map(|it| it.unwrap().to_string())
    };
    let [own, overall] = choices();
    assert!(own.starts_with("core:0") && own.contains("libbroken.so"), "{own}");
    assert!(own.contains("not kernels:0: it leaves programs or matrix products"), "{own}");
    assert!(
        overall.starts_with("cpu:0") && overall.contains("not core:0: it has no certificate"),
        "{overall}"
    );

    write(&folder, "libcore.certificate.json", &certificate("core", "core::matmul"));
    let [own, _] = choices();
    assert!(
        own.starts_with("kernels:0") && own.contains("not minimal:0: it has 0 named kernels"),
        "{own}"
    );
}
