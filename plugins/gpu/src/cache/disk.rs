//! Binaries on disk, shared by processes that take no lock.
//!
//! An entry is a checksum of its name and binary, and then the binary. It appears by a rename, so a
//! reader sees all of it or none. Its time of modification is that of its last use.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use super::digest;

/// A new format takes a new folder, so that releases can share a cache.
const FOLDER: &str = "kernels-v1";

pub(super) struct Disk {
    folder: PathBuf,
    capacity: u64,
    warning: Once,
}

impl Disk {
    pub(super) fn new(cache_folder: &Path, capacity: u64) -> Self {
        Self { folder: cache_folder.join(FOLDER), capacity, warning: Once::new() }
    }

    fn path(&self, name: u128) -> PathBuf {
        self.folder.join(format!("{name:032x}"))
    }

    /// The binary, unless it is missing or damaged.
    pub(super) fn read(&self, name: u128) -> Option<Vec<u8>> {
        let path = self.path(name);
        let entry = fs::read(&path).ok()?;
        let (checksum, binary) = entry.split_first_chunk()?;
        if u128::from_le_bytes(*checksum) != digest(&(name, binary)) {
            return None;
        }
        // A cache that cannot be written still serves.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(binary.to_vec())
    }

    /// A failure costs only time, so it is a warning.
    pub(super) fn write(&self, name: u128, binary: &[u8]) {
        if let Err(error) = self.store(name, binary).and_then(|()| self.trim()) {
            let folder = self.folder.display();
            self.warning.call_once(|| log::warn!("cannot keep kernels in {folder}: {error}"));
        }
    }

    fn store(&self, name: u128, binary: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        // The umask narrows these as for any file, so that users can share a cache.
        let ordinary = Permissions::from_mode(0o666);
        let mut file = tempfile::Builder::new().permissions(ordinary).tempfile_in(&self.folder)?;
        file.write_all(&digest(&(name, binary)).to_le_bytes())?;
        file.write_all(binary)?;
        file.persist(self.path(name))?;
        Ok(())
    }

    /// Keeps the most recently used entries that fit. Another process may be removing them too.
    fn trim(&self) -> io::Result<()> {
        let mut entries: Vec<_> = fs::read_dir(&self.folder)?
            .filter_map(|entry| {
                let entry = entry.ok()?;
                let metadata = entry.metadata().ok()?;
                Some((metadata.modified().ok()?, metadata.len(), entry.path()))
            })
            .collect();
        entries.sort_unstable();
        let mut total = 0;
        for (_, bytes, path) in entries.into_iter().rev() {
            total += bytes;
            if total > self.capacity {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_damaged_entry_is_missing_until_it_is_written_again() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::new(folder.path(), 1000);
        disk.write(1, b"binary");
        disk.write(2, b"binary");
        let intact = fs::read(disk.path(1)).unwrap();
        let flipped = [&intact[..21], b"x"].concat();
        let misplaced = fs::read(disk.path(2)).unwrap();
        for damaged in [&[][..], &intact[..9], &intact[..21], &flipped, &misplaced] {
            fs::write(disk.path(1), damaged).unwrap();
            assert_eq!(disk.read(1), None);
            disk.write(1, b"binary");
            assert_eq!(disk.read(1).unwrap(), b"binary");
        }
    }

    #[test]
    fn the_entry_that_was_used_longest_ago_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::new(folder.path(), 250);
        for name in [1, 2] {
            disk.write(name, &[0; 100]);
            let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(name as u64);
            File::open(disk.path(name)).unwrap().set_modified(long_ago).unwrap();
        }
        disk.read(1).unwrap();
        disk.write(3, &[0; 100]);
        assert_eq!([1, 2, 3].map(|name| disk.read(name).is_some()), [true, false, true]);
    }

    #[test]
    fn an_entry_has_ordinary_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::new(folder.path(), 1000);
        disk.write(1, b"binary");
        let plain = File::create(folder.path().join("plain")).unwrap().metadata().unwrap();
        assert_eq!(disk.path(1).metadata().unwrap().permissions(), plain.permissions());
    }

    #[test]
    fn a_folder_that_cannot_be_made_keeps_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let disk = Disk::new(file.path(), 1000);
        disk.write(1, b"binary");
        assert_eq!(disk.read(1), None);
    }
}
