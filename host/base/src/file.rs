//! Writes a file whole or not at all.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Gives the file at `path` these contents, or leaves it as it was. See [`Destination`].
pub fn replace_file(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
    Destination::open(path)?.write(contents)
}

/// Where output will go, found ahead of the work so that a mistyped path costs none.
///
/// A symbolic link stays, and the file that it leads to is replaced. That keeps its permissions,
/// and a new file gets those that the umask leaves.
pub enum Destination {
    /// A regular file, present or not, by a path without links.
    File(PathBuf),
    /// A pipe, a device, or a descriptor such as `/dev/stdout`, which can only be added to.
    Stream(File),
}

impl Destination {
    /// Checks that `path` can be written, and changes nothing.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        // This also refuses a folder, a read-only file and a cycle of links.
        let present = match File::options().append(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        match (present, follow_links(path)?) {
            (Some(file), None) => Ok(Self::Stream(file)),
            (Some(file), _) if !file.metadata()?.is_file() => Ok(Self::Stream(file)),
            (_, Some(path)) => {
                tempfile::tempfile_in(path.with_file_name("")).map(|_| Self::File(path))
            }
            (None, None) => Err(ErrorKind::NotFound.into()),
        }
    }

    pub fn write(self, contents: impl AsRef<[u8]>) -> io::Result<()> {
        self.write_with(|file| file.write_all(contents.as_ref()))
    }

    /// For contents that are made piece by piece. If `write` fails, a file stays as it was.
    pub fn write_with(
        self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = match self {
            Self::Stream(mut stream) => return write(&mut stream),
            Self::File(path) => path,
        };
        let draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.with_file_name(""))?;
        let mut file = draft.as_file();
        if let Ok(old) = path.metadata() {
            file.set_permissions(old.permissions())?;
        }
        write(&mut file)?;
        // Some file systems report a full disk only now.
        file.sync_all()?;
        Ok(draft.persist(path).map(drop)?)
    }
}

/// The name that `path` leads to, which need not exist. `None` for a process's open descriptor.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let path = std::path::absolute(path)?;
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(ErrorKind::IsADirectory.into());
    }
    let folder = path.with_file_name("").canonicalize()?;
    if folder.starts_with("/proc") {
        return Ok(None);
    }
    match path.read_link() {
        Ok(target) => follow_links(&folder.join(target)),
        Err(_) => Ok(Some(folder.join(path.file_name().ok_or(ErrorKind::IsADirectory)?))),
    }
}
