//! Plugins, good and bad.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use opdock::{DType, Error, Runtime, Tensor};
use opdock_plugin::{DeviceInfo, Driver, Options, driver_table};
use tempfile::tempdir;

use crate::support::{example, floats, read, refused};

/// Builds a C plugin with the compiler that Rust links with.
fn compile(source: &str, target: PathBuf, macros: &[&str]) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut cc = Command::new("cc");
    cc.args(["-std=c99", "-shared", "-fPIC", "-I"]).arg(root.join("../plugin-api/include"));
    cc.args(macros.iter().map(|definition| format!("-D{definition}")));
    assert!(cc.arg(root.join(source)).arg("-o").arg(&target).status().unwrap().success());
    target
}

pub(crate) fn probe(folder: &Path, name: &str, macros: &[&str]) -> PathBuf {
    compile("tests/host/plugin.c", folder.join(name), macros)
}

fn reason(path: &Path) -> String {
    match Runtime::new().load(path) {
        Err(Error::Load { reason, .. }) => reason,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_file_that_is_no_plugin_is_refused_with_the_cause() {
    let folder = tempdir().unwrap();
    let whole = fs::read(example("minimal")).unwrap();
    let files: [(&[u8], &str); 5] = [
        (b"", "empty"),
        (b"not a library\n", "ELF"),
        (&whole[..40], "truncated"),
        (&whole[..200], "truncated"),
        (&whole[..20_000], "truncated"),
    ];
    for (index, (content, cause)) in files.into_iter().enumerate() {
        let path = folder.path().join(format!("{index}.so"));
        fs::write(&path, content).unwrap();
        assert!(reason(&path).contains(cause), "{}", reason(&path));
    }
    assert!(reason(&folder.path().join("missing.so")).contains("No such file"));
    assert!(reason(folder.path()).contains("not a file"));
}

#[test]
fn a_plugin_that_was_rebuilt_is_not_taken_for_its_old_code() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("libdriver.so");
    fs::copy(example("minimal"), &path).unwrap();
    for _ in 0..2 {
        assert_eq!(Runtime::new().load(&path).unwrap().name(), "minimal");
    }
    fs::remove_file(&path).unwrap();
    fs::copy(example("core"), &path).unwrap();
    assert!(reason(&path).contains("has changed since this process loaded it"));
}

#[test]
fn a_wrong_table_is_refused_with_the_cause() {
    let folder = tempdir().unwrap();
    let faults = [
        ("NO_ENTRY", "opdock_plugin"),
        ("EDIT=return NULL", "no table"),
        ("ABI=\"2.0.0\"", "ABI 2.0.0"),
        ("VERSION=\"one\"", "version"),
        ("NAME=\"a:b\"", "name"),
        ("NAME=\"reference\"", "host's own"),
        ("SIZE=0", "size"),
        ("SIZE=offsetof(OpdockPlugin, download)", "download"),
        ("EDIT=plugin->upload = NULL", "upload"),
        ("EDIT=plugin->list_kernels = (void *)unused", "run_kernel"),
        ("EDIT=plugin->list_operators = (void *)unused", "infer_outputs"),
        ("SCHEMA=\"probe::odd(Tensr x) -> Tensor\"", "Tensr x"),
        ("SCHEMA=\"aten::odd(Tensor x) -> Tensor\"", "reserved"),
    ];
    for (index, (fault, cause)) in faults.into_iter().enumerate() {
        let reason = reason(&probe(folder.path(), &format!("{index}.so"), &[fault]));
        assert!(reason.contains(cause), "{fault}: {reason}");
    }
}

#[test]
fn a_shape_rule_in_c_runs_with_no_device_open_and_is_held_to_its_schema() {
    let folder = tempdir().unwrap();
    let planned = |file: &str, results: &str| {
        let schema = format!("SCHEMA=\"probe::odd(Tensor x) -> {results}\"");
        let runtime = Runtime::new();
        runtime.load(probe(folder.path(), file, &[&schema])).unwrap();
        let meta = runtime.device("meta").unwrap();
        let x = Tensor::empty(&meta, &[0, 3], DType::I32).unwrap();
        meta.call("probe::odd", &[x.into()]).map(|results| format!("{results:?}"))
    };
    assert_eq!(planned("one.so", "Tensor").unwrap(), "[Tensor(bool [0, 3] on meta)]");
    assert_eq!(planned("list.so", "Tensor[]").unwrap(), "[List([Tensor(bool [0, 3] on meta)])]");
    refused(planned("two.so", "(Tensor, Tensor)"), &["probe::odd", "do not fit its schema"]);
}

#[test]
fn tables_of_older_and_newer_plugins_load() {
    let folder = tempdir().unwrap();
    // What lies past a short table's size must not be taken for slots.
    let shorter =
        ["SIZE=offsetof(OpdockPlugin, synchronize)", "EDIT=plugin->run_kernel = (void *)unused"];
    let longer = ["SIZE=sizeof table", "ABI=\"1.9.0\""];
    for (name, macros) in [("shorter.so", shorter), ("longer.so", longer)] {
        let runtime = Runtime::new();
        let plugin = runtime.load(probe(folder.path(), name, &macros)).unwrap();
        assert_eq!(plugin.devices().unwrap().len(), 1);
        assert!(runtime.device("probe").unwrap_err().to_string().contains("the card is unplugged"));
    }
}

#[test]
fn the_newer_of_two_versions_serves_the_name() {
    let folder = tempdir().unwrap();
    let old = probe(folder.path(), "old.so", &["VERSION=\"1.9.0\""]);
    let new = probe(folder.path(), "new.so", &["VERSION=\"1.10.0\""]);
    for order in [[&old, &new], [&new, &old]] {
        let runtime = Runtime::new();
        order.iter().for_each(|path| drop(runtime.load(path).unwrap()));
        let probes: Vec<_> =
            runtime.plugins().into_iter().filter(|plugin| plugin.name() == "probe").collect();
        assert_eq!(
            probes.iter().map(|plugin| plugin.version().to_string()).collect::<Vec<_>>(),
            ["1.10.0"]
        );
    }
}

#[test]
fn a_bad_file_in_a_folder_costs_only_itself() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("a.so"), "junk").unwrap();
    fs::write(folder.path().join("notes.txt"), "junk").unwrap();
    compile("../examples/c/driver.c", folder.path().join("b.so"), &[]);

    let runtime = Runtime::new();
    assert_eq!(runtime.load_folder(folder.path()).unwrap().len(), 1);
    assert!(matches!(&runtime.skipped()[..], [Error::Load { path, .. }] if path.ends_with("a.so")));
    let x = floats(&runtime.device("c99").unwrap(), &[2.0, 3.0]);
    assert_eq!(read(&x.mul(&x).unwrap().add(1).unwrap()), [5.0, 10.0]);
}

