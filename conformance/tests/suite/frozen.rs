//! Drivers that were written against released headers, which every later host must serve.
//!
//! Each folder in `tests/frozen` is one version of the ABI. Its files never change.

use std::path::Path;
use std::process::Command;

use opdock::{Route, Runtime, Tensor, foreach};

#[test]
fn a_driver_of_each_released_abi_loads_runs_and_is_certified() {
    let (built, frozen) = (tempfile::tempdir().unwrap(), Path::new("tests/frozen"));
    let versions: Vec<_> = frozen.read_dir().unwrap().map(Result::unwrap).collect();
    for released in ["1.0", "1.1"] {
        assert!(versions.iter().any(|version| version.file_name() == released));
    }
    for version in versions {
        let plugin = built.path().join(version.file_name()).with_added_extension("so");
        let mut compiler = Command::new("cc");
        compiler.args(["-std=c99", "-O1", "-shared", "-fPIC", "-o"]).arg(&plugin);
        assert!(compiler.arg(version.path().join("driver.c")).status().unwrap().success());

        let runtime = Runtime::new();
        let device = runtime.device(runtime.load(&plugin).unwrap().name()).unwrap();
        let x = Tensor::from_slice(&device, &[1.0_f32, -2.0], &[2]).unwrap();
        assert_eq!(Route::of(|| x.mul_(3).unwrap()).1, Route::Native);
        foreach::abs_(std::slice::from_ref(&x)).unwrap();
        assert_eq!(x.to_vec::<f32>().unwrap(), [3.0, 6.0]);

        let (code, text) = crate::command::conformance(built.path(), &[plugin.to_str().unwrap()]);
        assert!(code == 0 && text.contains("partial"), "{text}");
    }
}
