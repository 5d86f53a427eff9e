//! The `conformance` command.

use std::path::Path;
use std::process::Command;

use opdock_conformance::{Certificate, Level};
use serde_json::json;

use crate::plugin;

/// The exit code, and all that it printed.
pub(crate) fn conformance(folder: &Path, arguments: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_conformance"));
    let output = command.current_dir(folder).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn it_certifies_a_plugin_and_writes_its_reports() {
    let (folder, path) = (tempfile::tempdir().unwrap(), plugin("kernels"));
    let reports = ["--report", "c.json", "--junit", "c.xml", "--html", "c.html"];
    let (code, text) = conformance(
        folder.path(),
        &[&[path.to_str().unwrap(), "--every", "7", "--seed", "3"], &reports[..]].concat(),
    );
    assert_eq!(code, 0, "{text}");

    let certificate = Certificate::read(folder.path().join("c.json")).unwrap();
    assert_eq!((certificate.level, certificate.seed, certificate.every), (None::<Level>, 3, 7));
    assert_eq!(certificate.subject.sha256.map(|hash| hash.len()), Some(64));
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(read("c.xml").matches("<testcase ").count(), certificate.claims.len());
    assert!(text.contains("certifies nothing") && text.contains("largest call"), "{text}");
    let (page, date) = (read("c.html"), certificate.date.unwrap());
    assert!(page.contains("_fused_adamw_") && page.contains(&date) && date.len() == 10);
}

#[test]
fn the_oracle_allows_all_that_the_reference_does() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = ["--device", "reference", "--filter", "/(f32|f64)", "--every", "23"];
    let (code, text) = conformance(folder.path(), &arguments);
    assert_eq!(code, 0, "{text}");
}

#[test]
fn it_exits_2_if_it_cannot_run() {
    let (folder, minimal) = (tempfile::tempdir().unwrap(), plugin("minimal"));
    let minimal = minimal.to_str().unwrap();
    let write = |name, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    write("empty.so", String::new());
    write("newer.json", json!({"version": 2}).to_string());
    let program = json!({"inputs": [["tensor", "f32"]], "scalars": 0, "instructions": [["input", "f32", [], 0]], "outputs": [[0, "f32", null]]});
    let view = json!({"storage": 0, "offset": 0, "shape": [1], "strides": [1]});
    let groups = json!([{"shape": [999], "reduced": 0, "operands": [view, view], "scalars": []}]);
    write(
        "misfit.json",
        json!({"storages": [{"dtype": "u8", "data": [1]}], "program": program, "groups": groups})
            .to_string(),
    );
    let mut rowless = program;
    rowless["inputs"][0][0] = "row".into();
    write("rowless.json", json!({"program": rowless, "groups": groups}).to_string());
    let refusals: [(&[&str], &str); _] = [
        (&["missing.so"], "missing.so"),
        (&["empty.so"], "empty"),
        (&[minimal, "--device", "minimal:1"], "minimal:1"),
        (&[minimal, "--device", "cpu"], "\"minimal\""),
        (&[minimal, "--filter", "add"], "filter"),
        (&["--filter", "("], "regex"),
        (&["--report", "nowhere/c.json"], "nowhere/c.json"),
        (&["--replay", "newer.json"], "version 2"),
        (&["--replay", "misfit.json"], "does not fit"),
        (&["--replay", "rowless.json"], "no reduce instruction"),
    ];
    for (arguments, cause) in refusals {
        let (code, text) = conformance(folder.path(), arguments);
        assert!(code == 2 && text.contains(cause), "{arguments:?}: {code} {text}");
    }
}
