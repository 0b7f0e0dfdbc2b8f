//! Numbers for scopes, filesystems and tables that never repeat while the maps live.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context;
use guard_common::maps::Control;
use guard_common::table::fs_key;

use super::pins::open_map;
use super::shared::Shared;

pub struct Serials(Shared);

impl Serials {
    pub fn open() -> anyhow::Result<Self> {
        let serials = Self(Shared::of::<Control>(&open_map("CONTROL")?)?);
        serials.skip_to(fs_key::FIRST_DYNAMIC);
        Ok(serials)
    }

    fn last(&self) -> &AtomicU64 {
        self.0.field(0, offset_of!(Control, serial))
    }

    /// Notes that `serial` is taken, by a scope from before an upgrade.
    pub fn skip_to(&self, serial: u32) {
        self.last().fetch_max(serial.into(), SeqCst);
    }

    pub fn next(&self) -> anyhow::Result<u32> {
        let serial = self.last().fetch_add(1, SeqCst) + 1;
        let fitting = u32::try_from(serial).ok().filter(|&it| it < fs_key::FOLDS_CASE);
        fitting.context("serial numbers are used up; unload the guard or reboot")
    }
}
