//! The ring of allowed actions, and the counts by which its losses are known.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use aya::maps::{Map, MapData, RingBuf};
use guard_common::maps::RecordTally;

use super::pins::open_map;
use super::shared::Shared;

const SENT: usize = offset_of!(RecordTally, sent);
const HANDLED: usize = offset_of!(RecordTally, handled);
const LOST: usize = offset_of!(RecordTally, lost);

pub fn record_ring() -> anyhow::Result<RingBuf<MapData>> {
    Ok(Map::RingBuf(open_map("RECORDS")?).try_into()?)
}

/// By an agent's slot. Slot 0 stands for the machine.
pub struct RecordTallies(Shared);

impl RecordTallies {
    pub(super) fn open() -> anyhow::Result<Self> {
        Shared::of::<RecordTally>(&open_map("RECORD_TALLIES")?).map(Self)
    }

    pub fn reset(&self, slot: u32) {
        self.0.value(slot).iter().for_each(|word| word.store(0, SeqCst));
    }

    pub fn sent(&self, slot: u32) -> u64 {
        self.0.field(slot, SENT).load(SeqCst)
    }

    pub fn lost(&self, slot: u32) -> u64 {
        self.0.field(slot, LOST).load(SeqCst)
    }

    pub fn count_handled(&self, slot: u32, count: u64) {
        self.0.field(slot, HANDLED).fetch_add(count, SeqCst);
    }

    pub fn count_lost(&self, slot: u32, count: u64) {
        self.0.field(0, LOST).fetch_add(count, SeqCst);
        if slot != 0 {
            self.0.field(slot, LOST).fetch_add(count, SeqCst);
        }
    }

    /// Call it once the first `sent` records should have been handled. Any that weren't went down
    /// with an earlier controller. Returns all of the agent's losses.
    pub fn settle(&self, slot: u32, sent: u64) -> u64 {
        let handled = self.0.field(slot, HANDLED).fetch_max(sent, SeqCst);
        self.count_lost(slot, sent.saturating_sub(handled));
        self.lost(slot)
    }
}
