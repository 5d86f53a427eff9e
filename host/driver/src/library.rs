//! Opens a shared library, and checks the table that it exports.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::ffi::{CStr, c_char};
use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use object::read::elf::{FileHeader, ProgramHeader};
use opdock_plugin::Table;
use opdock_plugin::abi::layout::{RUST_LAYOUT, RustLayout};
use opdock_plugin::abi::{ABI_VERSION, ENTRY_SYMBOL, OpdockEntry, OpdockPlugin};
use parking_lot::Mutex;
use semver::Version;

use crate::services::SERVICES;

/// A table that has been checked.
pub(crate) struct Loaded {
    pub(crate) name: String,
    pub(crate) version: Version,
    pub(crate) abi_version: Version,
    pub(crate) path: Option<PathBuf>,
    /// Has every required slot, and each optional one's companions.
    pub(crate) table: OpdockPlugin,
}

/// The identity of the file that each path had when it was loaded.
static LOADED: Mutex<BTreeMap<PathBuf, Identity>> = Mutex::new(BTreeMap::new());

/// A file's device, inode and size, and when it was last written.
type Identity = ([u64; 3], [i64; 2]);

fn identity(path: &Path) -> Result<Identity, String> {
    let file = path.metadata().map_err(|error| error.to_string())?;
    Ok(([file.dev(), file.ino(), file.size()], [file.mtime(), file.mtime_nsec()]))
}

pub(crate) fn open(path: &Path) -> Result<Loaded, String> {
    // Given a bare file name, the system would search its own folders.
    let path = path.canonicalize().map_err(|error| error.to_string())?;
    check_whole(&path)?;
    let identity = identity(&path)?;
    if LOADED.lock().get(&path).is_some_and(|loaded| *loaded != identity) {
        return Err(
            "it has changed since this process loaded it, and the system would keep the old \
                    code: restart, or load it under another name"
                .into(),
        );
    }
    // SAFETY: the application trusts the plugins that it names, initializers included.
    let library = unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))?;
    // Threads and handles may outlive any point at which unloading would seem safe.
    let library = std::mem::ManuallyDrop::new(library);
    LOADED.lock().insert(path.clone(), identity);
    // SAFETY: the ABI gives this symbol this type.
    let entry = unsafe { library.get::<OpdockEntry>(ENTRY_SYMBOL) }
        .map_err(|_| format!("it is not an opdock plugin: it does not export {ENTRY_SYMBOL:?}"))?;
    // SAFETY: the services are static, and the entry returns null or a table for good.
    let loaded = unsafe { adopt(entry(&SERVICES)) }?;
    Ok(Loaded { path: Some(path), ..loaded })
}

pub(crate) fn adopt_linked(table: &Table) -> Result<Loaded, String> {
    // SAFETY: a `Table` holds a whole table, all of whose pointers are static.
    unsafe { adopt(table.raw()) }
}

/// `dlopen` maps a truncated file without complaint, and the process dies on touching it.
fn check_whole(path: &Path) -> Result<(), String> {
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    match metadata.len() {
        _ if !metadata.is_file() => return Err("it is not a file".into()),
        0 => return Err("the file is empty".into()),
        _ => {}
    }
    let file = &object::ReadCache::new(File::open(path).map_err(|error| error.to_string())?);
    let header = object::elf::FileHeader64::<object::Endianness>::parse(file)
        .map_err(|_| "it is not a 64-bit ELF shared library, or is truncated")?;
    let endian = header.endian().map_err(|error| error.to_string())?;
    let segments = header.program_headers(endian, file).map_err(|_| "the file is truncated")?;
    let ends = segments.iter().map(|segment| segment.file_range(endian));
    match ends.map(|(start, length)| start.saturating_add(length)).max() {
        Some(needed) if needed > metadata.len() => Err(format!(
            "the file is truncated: it has {} bytes, and its segments need {needed}",
            metadata.len()
        )),
        _ => Ok(()),
    }
}

/// # Safety
/// `exported` is null, or opens with its size and is valid for that many bytes. What it points to
/// is as the ABI describes, for as long as the process lives.
unsafe fn adopt(exported: *const OpdockPlugin) -> Result<Loaded, String> {
    if exported.is_null() {
        return Err("its entry returned no table".into());
    }
    // SAFETY: all zeros are a table of nulls, over which the prefix that both sides know is copied.
    let table = unsafe {
        let mut table: OpdockPlugin = std::mem::zeroed();
        let shared = exported.cast::<usize>().read().min(size_of::<OpdockPlugin>());
        let whole_fields = shared - shared % size_of::<usize>();
        exported.cast::<u8>().copy_to_nonoverlapping((&raw mut table).cast(), whole_fields);
        table
    };
    if table.size < offset_of!(OpdockPlugin, name) {
        return Err(format!("its table claims a size of {} bytes", table.size));
    }
    let text = |text: *const c_char, field: &str| match text.is_null() {
        true => Err(format!("its table has no {field}")),
        // SAFETY: the caller's promise.
        false => Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()),
    };
    let version = |version: *const c_char, field: &str| {
        let version = text(version, field)?;
        Version::parse(&version).map_err(|error| format!("its {field} is {version:?}: {error}"))
    };

    let theirs = version(table.abi_version, "abi_version")?;
    let ours = version(ABI_VERSION.as_ptr(), "abi_version")?;
    if theirs.major != ours.major {
        return Err(format!("it is built for ABI {theirs}, and this host speaks {}.x", ours.major));
    }
    // SAFETY: at this major version the field is null or a `RustLayout`, by the caller's promise.
    if let Some(layout) = unsafe { table.rust_layout.cast::<RustLayout>().as_ref() } {
        RUST_LAYOUT
            .check(layout)
            .map_err(|why| format!("its types differ from the ABI's: {why}"))?;
    }
    check_slots(&table)?;
    let name = text(table.name, "name")?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
        return Err(format!("its name {name:?} is not made of ASCII letters, digits, _ and -"));
    }
    let version = version(table.version, "version")?;
    Ok(Loaded { name, version, abi_version: theirs, path: None, table })
}

fn check_slots(table: &OpdockPlugin) -> Result<(), String> {
    macro_rules! slots {
        ($($slot:ident),*) => { &[$((stringify!($slot), table.$slot.is_some())),*][..] };
    }
    let required = slots!(list_devices, open, close, allocate, free, upload, download);
    let kernels = slots!(list_kernels, run_kernel);
    let programs = slots!(describe_programs, prepare_program, launch_program, release_program);
    let operators = slots!(list_operators, infer_outputs);
    let events = slots!(record_event, query_event, wait_event, elapsed_time, release_event);
    let pinned = slots!(allocate_pinned, free_pinned, upload_pinned, download_pinned);
    let has_any = |slots: &[(&str, bool)]| slots.iter().any(|slot| slot.1);
    let begun = [kernels, programs, operators, pinned].into_iter().filter(|slots| has_any(slots));
    let needed = begun.chain((has_any(events) || has_any(pinned)).then_some(events));
    let missing: Vec<&str> =
        needed.chain([required]).flatten().filter(|slot| !slot.1).map(|slot| slot.0).collect();
    if missing.is_empty() {
        Ok(())
    } else {
        Err(format!("it lacks the slot {}", missing.join(", ")))
    }
}
