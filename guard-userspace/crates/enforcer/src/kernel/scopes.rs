//! The kernel's scopes, their index and their counters. These work with no daemon running.

use std::mem::offset_of;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::{Context, ensure};
use guard_common::limits::MAX_SCOPES;
use guard_common::maps::{Binding, Bucket, Control, MoreTally, Ports, RecordTally, Scope, Tally};
use guard_common::table::fs_key;
use rustix::rand::{GetRandomFlags, getrandom};

use super::boot_time;
use super::pins::open_map;
use super::shared::Shared;

const SCOPE_WORDS: usize = size_of::<Scope>() / 8;

pub struct ScopeMaps {
    control: Shared,
    index: Shared,
    scopes: Shared,
    tallies: Shared,
    more_tallies: Shared,
    record_tallies: Shared,
    last_slot: AtomicU32,
}

impl ScopeMaps {
    pub fn get() -> anyhow::Result<&'static Self> {
        static MAPS: OnceLock<ScopeMaps> = OnceLock::new();
        if let Some(maps) = MAPS.get() {
            return Ok(maps);
        }
        let maps = Self {
            control: Shared::of::<Control>(&open_map("CONTROL")?)?,
            index: Shared::of::<Bucket>(&open_map("INDEX")?)?,
            scopes: Shared::of::<Scope>(&open_map("SCOPES")?)?,
            tallies: Shared::of::<Tally>(&open_map("TALLIES")?)?,
            more_tallies: Shared::of::<MoreTally>(&open_map("MORE_TALLIES")?)?,
            record_tallies: Shared::of::<RecordTally>(&open_map("RECORD_TALLIES")?)?,
            last_slot: AtomicU32::new(0),
        };
        maps.skip_serials(fs_key::FIRST_DYNAMIC);
        Ok(MAPS.get_or_init(|| maps))
    }

    /// Notes that `serial` is taken, as by a scope from before an upgrade.
    pub fn skip_serials(&self, serial: u32) {
        self.control.field(0, offset_of!(Control, serial)).fetch_max(serial.into(), SeqCst);
    }

    /// A number for a scope, a filesystem or a table. None repeats while the maps live.
    pub fn next_serial(&self) -> anyhow::Result<u32> {
        let serial = self.control.field(0, offset_of!(Control, serial)).fetch_add(1, SeqCst) + 1;
        let fitting = u32::try_from(serial).ok().filter(|&it| it < fs_key::FOLDS_CASE);
        fitting.context("serial numbers are used up; unload the guard or reboot")
    }

    pub fn set_controller(&self, pid: u32) {
        self.control.field(0, offset_of!(Control, controller_pid)).store(pid.into(), SeqCst);
    }

    pub fn lost_reports(&self) -> u64 {
        self.control.field(0, offset_of!(Control, lost)).load(SeqCst)
    }

    pub fn count_lost_reports(&self, count: u64) {
        self.control.field(0, offset_of!(Control, lost)).fetch_add(count, SeqCst);
    }

    /// The reports that have left the ring and aren't in the log.
    pub fn unlogged_reports(&self) -> &AtomicU64 {
        self.record_tallies.field(0, offset_of!(RecordTally, handled))
    }

    pub fn scope(&self, slot: u32) -> Scope {
        let words = std::array::from_fn(|index| self.scopes.value(slot)[index].load(SeqCst));
        // SAFETY: a scope is integers without padding.
        unsafe { std::mem::transmute::<[u64; SCOPE_WORDS], Scope>(words) }
    }

    /// The cgroup that a slot guards, or 0.
    pub fn cgroup_id(&self, slot: u32) -> u64 {
        self.scopes.field(slot, offset_of!(Scope, cgroup_id)).load(SeqCst)
    }

    pub fn used_slots(&self) -> impl Iterator<Item = u32> {
        (1..=MAX_SCOPES).filter(|&slot| self.cgroup_id(slot) != 0)
    }

    /// Going round keeps a slot unused for as long as possible, since a hook may still be looking at it.
    pub fn free_slot(&self) -> anyhow::Result<u32> {
        let last = self.last_slot.load(SeqCst);
        let slot = (last + 1..=MAX_SCOPES).chain(1..=last).find(|&slot| self.cgroup_id(slot) == 0);
        slot.inspect(|&slot| self.last_slot.store(slot, SeqCst)).with_context(|| {
            format!("the limit of {MAX_SCOPES} agents and subagents at once is reached")
        })
    }

    /// The slot that hooks find for a cgroup.
    pub fn slot_of(&self, cgroup_id: u64) -> Option<u32> {
        let slots = self.ways(cgroup_id).load(SeqCst);
        let mut slots = (0..Bucket::WAYS).map(|way| Bucket::slot(slots, way));
        slots.find(|&slot| slot != 0 && self.cgroup_id(slot) == cgroup_id)
    }

    fn ways(&self, cgroup_id: u64) -> &AtomicU64 {
        self.index.field(Bucket::of(cgroup_id), offset_of!(Bucket, slots))
    }

    /// The way of the cgroup's bucket that holds `slot`; for slot 0, a free way.
    fn way_of(&self, cgroup_id: u64, slot: u32) -> Option<u32> {
        let slots = self.ways(cgroup_id).load(SeqCst);
        (0..Bucket::WAYS).find(|&way| Bucket::slot(slots, way) == slot)
    }

    pub fn has_room_for(&self, cgroup_id: u64) -> bool {
        self.way_of(cgroup_id, 0).is_some()
    }

    /// Whether hooks find `slot` for this cgroup.
    pub fn guards(&self, slot: u32, cgroup_id: u64) -> bool {
        self.cgroup_id(slot) == cgroup_id && self.way_of(cgroup_id, slot).is_some()
    }

    pub fn insert(&self, slot: u32, scope: Scope) -> anyhow::Result<()> {
        let occupant = self.cgroup_id(slot);
        ensure!(occupant == 0 || occupant == scope.cgroup_id, "slot {slot} is in use");
        let way = self.way_of(scope.cgroup_id, 0).context(
            "the kernel's index has no room for this cgroup's id; make the cgroup again",
        )?;
        // SAFETY: a scope is integers without padding.
        let words = unsafe { std::mem::transmute::<Scope, [u64; SCOPE_WORDS]>(scope) };
        self.scopes.value(slot).iter().zip(words).for_each(|(to, word)| to.store(word, SeqCst));
        let counts = [&self.tallies, &self.more_tallies, &self.record_tallies];
        counts.iter().flat_map(|it| it.value(slot)).for_each(|word| word.store(0, SeqCst));
        self.ways(scope.cgroup_id).fetch_or(u64::from(slot) << (16 * way), SeqCst);
        Ok(())
    }

    /// Voids the hooks' notes of cgroups that lie below no scope.
    pub fn forget_unguarded(&self) -> anyhow::Result<()> {
        let mut bytes = [0; 8];
        getrandom(&mut bytes[..], GetRandomFlags::INSECURE)?;
        // The top bit keeps `id ^ epoch` from being 0, which every new bucket holds.
        let epoch = u64::from_ne_bytes(bytes) | 1 << 63;
        self.control.field(0, offset_of!(Control, epoch)).store(epoch, SeqCst);
        Ok(())
    }

    pub fn remove(&self, slot: u32) {
        let cgroup_id = self.cgroup_id(slot);
        if let Some(way) = self.way_of(cgroup_id, slot) {
            self.ways(cgroup_id).fetch_and(!(0xffff << (16 * way)), SeqCst);
        }
        self.scopes.field(slot, offset_of!(Scope, cgroup_id)).store(0, SeqCst);
    }

    pub fn bind(&self, slot: u32, binding: Binding) {
        self.scopes.field(slot, offset_of!(Scope, binding)).store(binding.0, SeqCst);
    }

    pub fn set_ports(&self, slot: u32, ports: Ports, has_containers: bool) {
        let word = ports.to_word() | if has_containers { Scope::CONTAINERS } else { 0 };
        self.scopes.field(slot, offset_of!(Scope, ports)).store(word, SeqCst);
    }

    pub fn override_for(&self, slot: u32, time: Duration) {
        let until = u64::try_from(boot_time().saturating_add(time).as_nanos()).unwrap_or(u64::MAX);
        self.scopes.field(slot, offset_of!(Scope, override_until)).store(until, SeqCst);
    }

    pub fn override_left(&self, slot: u32) -> Option<Duration> {
        let until = self.scopes.field(slot, offset_of!(Scope, override_until)).load(SeqCst);
        Duration::from_nanos(until).checked_sub(boot_time())
    }

    pub fn leave(&self, slot: u32) {
        let offset = offset_of!(Scope, family);
        self.scopes
            .field(slot, offset)
            .fetch_or(u64::from(Scope::LEFT) << (8 * (offset % 8)), SeqCst);
    }

    fn counters(&self, slot: u32) -> impl Iterator<Item = &AtomicU64> {
        self.tallies.value(slot)[..Tally::IN_PLACE].iter().chain(self.more_tallies.value(slot))
    }

    pub fn count(&self, slot: u32, index: usize) -> Option<()> {
        self.counters(slot).nth(index).map(|it| _ = it.fetch_add(1, SeqCst))
    }

    pub fn tallies(&self, slot: u32) -> Vec<u64> {
        self.counters(slot).map(|it| it.load(SeqCst)).collect()
    }

    /// An agent's records that were sent, and that were lost.
    pub fn records(&self, slot: u32) -> (u64, u64) {
        let read = |offset| self.record_tallies.field(slot, offset).load(SeqCst);
        (read(offset_of!(RecordTally, sent)), read(offset_of!(RecordTally, lost)))
    }

    pub fn count_records(&self, slot: u32, handled: u64, lost: u64) {
        self.record_tallies
            .field(slot, offset_of!(RecordTally, handled))
            .fetch_add(handled, SeqCst);
        for slot in [slot].into_iter().chain((slot != 0).then_some(0)) {
            self.record_tallies.field(slot, offset_of!(RecordTally, lost)).fetch_add(lost, SeqCst);
        }
    }

    pub fn settle_records(&self, slot: u32, sent: u64) {
        let handled = self.record_tallies.field(slot, offset_of!(RecordTally, handled));
        self.count_records(slot, 0, sent.saturating_sub(handled.fetch_max(sent, SeqCst)));
    }
}
