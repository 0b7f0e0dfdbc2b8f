//! What the resolver gets of the kernel's maps and of the controller.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use aya::maps::{HashMap, IterableMap, Map, MapData, MapError};
use guard_common::maps::{Admission, AdmissionKey, Redirect};

use super::Client;
use crate::approvals::Approvals;
use crate::controller::{Controller, Handle};
use crate::dns::{Admissions, Host, Objection, ScopeId};
use crate::kernel::pins::open_map;
use crate::kernel::{Kernel, Plain};
use guard_sys::process::Process;

// SAFETY: the layout is integers without padding.
unsafe impl aya::Pod for Plain<Redirect> {}

/// By socket cookie.
pub struct Redirects(HashMap<MapData, u64, Plain<Redirect>>);

impl Redirects {
    pub fn open() -> anyhow::Result<Self> {
        Ok(Self(Map::LruHashMap(open_map("REDIRECTS")?).try_into()?))
    }
}

pub struct KernelAdmissions(HashMap<MapData, Plain<AdmissionKey>, Plain<Admission>>);

impl KernelAdmissions {
    /// A handle of its own, so that answers need not wait for the controller's lock.
    pub fn of(kernel: &Kernel) -> anyhow::Result<Self> {
        let fd = kernel.admissions.map().fd().as_fd().try_clone_to_owned()?;
        Ok(Self(Map::HashMap(MapData::from_fd(fd)?).try_into()?))
    }
}

/// Keeps the error number, by which a full map is known.
fn os_error(error: MapError) -> io::Error {
    match error {
        MapError::SyscallError(error) => error.io_error,
        other => io::Error::other(other),
    }
}

impl Admissions for KernelAdmissions {
    fn keys(&self) -> io::Result<Vec<AdmissionKey>> {
        self.0.keys().map(|key| Ok(key.map_err(os_error)?.0)).collect()
    }

    fn insert(&mut self, key: AdmissionKey, admission: Admission) -> io::Result<()> {
        self.0.insert(Plain(key), Plain(admission), 0).map_err(os_error)
    }

    fn remove(&mut self, key: &AdmissionKey) -> io::Result<()> {
        match self.0.remove(&Plain(*key)).map_err(os_error) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

/// One scope's way back to the controller.
pub struct Link {
    pub controller: Weak<Mutex<Controller>>,
    /// Apart from the controller, which may be locked when an approval is used.
    pub approvals: Approvals,
    pub redirects: Arc<Redirects>,
    pub id: ScopeId,
}

impl Link {
    fn with_controller<T>(&self, act: impl FnOnce(&mut Controller) -> T) -> Option<T> {
        Some(act(&mut Handle(self.controller.upgrade()?).lock()))
    }
}

impl Host for Link {
    fn caller(&self, cookie: u64, port: u16) -> Option<u32> {
        let Plain(note) = self.redirects.0.get(&cookie, 0).ok()?;
        (note.port == u32::from(port.to_be())).then_some(note.pid)
    }

    fn is_overridden(&self) -> bool {
        let left = self.with_controller(|controller| {
            let slot = controller.scopes.get(&self.id.agent)?.record.slot;
            controller.kernel.scopes.override_left(slot)
        });
        left.flatten().is_some()
    }

    fn report(&self, pid: u32, objection: Objection) {
        let status = Process::open(pid).and_then(|process| process.status());
        let exe = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let client = Client {
            pid,
            uid: status.ok().and_then(|status| status.uids.first().copied()),
            exe: guard_policy::text::from_bytes(exe.as_os_str().as_encoded_bytes()),
        };
        self.with_controller(|it| it.report_lookup(self.id.serial, client, objection));
    }

    fn consume(&self, approval: &str) {
        self.approvals.consume(approval);
    }
}
