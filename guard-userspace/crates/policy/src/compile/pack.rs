//! Lays an automaton out as the cells that `guard_common::table` describes.

use guard_common::limits::MAX_TABLE_CELLS;
use guard_common::table::{EMPTY, HEADER, State, record, tag};
use guard_common::verdict::Right;

use super::dfa::{Dfa, TooLarge};
use super::numbering::Numbering;
use super::records::Record;
use crate::filesystem::Filesystem;

/// A header and a cell for each byte.
const ROW: usize = 257;
/// How far back a gap is still tried. It keeps the layout linear in time, for a few empty cells.
const LOOK_BACK: usize = ROW + 64;

pub fn pack(
    dfa: &Dfa,
    records: &[Record],
    move_classes: &[u32],
    filesystems: &[Filesystem],
) -> Result<Vec<u64>, TooLarge> {
    let states = 0..dfa.len() as u32;
    let usual: Vec<u32> = states.clone().map(|state| usual_target(dfa, state)).collect();
    let mut layout = Layout::default();
    let mut handles = Vec::with_capacity(dfa.len());
    let mut offsets = Vec::new();
    for state in states.clone() {
        offsets.clear();
        offsets.extend(own_cells(dfa, state, usual[state as usize]).map(|(offset, _)| offset));
        let record = &records[dfa.outputs[state as usize] as usize];
        handles.push(layout.place(&offsets)? | flags(dfa, state, record));
    }

    let mut cells = vec![EMPTY; layout.last_base + ROW];
    let first_record = cells.len() as u32;
    let cell = |high: u32, target: u32| u64::from(high) << 32 | u64::from(handles[target as usize]);
    let directories = directories(dfa, filesystems);
    let mut used = Numbering::default();
    for state in states {
        let index = state as usize;
        // Only directories need a class. Without one, the other states share a few records.
        let class = if directories[index] { move_classes[index] + 1 } else { 0 };
        let record = first_record + record::CELLS * used.number((dfa.outputs[index], class));
        let base = State(handles[index]).base();
        cells[base as usize] = cell(HEADER | record, usual[index]);
        for (offset, target) in own_cells(dfa, state, usual[index]) {
            cells[base as usize + offset] = cell(base, target);
        }
    }
    if cells.len() + used.values.len() * record::CELLS as usize > MAX_TABLE_CELLS {
        return Err(TooLarge);
    }
    for (output, class) in used.values {
        let Record { rulings, own, grant, flags } = records[output as usize];
        let mut fields = [0; record::CELLS as usize];
        fields[..rulings.len()].copy_from_slice(&rulings.map(|ruling| ruling.to_cell()));
        fields[record::OWN as usize..].copy_from_slice(&own.map(|ruling| ruling.to_cell()));
        fields[record::MOVE_CLASS as usize] = class.into();
        fields[record::GRANT as usize] = grant.into();
        fields[record::FLAGS as usize] = flags;
        cells.extend(fields);
    }
    Ok(cells)
}

/// The state that most bytes lead to.
fn usual_target(dfa: &Dfa, state: u32) -> u32 {
    let mut widths: Vec<(u32, usize)> = Vec::new();
    for (first, last, target) in dfa.ranges(state) {
        let width = usize::from(last - first) + 1;
        match widths.iter_mut().find(|(known, _)| *known == target) {
            Some((_, total)) => *total += width,
            None => widths.push((target, width)),
        }
    }
    widths.into_iter().max_by_key(|&(_, width)| width).map_or(state, |(target, _)| target)
}

/// The offset from the header, and the target, of each byte that doesn't lead to `usual`.
fn own_cells(dfa: &Dfa, state: u32, usual: u32) -> impl Iterator<Item = (usize, u32)> {
    let ranges = dfa.ranges(state).filter(move |&(.., target)| target != usual);
    ranges.flat_map(|(first, last, to)| (first..=last).map(move |byte| (1 + usize::from(byte), to)))
}

fn flags(dfa: &Dfa, state: u32, record: &Record) -> u32 {
    let clear = Right::ALL.into_iter().filter(|&right| {
        [record.rulings, record.own].iter().all(|it| it[right as usize].objectors() == 0)
            && (right == Right::Map || record.flags & record::recorded(right as u8) == 0)
    });
    let mut flags = clear.fold(0, |flags, right| flags | State::clear_flag(right));
    let leaving = || dfa.ranges(state).filter(|&(.., target)| target != state);
    if leaving().all(|(first, last, _)| first == last && matches!(first, 0 | b'/')) {
        flags |= State::NAME_SETTLED;
    }
    if leaving().next().is_none() {
        flags |= State::FINAL;
    }
    flags
}

/// The states in which a directory's key can end.
fn directories(dfa: &Dfa, filesystems: &[Filesystem]) -> Vec<bool> {
    let mut directories = vec![false; dfa.len()];
    let files = dfa.step(0, tag::FILE);
    let roots = filesystems.iter().map(|filesystem| dfa.feed(files, &filesystem.key.to_le_bytes()));
    for state in roots.chain((0..dfa.len() as u32).map(|state| dfa.step(state, b'/'))) {
        directories[state as usize] = true;
    }
    directories
}

/// Which cells are taken, a bit each, so that 64 places can be tried at once.
#[derive(Default)]
struct Layout {
    taken: Vec<u64>,
    last_base: usize,
}

impl Layout {
    /// Whether each of the 64 cells from `start` is taken.
    fn window(&self, start: usize) -> u64 {
        let word = |index: usize| u128::from(self.taken.get(index).copied().unwrap_or(0));
        ((word(start / 64) | word(start / 64 + 1) << 64) >> (start % 64)) as u64
    }

    /// Takes the first place that has room for a header and for cells at `offsets` from it.
    fn place(&mut self, offsets: &[usize]) -> Result<u32, TooLarge> {
        let all = || std::iter::once(&0).chain(offsets);
        let mut base = self.last_base.saturating_sub(LOOK_BACK);
        loop {
            let blocked = all().fold(0, |blocked, offset| blocked | self.window(base + offset));
            base += blocked.trailing_ones() as usize;
            if blocked != u64::MAX {
                break;
            }
        }
        if base + ROW > MAX_TABLE_CELLS {
            return Err(TooLarge);
        }
        self.last_base = self.last_base.max(base);
        self.taken.resize((self.last_base + ROW).div_ceil(64), 0);
        all().for_each(|offset| self.taken[(base + offset) / 64] |= 1 << ((base + offset) % 64));
        Ok(base as u32)
    }
}
