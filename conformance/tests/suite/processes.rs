//! The command's child processes, and what it keeps when its surroundings fail.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use opdock_conformance::Certificate;
use tempfile::TempDir;

use crate::command::conformance;

const PROGRAM: &str = env!("CARGO_BIN_EXE_conformance");
const QUICK: [&str; 3] = ["driver.so", "--filter", "memory"];

/// A folder with `unruly.c` built as `driver.so`. The driver's helpers end when it is dropped.
fn unruly(then: &str) -> TempDir {
    let (folder, root) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "driver.so", &format!("-DTHEN={then}"), "-I"]);
    cc.args([root.join("../plugin-api/include"), root.join("tests/suite/unruly.c")]);
    assert!(cc.current_dir(&folder).status().unwrap().success());
    fs::write(folder.path().join("running"), "").unwrap();
    folder
}

fn command(folder: &TempDir) -> Command {
    let mut command = Command::new(PROGRAM);
    command.current_dir(folder);
    command
}

#[test]
fn a_helper_hides_neither_a_clean_exit_nor_a_crash() {
    for (then, expected, words) in [("getchar()", 0, "passed"), ("_exit(9)", 2, "crashed")] {
        let arguments = [&QUICK[..], &["--timeout", "20"]].concat();
        let (code, text) = conformance(unruly(then).path(), &arguments);
        assert!(code == expected && text.contains(words), "{code} {text}");
    }
}

#[test]
fn no_value_of_its_variable_makes_a_child_a_parent() {
    let folder = unruly("");
    for value in ["", "18446744073709551615000"] {
        let mut child = command(&folder);
        // In this process, so that a child that did take itself for a parent would start no other.
        child.args(QUICK).arg("--in-process").env("OPDOCK_CONFORMANCE_CHILD", value);
        let output = child.stdout(Stdio::null()).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains("no suite's child"));
    }
}

#[test]
fn a_hung_child_ends_with_its_parent_whatever_the_timeout() {
    let folder = unruly("sleep(60)");
    let mut parent = command(&folder);
    parent.args(QUICK).args(["--timeout", "100000"]).stderr(Stdio::piped());
    let mut parent = parent.spawn().unwrap();
    let pid = BufReader::new(parent.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    // A process that has ended has no program, even before it is reaped.
    let is_running = || fs::read_link(format!("/proc/{pid}/exe")).is_ok();
    assert!(is_running());
    parent.kill().unwrap();
    parent.wait().unwrap();
    let start = Instant::now();
    while is_running() {
        assert!(start.elapsed() < Duration::from_secs(20), "the child outlived its parent");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_failure_is_reported_from_any_path_and_without_its_folder() {
    let (folder, name) = (unruly(""), OsStr::from_bytes(b"caf\xe9.so"));
    // The same driver, with a `mul` that does nothing.
    let source = include_str!("../../../examples/c/driver.c");
    let idle = "static OpdockStatus mul(const OpdockKernelOperands *operands, OpdockCall *call) {";
    fs::write(folder.path().join("idle.c"), source.replace(idle, &format!("{idle} return 0;")))
        .unwrap();
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../plugin-api/include");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", include, "idle.c", "-o"]).arg(name).current_dir(&folder);
    assert!(cc.status().unwrap().success());

    for (failures, words) in
        [("saved", r"$'caf\xe9.so' --replay"), ("idle.c/saved", "cannot write")]
    {
        let mut run = command(&folder);
        run.arg(name).args(["--filter", "mul", "--fail-fast", "--report", "c.json"]);
        let output = run.args(["--failures", failures]).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.code() == Some(1) && text.contains(words), "{text}");
        assert_eq!(Certificate::read(folder.path().join("c.json")).unwrap().level, None);
        fs::remove_file(folder.path().join("c.json")).unwrap();
    }
}

#[test]
fn a_report_that_cannot_be_written_costs_neither_the_old_one_nor_the_others() {
    let folder = unruly("");
    fs::write(folder.path().join("c.json"), "old").unwrap();
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 0; exec \"$@\"", "sh", PROGRAM]).args(QUICK);
    limited.args(["--report", "c.json", "--junit", "/dev/stdout"]).current_dir(&folder);
    let output = limited.output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write c.json"));
    assert!(String::from_utf8_lossy(&output.stdout).contains("<testcase "));
    assert_eq!(fs::read_to_string(folder.path().join("c.json")).unwrap(), "old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, code) in
        [(&["--filter", "memory", "--device", "reference"][..], 0), (&["absent.so"], 2)]
    {
        let (_, closed) = std::io::pipe().unwrap();
        let mut run = command(&folder);
        run.args(arguments).stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(run.status().unwrap().code(), Some(code));
    }
}
