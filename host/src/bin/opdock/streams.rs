//! Keeps the command's input and output apart from those of drivers and their helper processes.

use std::fs::File;
use std::io::{self, BufReader, LineWriter};
use std::os::fd::AsFd;

/// The command's standard output, which [`divert_output`] does not affect.
pub(crate) type Output = LineWriter<File>;

pub(crate) fn output() -> io::Result<Output> {
    Ok(LineWriter::new(io::stdout().as_fd().try_clone_to_owned()?.into()))
}

/// Sends whatever a driver prints to standard error. It lasts, since C flushes its buffer at exit.
pub(crate) fn divert_output() -> io::Result<()> {
    Ok(rustix::stdio::dup2_stdout(io::stderr())?)
}

/// The command's standard input. A driver then finds its own empty.
pub(crate) fn take_input() -> io::Result<BufReader<File>> {
    let input = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(BufReader::new(input.into()))
}