#[test]
fn an_unknown_device_is_refused_with_the_cause() {
    for (name, cause) in [("gpu", "cpu, reference"), ("cpu:7", "1 device"), ("cpu:x", "index")] {
        let error = Runtime::new().device(name).unwrap_err();
        assert!(
            matches!(&error, Error::NoDevice { reason, .. } if reason.contains(cause)),
            "{error}"
        );
    }
}

struct Panicking;

impl Driver for Panicking {
    type Buffer = ();

    fn devices() -> opdock_plugin::Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("opens"), DeviceInfo::new("does not")])
    }

    fn open(index: usize, _: &Options) -> opdock_plugin::Result<Self> {
        assert!(index == 0, "no second card");
        Ok(Self)
    }

    fn allocate(&self, _: usize) -> opdock_plugin::Result<()> {
        Ok(())
    }

    fn upload(&self, (): &(), _: usize, _: &[u8]) -> opdock_plugin::Result<()> {
        panic!("the bus is on fire")
    }

    fn download(&self, (): &(), _: usize, _: &mut [u8]) -> opdock_plugin::Result<()> {
        Ok(())
    }
}

#[test]
fn a_panic_in_a_plugin_is_an_error() {
    let runtime = Runtime::new();
    runtime.register(&driver_table!("panicking", Panicking)).unwrap();
    assert!(runtime.device("panicking:1").unwrap_err().to_string().contains("no second card"));
    let error = Tensor::ones(&runtime.device("panicking").unwrap(), &[2], DType::F32).unwrap_err();
    assert!(
        matches!(&error, Error::Driver { message, .. } if message.contains("on fire")),
        "{error}"
    );
}
