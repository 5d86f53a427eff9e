//! What `opdock` keeps apart and keeps whole: its replies, its exit code and its files.

use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Output};

use opdock::Runtime;
use serde_json::Value as Json;
use tempfile::tempdir;

use crate::command::{FILL, opdock};
use crate::loading::probe;
use crate::support::example;

fn given(command: &mut Command, input: &str) -> Output {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes()).and_then(|()| file.rewind()).unwrap();
    command.stdin(file).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

fn replies(input: &str) -> Vec<Json> {
    let output = given(&mut opdock(&["call"]), input);
    text(&output.stdout).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_driver_neither_writes_among_the_replies_nor_reads_the_calls() {
    let folder = tempdir().unwrap();
    let plugin = probe(folder.path(), "talks.so", &["EDIT=puts(\"ready\"), getchar()"]);
    for arguments in [&["call", "--device", "cpu"][..], &["devices", "--json"]] {
        let output = given(opdock(arguments).arg("--plugin").arg(&plugin), FILL);
        let reply: Json = serde_json::from_slice(&output.stdout).unwrap();
        assert!(reply["results"].is_array() || reply["devices"].is_array(), "{reply}");
        assert!(text(&output.stderr).contains("ready"));
    }
}

#[test]
fn an_unknown_key_is_named_unless_it_is_at_the_top_or_a_saved_cases() {
    let edits = [
        ("\"offset\"", "\"ofset\"", "ofset"),
        ("\"data\"", "\"shap\": [], \"data\"", "shap"),
        ("7}", "{\"float\": 7, \"dtyp\": 1}}", "dtyp"),
    ];
    for (from, to, key) in edits {
        let reply = &replies(&FILL.replace(from, to))[0];
        assert!(reply["error"].as_str().unwrap().contains(key), "{reply}");
    }
    let saved = FILL.replace("\"data\"", "\"gap\": {\"at\": 1, \"length\": 9}, \"data\"");
    assert_eq!(replies(&saved), replies(FILL));
}

#[test]
fn a_call_on_several_lines_is_refused_once_and_hides_no_other() {
    let pretty = format!("{:#}", serde_json::from_str::<Json>(FILL).unwrap());
    let replies = replies(&format!("{pretty}\n{pretty}\n  bad\n{{\"op\":\n  {FILL}\n"));
    let says = |reply: &Json| reply["error"].as_str().map(|error| error.contains("one line"));
    let expected = [Some(true), Some(true), Some(false), Some(true), None];
    assert_eq!(Vec::from_iter(replies.iter().map(says)), expected);
}

#[test]
fn a_folder_gives_each_library_once_and_must_give_one() {
    let folder = tempdir().unwrap();
    for name in ["libcut.so", "libx.so.debug", "notes.1"] {
        fs::write(folder.path().join(name), "").unwrap();
    }
    let output = given(opdock(&["call", "--plugin"]).arg(folder.path()), FILL);
    assert!(!output.status.success() && text(&output.stderr).contains("no usable plugin"));

    probe(folder.path(), "libx.so.1.20", &[]);
    symlink("libx.so.1.20", folder.path().join("libx.so.1")).unwrap();
    let runtime = Runtime::new();
    assert_eq!((runtime.load_folder(&folder).unwrap().len(), runtime.skipped().len()), (1, 1));
}

#[test]
fn a_failed_start_leaves_the_profile_as_it_was() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("profile.json");
    let fail = || {
        let mut command = opdock(&["call", "--plugin", "absent.so"]);
        assert!(!given(command.env("OPDOCK_PROFILE", &file), FILL).status.success());
    };
    fail();
    assert!(!file.exists());
    fs::write(&file, "old").unwrap();
    fail();
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");
}

#[test]
fn a_profile_can_go_to_standard_output() {
    let output = given(opdock(&["call"]).env("OPDOCK_PROFILE", "/dev/stdout"), FILL);
    assert!(text(&output.stdout).lines().nth(1).unwrap().contains("traceEvents"));
}

#[test]
fn an_unknown_name_in_a_tuning_gets_a_warning() {
    let cache = tempdir().unwrap();
    let run = |command| {
        let mut command = opdock(&[command, "--plugin"]);
        given(
            command
                .arg(example("minimal"))
                .env("OPDOCK_CACHE", cache.path())
                .env_remove("RUST_LOG"),
            "",
        )
    };
    assert!(run("tune").status.success());
    let file = cache.path().join("tuning/minimal-0.json");
    let choice = r#"[{"kernel": "matmull", "from_elements": 0, "variant": "a", "speedup": 2}]"#;
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("[]", choice)).unwrap();
    let output = run("call");
    assert!(output.status.success() && text(&output.stderr).contains("matmull"));
}

#[test]
fn a_new_project_is_whole_and_ordinary_or_absent() {
    let folder = tempdir().unwrap();
    let new = |setup: &str| {
        let script = format!("{setup}; exec \"$0\" new acme --lang c");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_opdock")]).current_dir(&folder);
        shell.output().unwrap().status.code()
    };
    assert_eq!(new("trap '' XFSZ; ulimit -f 20"), Some(1));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    assert_eq!(new("umask 027"), Some(0));
    let mode = |name| folder.path().join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["acme", "acme/driver.c"].map(mode), [0o750, 0o640]);
}

#[test]
fn a_closed_pipe_is_no_panic() {
    let folder = tempdir().unwrap();
    let commands: [(&[&str], i32); 3] =
        [(&["new", "acme", "--lang", "c"], 0), (&["devices"], 0), (&["explain", "absent"], 1)];
    for (arguments, code) in commands {
        let (_, closed) = std::io::pipe().unwrap();
        let mut command = opdock(arguments);
        command.current_dir(&folder).stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(command.status().unwrap().code(), Some(code), "{arguments:?}");
    }
}
