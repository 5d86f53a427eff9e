//! The saved form: a Chrome trace, with the rest of the profile under the key `opdock`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use opdock_base::{Destination, invalid};
use serde::{Deserialize, Serialize};

use super::needs::CORE;
use super::{Event, Profile};
use crate::{Error, Result};

/// The version of the format.
const VERSION: u64 = 1;
/// Several times the largest profile, also after a tool has indented it.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Saved<Events, Body> {
    #[serde(rename = "traceEvents")]
    events: Events,
    opdock: Body,
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u64,
    #[serde(flatten)]
    profile: &'a Profile,
}

/// All that every version has in common.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Header {
    opdock: Version,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Version {
    version: u64,
}

/// The file that a profile will be saved in.
pub(super) struct ProfileFile {
    pub(super) path: PathBuf,
    destination: Destination,
}

impl ProfileFile {
    /// Checks that it can be written, and leaves an earlier profile as it is.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let destination = Destination::open(path).map_err(|error| unwritable(path, error))?;
        Ok(Self { path: path.into(), destination })
    }

    pub(super) fn write(self, profile: &Profile) -> Result<()> {
        let saved =
            Saved { events: &profile.events, opdock: Versioned { version: VERSION, profile } };
        let text = serde_json::to_string(&saved).map_err(io::Error::from);
        let written = text.and_then(|text| self.destination.write(text + "\n"));
        written.map_err(|error| unwritable(&self.path, error))
    }
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    invalid!("cannot write the profile {}: {cause}", path.display())
}

impl Profile {
    /// Writes a JSON file, which Perfetto opens as a trace and [`read`](Self::read) reads back.
    /// An earlier file is replaced whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        ProfileFile::open(path.as_ref())?.write(self)
    }

    /// Reads a saved profile of up to 256 MiB.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let profile = text(path).map_err(|error| error.to_string()).and_then(|text| parse(&text));
        profile.map_err(|reason| Error::load(path, reason))
    }
}

fn text(path: &Path) -> io::Result<String> {
    let too_large = || io::Error::other(format!("it is over {} MiB", MAX_BYTES >> 20));
    let (file, mut text) = (File::open(path)?, String::new());
    // A pipe has no length until it is read.
    if file.metadata()?.len() > MAX_BYTES
        || file.take(MAX_BYTES + 1).read_to_string(&mut text)? as u64 > MAX_BYTES
    {
        return Err(too_large());
    }
    Ok(text)
}

fn parse(text: &str) -> std::result::Result<Profile, String> {
    let text = text.trim_start_matches('\u{feff}');
    let malformed = |error| format!("it is not an opdock profile: {error}");
    let Header { opdock: Version { version } } = serde_json::from_str(text).map_err(malformed)?;
    if version != VERSION {
        return Err(format!("it has version {version}, and this release reads {VERSION}"));
    }
    let Saved::<Vec<Event>, Profile> { events, opdock: profile } =
        serde_json::from_str(text).map_err(malformed)?;
    let mut needs = profile.fallbacks.iter().flat_map(|fallback| &fallback.needs);
    match needs.find(|name| !CORE.contains(&name.as_str())) {
        Some(name) => Err(format!("a fallback needs {name:?}, which is no core kernel")),
        None => Ok(Profile { events, ..profile }),
    }
}

/// A duration as a whole number of nanoseconds.
pub(super) mod nanoseconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub(in crate::profile) fn serialize<S: Serializer>(
        time: &Duration,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(time.as_nanos().try_into().unwrap_or(u64::MAX))
    }

    pub(in crate::profile) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Duration, D::Error> {
        u64::deserialize(deserializer).map(Duration::from_nanos)
    }
}
