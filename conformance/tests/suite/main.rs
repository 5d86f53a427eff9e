//! The suite as a vendor meets it: as a library, as a command, and through its certificate.

mod barrier;
mod certificate;
mod command;
mod constraints;
mod frozen;
mod library;
mod operators;
mod processes;

use std::path::PathBuf;

/// An example plugin, which cargo builds beside the test.
fn plugin(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("libopdock_{name}.so"))
}
