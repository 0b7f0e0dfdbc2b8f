//! What an agent made is its own: a note on each such file, for the patterns that say `own:`.
//!
//! A note holds for all of its user's agents. It ends when the file is freed, or when an unguarded
//! process opens it for writing. Whatever goes wrong here leaves no note, and so a file that is the
//! person's: a full map, a used-up share, or a filesystem whose inode numbers can't be trusted.

use aya_ebpf::bindings::BPF_NOEXIST;
use guard_common::limits::{MAX_PATH_DEPTH, USER_NOTES};

use crate::containers::user;
use crate::filesystem::{Numbering, numbering};
use crate::kernel::{Dentry, Inode, global, low_half, repeat};
use crate::maps::{FileId, LINKED, Mark, NOTE_COUNTS, NOTES, Note, Word, lookup};

#[inline(always)]
fn numbering_of(inode: Inode) -> Option<Numbering> {
    numbering(inode.filesystem()?.magic()?)
}

/// Whether a new file in this directory can have a note.
#[inline(always)]
pub fn is_possible_in(directory: Inode) -> bool {
    numbering_of(directory).is_some()
}

impl FileId {
    const NONE: Self = Self { inode: 0, device: 0, generation: 0 };

    /// It fills in a value that exists, since an `Option` of one would have bytes that aren't
    /// initialised. The compiler copies those, which the verifier refuses.
    #[inline(always)]
    fn read(&mut self, inode: Inode) -> Option<()> {
        self.generation = match numbering_of(inode)? {
            // A terminal's number is given out again while its dead inode can still be held.
            Numbering::Memory => low_half(inode.0) as u32,
            Numbering::Disk | Numbering::BySubvolume => inode.generation()?,
        };
        self.inode = inode.number()?;
        self.device = inode.filesystem()?.device()?;
        Some(())
    }
}

global! {
    /// Climbs to the root of a btrfs subvolume, or else to no dentry.
    guard_subvolume as fn climb_to_subvolume(file: &mut Dentry) -> u32, or 0, {
        const ROOT_INODE: u64 = 256;
        repeat(MAX_PATH_DEPTH, || {
            let goes_on = *file != Dentry::NONE && file.inode_number() != ROOT_INODE;
            if goes_on {
                let parent = file.parent().unwrap_or(*file);
                *file = if parent == *file { Dentry::NONE } else { parent };
            }
            goes_on
        });
        file.inode().map_or(0, |root| low_half(root.0) as u32)
    }
}

/// A file, and what a note on it would say if the current process made one.
#[repr(C)]
pub struct Subject {
    name: Dentry,
    inode: Inode,
    id: FileId,
    note: Note,
}

impl Subject {
    /// A new name has yet to get its inode.
    #[inline(always)]
    pub fn new(name: Dentry, inode: Inode) -> Self {
        Self { name, inode, id: FileId::NONE, note: Note { uid: 0, subvolume: 0 } }
    }

    #[inline(always)]
    fn at(name: Dentry) -> Self {
        Self::new(name, name.inode().unwrap_or(Inode::NONE))
    }

    /// Returns whether the file can have a note.
    #[inline(always)]
    fn identify(&mut self) -> bool {
        if self.inode == Inode::NONE || self.id.read(self.inode).is_none() {
            return false;
        }
        self.note.uid = user();
        if numbering_of(self.inode) != Some(Numbering::BySubvolume) {
            return true;
        }
        // The kernel's own number for a subvolume lies in a module's types. Its root's address
        // serves as long as that inode stays in memory, as a mount's root does.
        self.note.subvolume = climb_to_subvolume(&mut self.name);
        self.note.subvolume != 0
    }

    #[inline(always)]
    fn is(&self, found: Option<*const Note>) -> bool {
        // SAFETY: the entry stays allocated while this program runs.
        found.is_some_and(|note| unsafe { *note } == self.note)
    }
}

#[inline(always)]
fn count_of(uid: u32) -> Option<Word> {
    NOTE_COUNTS.get_ptr_mut(uid % Mark::ACCOUNTS).map(Word)
}

global! {
    guard_make_note as pub fn make(file: &mut Subject) -> u32, or 0, {
        if file.identify()
            && let Some(count) = count_of(file.note.uid)
            && count.get() < USER_NOTES
            && NOTES.insert(file.id, file.note, BPF_NOEXIST.into()).is_ok()
        {
            count.increment();
        }
        0
    }
}

global! {
    guard_has_note as fn has_note(file: &mut Subject) -> u32, or 0, {
        u32::from(file.identify() && file.is(NOTES.get_ptr(file.id)))
    }
}

/// Whether one of the current user's agents made the file.
#[inline(always)]
pub fn is_made(file: Dentry) -> bool {
    has_note(&mut Subject::at(file)) != 0
}

global! {
    guard_end_note as pub fn end(inode: &mut Inode) -> u32, or 0, {
        let mut id = FileId::NONE;
        if id.read(*inode).is_some()
            && let Some(note) = lookup(&NOTES, &id)
            && let Some(count) = count_of(note.uid)
            && NOTES.remove(id).is_ok()
        {
            count.add(-1);
        }
        0
    }
}

/// Whether the inode's end in memory is the file's end.
#[inline(always)]
pub fn ends_with(inode: Inode) -> bool {
    inode.load_links() == 0 || numbering(inode.load_magic()) == Some(Numbering::Memory)
}

/// Whether an inode that is being put under a name is a new one, rather than one that was looked
/// up or that gets a further name. A look-up on a disk fills a dentry that isn't hashed yet.
#[inline(always)]
pub fn is_new(name: Dentry, inode: Inode) -> bool {
    let has_one_name = inode.load_is_directory() || inode.load_links() == 1;
    match numbering(inode.load_magic()) {
        None => false,
        // It comes from `O_TMPFILE`.
        Some(_) if inode.load_links() == 0 => true,
        Some(Numbering::Memory) => has_one_name,
        Some(Numbering::Disk | Numbering::BySubvolume) => has_one_name && name.load_is_hashed(),
    }
}

global! {
    /// An agent is about to give the file a further name. If it has only this one, then agents
    /// have given it all that it will have.
    guard_note_link as pub fn note_link(file: &mut Subject) -> u32, or 0, {
        if file.inode.links().is_some_and(|links| links <= 1) && file.identify() {
            let _ = LINKED.insert(file.id, file.note, 0);
        }
        0
    }
}

global! {
    /// An unguarded process is about to give the file a further name.
    guard_end_link as pub fn end_link(inode: &mut Inode) -> u32, or 0, {
        let mut id = FileId::NONE;
        u32::from(id.read(*inode).is_some() && LINKED.remove(id).is_ok())
    }
}

global! {
    guard_has_link as fn has_link(file: &mut Subject) -> u32, or 0, {
        u32::from(file.identify() && file.is(LINKED.get_ptr(file.id)))
    }
}

/// Whether an agent has begun to give the file a further name, which may have yet to show.
#[inline(always)]
pub fn may_get_link(name: Dentry, inode: Inode) -> bool {
    has_link(&mut Subject::new(name, inode)) != 0
}

/// Whether the current user's agents gave the file all its further names.
#[inline(always)]
pub fn is_linked_by_agents(file: Dentry) -> bool {
    has_link(&mut Subject::at(file)) != 0
}
