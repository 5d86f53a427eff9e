//! Holding plugins to their certificates.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::certificate::{Certificate, Subject, sha256};
use crate::ops::device::Hardware;
use crate::{Device, DeviceInfo, Error, Plugin, Result, Runtime};

const SUFFIX: &str = ".certificate.json";

/// What a runtime does about the certificates that lie beside plugins.
///
/// Those of `libacme.so` are `libacme.certificate.json`, and any `libacme.NAME.certificate.json`, such
/// as one for each kind of hardware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Certificates {
    /// If a plugin has any, each device is held to all that fit it, and refused if none does.
    #[default]
    Honour,
    /// A plugin that has none is refused too, before any of its code runs.
    Require,
    /// They are not read. This is for tools that test drivers.
    Ignore,
}

/// The files of a plugin's certificates, beside its own name or beside the file that this links to.
fn beside(plugin: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for path in [std::path::absolute(plugin), plugin.canonicalize()] {
        let path = path.map_err(|error| Error::load(plugin, error))?;
        let (prefix, folder) = (format!("{}.", stem(&path)), path.with_file_name(""));
        for entry in folder.read_dir().map_err(|error| Error::load(&folder, error))?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(&prefix) && name.ends_with(SUFFIX) {
                found.push(entry.path());
            }
        }
    }
    found.sort();
    found.dedup();
    Ok(found)
}

/// `libacme`, of `libacme.so.1`.
fn stem(plugin: &Path) -> String {
    plugin.file_prefix().unwrap_or_default().to_string_lossy().into_owned()
}

impl Runtime {
    /// Loads a plugin and opens the device that its certificate is for, with every kernel and dtype
    /// that did not pass switched off. [`device`](Self::device) gives the same device from then on.
    /// The certificate stays with the plugin, and holds for every device of it that is or will be open.
    ///
    /// It refuses another file, other hardware, another version of the software beneath the driver,
    /// a run that left claims or cases out, and a driver whose memory functions failed.
    pub fn load_certified(
        &self,
        plugin: impl AsRef<Path>,
        certificate: &Certificate,
    ) -> Result<Device> {
        let path = plugin.as_ref();
        let (plugin, index) = self.load_under(path, &sha256(path)?, certificate)?;
        plugin.enforce_certificates(self.certificates == Certificates::Require);
        let device = self.open(&plugin, index)?;
        self.adopt(&device).map(|()| device)
    }

    /// The plugin in a file, held to the certificates beside it. It does not serve its name yet.
    pub(super) fn load_honouring(&self, path: &Path) -> Result<Plugin> {
        let files = match self.certificates {
            Certificates::Ignore => Vec::new(),
            _ => beside(path)?,
        };
        if files.is_empty() && self.certificates == Certificates::Require {
            let reason = format!(
                "a certificate is required, but there is no {}{SUFFIX} beside it",
                stem(path)
            );
            return Err(Error::load(path, reason));
        } else if files.is_empty() {
            return self.load_file(path);
        }
        let (sha256, mut plugin, mut misfits) = (sha256(path)?, None, Vec::new());
        for file in &files {
            // One that cannot be read may be the very one that tells of a fault.
            let certificate = Certificate::read(file).map_err(|error| {
                Error::load(path, format_args!("its certificate is damaged: {error}"))
            })?;
            match self.load_under(path, &sha256, &certificate) {
                Ok((loaded, _)) => plugin = Some(loaded),
                Err(Error::Load { reason, .. }) => {
                    misfits.push(format!("{reason} ({})", file.display()))
                }
                Err(other) => return Err(other),
            }
        }
        let plugin = plugin.ok_or_else(|| Error::load(path, misfits.join("; ")))?;
        plugin.enforce_certificates(true);
        Ok(plugin)
    }

    /// Loads a plugin and adds its certificate. It also gives the index of a device that this is for.
    fn load_under(
        &self,
        path: &Path,
        sha256: &str,
        certificate: &Certificate,
    ) -> Result<(Plugin, usize)> {
        certificate.check_file(path, sha256)?;
        let (plugin, Subject { index, description, runtime_version, .. }) =
            (self.load_file(path)?, certificate.subject.clone());
        let hardware = Hardware { description, runtime_version };
        let index =
            find_device(&plugin.devices()?, &hardware, index).map_err(|(index, found)| {
                let device = format!("{}:{index}", plugin.name());
                Error::load(
                    path,
                    format_args!("{device} is {found}, but the certificate is for {hardware}"),
                )
            })?;
        plugin.certify(hardware, certificate.allowed());
        for claim in certificate.claims.iter().filter(|claim| !claim.holds()) {
            let dtype = claim.dtype.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
            let fault = claim.fault.as_deref().unwrap_or("it did not pass");
            log::warn!("{plugin:?}: its certificate switches off {}{dtype}: {fault}", claim.kernel);
        }
        let prefix = format!("{}.", plugin.name());
        let own = |options: &BTreeMap<String, String>| {
            let own = options.iter().filter(|(key, _)| key.starts_with(&prefix));
            Vec::from_iter(own.map(|(key, value)| format!("{key}={value}")))
        };
        let (given, tested) = (own(&self.settings.exec.options.vendor), own(&certificate.options));
        if given != tested {
            log::warn!(
                "{plugin:?} is given the options {given:?}, but was certified with {tested:?}"
            );
        }
        Ok((plugin, index))
    }
}

/// The index of an available device with that hardware, or else another device to name in the
/// refusal. With none available it gives the `likeliest` index, since opening that tells why.
fn find_device(
    devices: &[DeviceInfo],
    hardware: &Hardware,
    likeliest: usize,
) -> std::result::Result<usize, (usize, Hardware)> {
    let available = devices.iter().enumerate().filter(|(_, info)| info.unavailable.is_none());
    let available = available.map(|(index, info)| (index, Hardware::of(info)));
    match available.min_by_key(|(index, own)| (own != hardware, *index != likeliest)) {
        Some((index, own)) if own != *hardware => Err((index, own)),
        found => Ok(found.map_or(likeliest, |(index, _)| index)),
    }
}
