//! Certifies an opdock driver: every kernel, dtype and variant that it claims, and its memory.
//!
//! A driver's own `cargo test` does it in one line:
//!
//! ```no_run
//! # fn conforms(driver: &opdock_plugin::Table) {
//! # let DRIVER = *driver;
//! opdock_conformance::certify(&DRIVER);
//! # }
//! ```
//!
//! [`Suite`] has the options of the `conformance` command.
//!
//! To follow a case, read `generate`, the host's `check::oracle`, `worker`, the host's `check::judge`
//! and `shrink`, in that order.

mod assemble;
mod constraints;
mod count;
mod defined;
mod description;
mod device;
mod events;
mod generate;
mod memory;
mod mirrored;
mod observe;
mod opcodes;
mod pinned;
mod repeat;
mod report;
mod run;
mod saved;
mod score;
mod shrink;
mod suite;
mod trial;
mod worker;

use opdock::check::{case, judge, names, oracle};
use opdock_plugin::Table;

pub use opdock::certificate::{Certificate, Claim, Level};
pub use report::{Failure, Report};
pub use suite::{Error, Replay, Suite};

/// Runs the suite on a linked driver, from a test. See [`Suite`] for how it starts its children.
///
/// # Panics
/// With the report, if the driver is not certified or the suite cannot run.
#[track_caller]
pub fn certify(driver: &Table) -> Report {
    let beside_test = std::env::current_exe().unwrap_or_default().with_file_name(suite::FAILURES);
    let suite = Suite::linked(driver).failures(beside_test);
    let outcome = match std::env::var_os(suite::REPLAY) {
        Some(file) => suite.in_process().replay(file).map(|replay| panic!("replayed: {replay}")),
        None => suite.run(),
    };
    let report = outcome.unwrap_or_else(|error| panic!("the suite could not run: {error}"));
    assert!(report.passed(), "{report}");
    report
}
