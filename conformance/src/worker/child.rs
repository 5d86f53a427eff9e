//! The child process: this same program, whose standard input is a socket to its parent.
//!
//! The parent sends `Some` request, or `None` to close the device. So the end of the socket tells a
//! child that its parent is gone. It tells a parent nothing, since a helper process of the driver's
//! may hold the child's end open: the parent watches the process itself.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use opdock_plugin::Table;
use rmp_serde::decode;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};
use serde::Serialize;

use super::{Access, Reply, Request, answer};

/// Set in a child. Its value is never read, so none can make a child take itself for a parent.
const CHILD: &str = "OPDOCK_CONFORMANCE_CHILD";

const TUNABLES: &str = "GLIBC_TUNABLES";
/// Huge pages, and a heap that is kept between cases. Else a quarter of a large case's time goes
/// into page faults.
const FEWER_FAULTS: &str = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456";

pub(super) struct Child {
    process: process::Child,
    socket: BufReader<UnixStream>,
}

/// The test that the calling thread runs: libtest names each thread after its test.
pub(crate) fn test_name() -> Option<String> {
    thread::current().name().filter(|&name| name != "main").map(str::to_owned)
}

fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut writer = BufWriter::new(socket);
    rmp_serde::encode::write_named(&mut writer, message).map_err(io::Error::other)?;
    writer.flush()
}

fn timed_out(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

impl Child {
    pub(super) fn spawn(access: &Access) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let watched = ours.try_clone()?;
        let process = Command::new(std::env::current_exe()?)
            .args(&access.arguments)
            .env(CHILD, "1")
            .env(TUNABLES, std::env::var_os(TUNABLES).unwrap_or(FEWER_FAULTS.into()))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        let pid = Pid::from_child(&process);
        let child = Self { process, socket: BufReader::new(ours) };
        thread::Builder::new().spawn(move || {
            // `NOWAIT` leaves the exit status for `end`.
            let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            _ = retry_on_intr(|| waitid(WaitId::Pid(pid), exited));
            _ = watched.shutdown(Shutdown::Both);
        })?;
        Ok(child)
    }

    pub(super) fn ask(&mut self, request: &Request<'_>, timeout: Duration) -> Reply {
        self.tell(Some(request), timeout);
        rmp_serde::from_read(&mut self.socket).unwrap_or_else(|error| {
            use decode::Error::{InvalidDataRead, InvalidMarkerRead};
            let hung =
                matches!(&error, InvalidMarkerRead(io) | InvalidDataRead(io) if timed_out(io));
            let reason = self.end(hung, timeout);
            Reply::Lost {
                reason: reason.unwrap_or_else(|| "the driver ended the process".into()),
                hung,
            }
        })
    }

    /// Lets the child close its device and exit, and says what went wrong in that.
    pub(super) fn close(mut self, timeout: Duration) -> Option<String> {
        self.tell(None, timeout);
        let hung = self.socket.read(&mut [0]).is_err_and(|error| timed_out(&error));
        self.end(hung, timeout)
    }

    /// Sends a message, and limits the wait for its answer. If the child is gone, reading says so.
    fn tell(&self, message: Option<&Request<'_>>, timeout: Duration) {
        let socket = self.socket.get_ref();
        _ = (socket.set_read_timeout(Some(timeout)))
            .and_then(|()| socket.set_write_timeout(Some(timeout)))
            .and_then(|()| send(socket, &message));
    }

    /// Waits for the process, and says how it ended unless that was well.
    fn end(&mut self, hung: bool, timeout: Duration) -> Option<String> {
        if hung {
            return Some(format!("the driver hung: there was no answer in {timeout:?}"));
        }
        _ = self.socket.get_ref().shutdown(Shutdown::Both);
        match self.process.wait() {
            Ok(status) => (!status.success()).then(|| format!("the driver crashed ({status})")),
            Err(error) => Some(error.to_string()),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// In a child, answers the parent and exits, or fails. In any other process, returns.
pub(crate) fn serve_if_child(table: Option<&Table>) -> anyhow::Result<()> {
    if std::env::var_os(CHILD).is_none() {
        return Ok(());
    }
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr().with_context(|| format!("{CHILD} is set, but this is no suite's child"))?;
    // A driver or its helper that reads standard input must not take the requests.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;

    let (mut reader, (requests, received)) = (BufReader::new(socket.try_clone()?), mpsc::channel());
    thread::spawn(move || {
        while let Ok(message) = rmp_serde::from_read::<_, Option<Request<'_>>>(&mut reader) {
            _ = requests.send(message);
        }
        // The parent is gone. `exit` would run the handlers of a driver that may be hung.
        _ = kill_process(getpid(), Signal::KILL);
    });
    let mut session = None;
    while let Ok(Some(request)) = received.recv() {
        send(&socket, &answer(&mut session, table, &request))?;
    }
    drop(session);
    process::exit(0)
}
