//! `opdock new`. The project carries its own copy of the SDK, so it needs no registry for that.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use opdock_plugin::abi;

use crate::streams::Output;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Language {
    Rust,
    C,
}

/// The host's own device, and the names whose packages would be the SDK's.
const RESERVED: [&str; 3] = ["reference", "plugin", "abi"];

type Files = Vec<(PathBuf, Vec<u8>)>;

pub(crate) fn create(folder: &Path, language: Language, out: &mut Output) -> Result<()> {
    let name = folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let well_formed = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    ensure!(well_formed, "the name {name:?} must be an ASCII letter, then letters, digits, _ or -");
    ensure!(!RESERVED.contains(&name), "the name {name:?} is reserved");

    let library = format!("libopdock_{}.so", name.replace('-', "_"));
    let (files, build, built) = match language {
        Language::Rust => {
            (rust_project(name), "cargo build --release", format!("target/release/{library}"))
        }
        Language::C => (c_project(name, &library), "make", library),
    };
    write(folder, files).with_context(|| format!("cannot create {}", folder.display()))?;
    writeln!(out, "Created the driver {name}. To build and certify it:\n")?;
    writeln!(out, "    cd {}\n    {build}\n    conformance {built}", folder.display())?;
    Ok(())
}

/// Creates the folder with all its files, or not at all.
fn write(folder: &Path, files: Files) -> io::Result<()> {
    let draft = tempfile::tempdir_in(std::path::absolute(folder)?.with_file_name(""))?;
    for (path, content) in files {
        let path = draft.path().join(path);
        fs::create_dir_all(path.with_file_name(""))?;
        opdock_base::replace_file(path, content)?;
    }
    // This refuses a folder that exists, so nothing is ever overwritten.
    fs::create_dir(folder)?;
    fs::rename(draft.path(), folder)
}

fn file(path: &str, content: impl Into<Vec<u8>>) -> (PathBuf, Vec<u8>) {
    (path.into(), content.into())
}

fn c_project(name: &str, library: &str) -> Files {
    vec![
        file(
            "driver.c",
            include_str!("templates/driver.c")
                .replace("\"c99\"", &format!("{name:?}"))
                .replace("libopdock_c99.so", library),
        ),
        file("opdock.h", opdock_plugin::C_HEADER),
        file("Makefile", include_str!("templates/Makefile").replace("LIBRARY_NAME", library)),
        file(".gitignore", "*.so\n"),
    ]
}

fn rust_project(name: &str) -> Files {
    let abi_version = abi::ABI_VERSION.to_string_lossy();
    let abi_stable = "abi_stable = { version = \"=0.11.3\", default-features = false }";
    let plugin_needs = "log = \"0.4\"\nopdock-abi = { path = \"../abi\" }";
    let mut files = vec![
        file("Cargo.toml", include_str!("templates/driver.toml").replace("DRIVER_NAME", name)),
        file("src/lib.rs", include_str!("templates/lib.rs").replace("DRIVER_NAME", name)),
        file(".gitignore", "/target\n"),
        file("sdk/abi/Cargo.toml", sdk_manifest("abi", &abi_version, abi_stable)),
        file(
            "sdk/plugin/Cargo.toml",
            sdk_manifest("plugin", env!("CARGO_PKG_VERSION"), plugin_needs),
        ),
        file("sdk/plugin/include/opdock.h", opdock_plugin::C_HEADER),
    ];
    copy_sources(&abi::SOURCES, Path::new("sdk/abi/src"), &mut files);
    copy_sources(&opdock_plugin::SOURCES, Path::new("sdk/plugin/src"), &mut files);
    files
}

fn sdk_manifest(name: &str, version: &str, dependencies: &str) -> String {
    format!(
        "[package]\nname = \"opdock-{name}\"\nversion = \"{version}\"\nedition = \"2024\"\n\
         license = \"MIT OR Apache-2.0\"\n\n[features]\nsources = []\n\n[dependencies]\n{dependencies}\n"
    )
}

fn copy_sources(sources: &include_dir::Dir<'_>, target: &Path, files: &mut Files) {
    files.extend(
        sources.files().map(|source| (target.join(source.path()), source.contents().to_vec())),
    );
    sources.dirs().for_each(|folder| copy_sources(folder, target, files));
}
