//! Requests about the other maps, and about the rings. The broker gets no map's descriptor, since
//! even a ring's reader writes to memory that the kernel trusts.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, ensure};
use aya::maps::{MapData, MapError, RingBuf};
use guard_common::maps::{Admission, AdmissionKey, Grant, GrantKey, Redirect};
use guard_common::report::{Report, Stamp};
use rustix::event::epoll;
use serde::{Deserialize, Serialize};

use crate::kernel::{Kernel, Plain, ScopeMaps};
use crate::lock;
use crate::requests::Bytes;
use crate::wire::Fd;

/// In one call of [`filesystem_keys`].
pub const MAX_DEVICES: usize = 2048;
/// A batch of reports ends with the one that takes it past this.
const BATCH_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum GrantChange {
    None,
    Insert(Grant),
    Remove,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rings {
    pub reports: Fd,
    pub records: Fd,
}

/// What became of the reports that the broker took before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unlogged {
    /// Those that it has dropped since it last said so.
    pub dropped: u64,
    /// Those that it still has in memory. They count as lost if it ends now.
    pub waiting: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reports {
    /// For [`split`](crate::requests::split).
    pub bytes: Bytes,
    /// Whether the ring may have more.
    pub has_more: bool,
}

pub fn add_table(Fd(cells): Fd) -> anyhow::Result<(u16, u32)> {
    Kernel::get()?.tables.add(&File::from(cells))
}

pub fn remove_table(index: u16) -> anyhow::Result<()> {
    Kernel::get()?.tables.remove(index);
    Ok(())
}

/// Unlike device numbers, the keys by which tables know filesystems are never reused.
pub fn filesystem_keys(devices: Vec<u32>) -> anyhow::Result<Vec<(u32, bool)>> {
    let mut keys = lock(&Kernel::get()?.filesystems);
    let key_of = |device| match keys.get(&device, 0) {
        Ok(key) => Ok((key, false)),
        Err(MapError::KeyNotFound) => {
            let key = ScopeMaps::get()?.next_serial()?;
            keys.insert(device, key, 0).context("registering a filesystem")?;
            Ok((key, true))
        }
        Err(error) => Err(error.into()),
    };
    devices.into_iter().map(key_of).collect()
}

/// Whether the entry was there. Any other error keeps its number, by which a full map is known.
fn was_there<T>(result: Result<T, MapError>) -> anyhow::Result<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(MapError::KeyNotFound) => Ok(false),
        Err(MapError::SyscallError(it)) if it.io_error.kind() == io::ErrorKind::NotFound => {
            Ok(false)
        }
        Err(MapError::SyscallError(error)) => Err(error.io_error.into()),
        Err(error) => Err(error.into()),
    }
}

pub fn grant(key: GrantKey, change: GrantChange) -> anyhow::Result<bool> {
    let mut grants = lock(&Kernel::get()?.grants);
    match change {
        GrantChange::None => was_there(grants.get(&Plain(key), 0)),
        GrantChange::Insert(grant) => was_there(grants.insert(Plain(key), Plain(grant), 0)),
        GrantChange::Remove => was_there(grants.remove(&Plain(key))),
    }
}

pub fn admit(key: AdmissionKey, admission: Option<Admission>) -> anyhow::Result<()> {
    let mut map = lock(&Kernel::get()?.admissions);
    was_there(match admission {
        Some(admission) => map.insert(Plain(key), Plain(admission), 0),
        None => map.remove(&Plain(key)),
    })
    .map(drop)
}

pub fn admissions() -> anyhow::Result<Vec<AdmissionKey>> {
    lock(&Kernel::get()?.admissions).keys().map(|key| Ok(key?.0)).collect()
}

pub fn reserve_port(port: u16, is_reserved: bool) -> anyhow::Result<()> {
    let (mut ports, port) = (lock(&Kernel::get()?.reserved_ports), u32::from(port));
    was_there(if is_reserved { ports.insert(port, 0, 0) } else { ports.remove(&port) }).map(drop)
}

/// Grants are numbered and ports are taken afresh, so an earlier broker's must mean nothing. What it
/// had taken from the ring and not logged is lost.
pub fn reset(kernel: &Kernel) -> anyhow::Result<()> {
    let grants: Vec<_> = lock(&kernel.grants).keys().collect::<Result<_, _>>()?;
    grants.into_iter().try_for_each(|Plain(key)| grant(key, GrantChange::Remove).map(drop))?;
    let ports: Vec<_> = lock(&kernel.reserved_ports).keys().collect::<Result<_, _>>()?;
    ports.into_iter().try_for_each(|port| reserve_port(port as u16, false))?;
    let maps = ScopeMaps::get()?;
    maps.count_lost_reports(maps.unlogged_reports().swap(0, SeqCst));
    Ok(())
}

pub fn redirect(cookie: u64, port: u16) -> anyhow::Result<Option<Redirect>> {
    let redirect = Kernel::get()?.redirects.get(&cookie, 0).ok();
    Ok(redirect.map(|it| it.0).filter(|it| it.port == port.to_be()))
}

pub fn rings() -> anyhow::Result<Rings> {
    let watch = |ring: &Mutex<RingBuf<MapData>>| {
        // SAFETY: the ring is never closed.
        let ring = unsafe { BorrowedFd::borrow_raw(lock(ring).as_raw_fd()) };
        let watcher = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&watcher, ring, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        anyhow::Ok(Fd(watcher))
    };
    let kernel = Kernel::get()?;
    Ok(Rings { reports: watch(&kernel.reports)?, records: watch(&kernel.records)? })
}

/// A report without the room that its payload didn't need.
fn trimmed(report: &[u8]) -> Option<&[u8]> {
    let end = u32::from_ne_bytes(*report.get(offset_of!(Report, text_end)..)?.first_chunk()?);
    let stamp = if *report.get(offset_of!(Report, change))? == 0 { 0 } else { size_of::<Stamp>() };
    report.get(..size_of::<Report>() + end as usize + stamp)
}

/// Calls `before_each` while the report is still in the ring.
fn take(ring: &Mutex<RingBuf<MapData>>, most: u32, before_each: impl Fn()) -> Reports {
    let (mut ring, mut bytes) = (lock(ring), Vec::new());
    let is_empty = (0..most).find_map(|_| {
        let Some(item) = ring.next() else { return Some(true) };
        let report = trimmed(&item).unwrap_or(&item);
        bytes.extend_from_slice(&(report.len() as u32).to_ne_bytes());
        bytes.extend_from_slice(report);
        before_each();
        (bytes.len() > BATCH_BYTES).then_some(false)
    });
    Reports { bytes: bytes.into(), has_more: is_empty != Some(true) }
}

pub fn take_reports(most: u32, Unlogged { dropped, waiting }: Unlogged) -> anyhow::Result<Reports> {
    let maps = ScopeMaps::get()?;
    ensure!(dropped.max(waiting) < 1 << 40, "no broker has had so many reports");
    maps.count_lost_reports(dropped);
    maps.unlogged_reports().store(waiting, SeqCst);
    let count = || _ = maps.unlogged_reports().fetch_add(1, SeqCst);
    Ok(take(&Kernel::get()?.reports, most, count))
}

/// The kernel counts the records that it sends.
pub fn take_records() -> anyhow::Result<Reports> {
    Ok(take(&Kernel::get()?.records, u32::MAX, || {}))
}

pub fn save_holds() -> anyhow::Result<()> {
    Kernel::get()?.held_files.save()
}
