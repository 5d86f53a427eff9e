//! What GPUs' drivers answer and PoCL does not, from `quirks.c`.

use std::process::Command;

use opdock::{Device, Error, Result, Runtime, Tensor};

fn sum_of_ones(device: &Device) -> Result<Vec<f32>> {
    Tensor::from_slice(device, &[1.0_f32; 3000], &[1, 3000])?
        .cumsum(1)?
        .narrow(1, 2999, 1)?
        .to_vec()
}

fn meet(quirk: &str) {
    let runtime = Runtime::new();
    runtime.set_strict(true);
    runtime.register(&opdock_opencl::DRIVER).unwrap();
    let device = runtime.device("opencl").unwrap();
    // The last variant has a GPU's blocks.
    opdock::internal::testing::choose_variant(&device, "core::scan", 1);
    let outcome = sum_of_ones(&device).and_then(|sum| device.synchronize().map(|()| sum));
    match quirk {
        "illegal address" => {
            assert!(matches!(outcome, Err(Error::DeviceLost { .. })), "{outcome:?}")
        }
        "lazy allocation" => {
            assert!(matches!(outcome, Err(Error::OutOfMemory { .. })), "{outcome:?}")
        }
        _ => assert_eq!(outcome.unwrap(), [3000.0]),
    }
}

#[test]
#[ignore = "needs OpenCL and a C compiler"]
fn none_aborts_and_each_has_its_meaning() {
    if let Ok(quirk) = std::env::var("QUIRK") {
        return meet(&quirk);
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libquirks.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/quirks.c");
    let options = ["-shared", "-fPIC", source, "-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-o"];
    assert!(Command::new("cc").args(options).arg(&library).status().unwrap().success());
    for quirk in ["illegal address", "lazy allocation", "release", "small blocks"] {
        let mut process = Command::new(std::env::current_exe().unwrap());
        let output =
            process.arg("--ignored").env("QUIRK", quirk).env("LD_PRELOAD", &library).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{quirk}: {output:?}");
    }
}
