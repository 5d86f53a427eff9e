//! Files are replaced whole, and links, permissions and descriptors are respected.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use opdock_base::{Destination, replace_file};
use tempfile::tempdir;

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[test]
fn a_reader_of_the_old_file_still_gets_all_of_it() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("file");
    replace_file(&path, "old").unwrap();
    let reader = File::open(&path).unwrap();
    replace_file(&path, "newer").unwrap();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
    assert_eq!(fs::read_to_string(&path).unwrap(), "newer");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_new_file_has_ordinary_permissions_and_an_old_one_keeps_its_own() {
    let folder = tempdir().unwrap();
    let [path, plain] = ["file", "plain"].map(|name| folder.path().join(name));
    fs::write(&plain, "").unwrap();
    replace_file(&path, "").unwrap();
    assert_eq!(mode(&path), mode(&plain));
    fs::set_permissions(&path, Permissions::from_mode(0o606)).unwrap();
    replace_file(&path, "").unwrap();
    assert_eq!(mode(&path), 0o606);
}

#[test]
fn a_link_stays_whether_or_not_its_file_exists() {
    let folder = tempdir().unwrap();
    let link = folder.path().join("link");
    symlink("file", &link).unwrap();
    for contents in ["first", "second"] {
        replace_file(&link, contents).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), contents);
    }
}

#[test]
fn a_descriptor_is_added_to() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(b"summary, ").unwrap();
    replace_file(format!("/dev/fd/{}", file.as_raw_fd()), "report").unwrap();
    assert_eq!(fs::read_to_string(file.path()).unwrap(), "summary, report");

    let ((mut reader, writer), mut piped) = (std::io::pipe().unwrap(), [0; 6]);
    replace_file(format!("/dev/fd/{}", writer.as_raw_fd()), "report").unwrap();
    reader.read_exact(&mut piped).unwrap();
    assert_eq!(&piped, b"report");
}

#[test]
fn opening_refuses_what_cannot_be_written_and_creates_nothing() {
    let folder = tempdir().unwrap();
    symlink("cycle", folder.path().join("cycle")).unwrap();
    for name in ["absent/file", "absent/", "cycle", "."] {
        assert!(Destination::open(folder.path().join(name)).is_err(), "{name}");
    }
    Destination::open(folder.path().join("file")).unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
