//! The maps behind host name rules.

use std::io;

use aya::maps::{HashMap, Map, MapData, MapError};
use guard_common::maps::{Admission, AdmissionKey, Redirect};

use super::pins::open_map;
use super::{Plain, hash_map};

/// The sockets whose DNS the kernel sent to the resolver, by cookie.
pub struct Redirects(HashMap<MapData, u64, Plain<Redirect>>);

impl Redirects {
    pub fn open() -> anyhow::Result<Self> {
        Ok(Self(Map::LruHashMap(open_map("REDIRECTS")?).try_into()?))
    }

    /// The pid whose socket this is, if it was sent to `port`.
    pub fn caller(&self, cookie: u64, port: u16) -> Option<u32> {
        let Plain(note) = self.0.get(&cookie, 0).ok()?;
        (note.port == u32::from(port.to_be())).then_some(note.pid)
    }
}

pub struct AdmissionMap(HashMap<MapData, Plain<AdmissionKey>, Plain<Admission>>);

/// Keeps the error number, by which a full map is known.
fn os_error(error: MapError) -> io::Error {
    match error {
        MapError::SyscallError(error) => error.io_error,
        other => io::Error::other(other),
    }
}

impl AdmissionMap {
    pub fn open() -> anyhow::Result<Self> {
        Ok(Self(hash_map("ADMISSIONS")?))
    }

    pub fn all_keys(&self) -> io::Result<Vec<AdmissionKey>> {
        self.0.keys().map(|key| Ok(key.map_err(os_error)?.0)).collect()
    }

    /// `None` removes the entry, if there is one.
    pub fn set(&mut self, key: AdmissionKey, admission: Option<Admission>) -> io::Result<()> {
        let result = match admission {
            Some(admission) => self.0.insert(Plain(key), Plain(admission), 0),
            None => self.0.remove(&Plain(key)),
        };
        result
            .map_err(os_error)
            .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) })
    }
}
