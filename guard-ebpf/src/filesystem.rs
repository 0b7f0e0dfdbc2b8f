//! What a filesystem's type means for the names of its files.

use guard_common::limits::MAX_PATH_DEPTH;
use guard_common::maps::{SURVEY_ERRNO, SURVEY_FOLDS_CASE};
use guard_common::report::Reason;
use guard_common::table::fs_key;

use crate::kernel::{Dentry, SuperBlock, global, repeat};
use crate::maps::{FILESYSTEMS, lookup};
use crate::path_state::PathState;

pub mod magic {
    pub const ANON_INODE: u32 = 0x0904_1934;
    pub const BTRFS: u32 = 0x9123_683e;
    pub const DEVPTS: u32 = 0x1cd1;
    pub const EXT4: u32 = 0xef53;
    pub const FUSE: u32 = 0x6573_5546;
    pub const HUGETLB: u32 = 0x9584_58f6;
    pub const MQUEUE: u32 = 0x1980_0202;
    pub const NFS: u32 = 0x6969;
    pub const NSFS: u32 = 0x6e73_6673;
    pub const OVERLAY: u32 = 0x794c_7630;
    pub const PIDFS: u32 = 0x5049_4446;
    pub const PIPEFS: u32 = 0x5049_5045;
    pub const PROC: u32 = crate::kernel::PROC_MAGIC;
    pub const RAMFS: u32 = 0x8584_58f6;
    pub const SOCKFS: u32 = 0x534f_434b;
    pub const SYSFS: u32 = 0x6265_6572;
    pub const TMPFS: u32 = 0x0102_1994;
    pub const XFS: u32 = 0x5846_5342;
}

/// The table key of a filesystem, or `fs_key::NONE`.
#[inline(always)]
pub fn key_of(filesystem: SuperBlock, magic: u32) -> Option<u32> {
    Some(match magic {
        magic::PROC => fs_key::PROC,
        magic::DEVPTS => fs_key::DEVPTS,
        magic::SYSFS => fs_key::SYSFS,
        magic::MQUEUE => fs_key::MQUEUE,
        _ => lookup(&FILESYSTEMS, &filesystem.device()?).unwrap_or(fs_key::NONE),
    })
}

/// The path state of any file on a filesystem that no mount table lists.
#[inline(always)]
fn unlisted(filesystem: SuperBlock, magic: u32) -> Option<PathState> {
    use magic::*;
    let anonymous = match magic {
        PIPEFS | SOCKFS | ANON_INODE | NSFS | PIDFS => true,
        TMPFS | HUGETLB | RAMFS => {
            filesystem.is_internal()? || !filesystem.owner()?.is_initial()?
        }
        _ => false,
    };
    Some(if anonymous { PathState::ANONYMOUS } else { PathState::lost(Reason::UnknownFilesystem) })
}

/// Whether a directory changes its name only by a rename that this kernel sees.
#[inline(always)]
fn has_stable_names(magic: u32) -> bool {
    use magic::*;
    matches!(magic, EXT4 | XFS | BTRFS | TMPFS | OVERLAY)
}

/// How a filesystem tells its files apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Numbering {
    /// Its inodes stay in memory as long as they exist.
    Memory,
    /// No two files ever have the same number and generation.
    Disk,
    /// The same, within each subvolume.
    BySubvolume,
}

/// `None` if its numbers can't be trusted.
#[inline(always)]
pub fn numbering(magic: u32) -> Option<Numbering> {
    use magic::*;
    match magic {
        TMPFS | DEVPTS | MQUEUE => Some(Numbering::Memory),
        EXT4 | XFS => Some(Numbering::Disk),
        BTRFS => Some(Numbering::BySubvolume),
        _ => None,
    }
}

/// Where the paths of a tree of dentries start.
pub struct Tree {
    pub key: u32,
    /// On NFS, the address of the export that its root is. Elsewhere 0.
    pub export: u64,
    /// Whether the states of its directories may be cached.
    pub stable: bool,
}

/// The export that `root` is, if it is on NFS. There each mount brings a root of its own, and the
/// superblock's is a dummy.
#[inline(always)]
pub fn export_of(root: Dentry) -> Option<u64> {
    (root.super_block()?.magic()? == magic::NFS).then(|| root.export())?
}

/// The tree below `root`, a dentry that is its own parent, or else the path state of all its files.
#[inline(always)]
pub fn tree_at(root: Dentry) -> Option<Result<Tree, PathState>> {
    let filesystem = root.super_block()?;
    let magic = filesystem.magic()?;
    let key = key_of(filesystem, magic)?;
    if key == fs_key::NONE {
        return unlisted(filesystem, magic).map(Err);
    }
    let folds = key & fs_key::FOLDS_CASE != 0;
    if !folds && filesystem.may_fold_case()? {
        return Some(Err(PathState::lost(Reason::CaseFolding)));
    }
    let export = if magic == magic::NFS { root.export().unwrap_or(0) } else { 0 };
    if export == 0 && root != filesystem.root()? {
        return Some(Err(PathState::lost(Reason::Disconnected)));
    }
    Some(Ok(Tree { key, export, stable: !folds && has_stable_names(magic) }))
}

/// Marks the key of a filesystem that can ignore case, which mountinfo doesn't show.
#[inline(always)]
pub fn mark_case_folding(filesystem: SuperBlock) -> Option<()> {
    if filesystem.may_fold_case()? {
        let key = FILESYSTEMS.get_ptr_mut(filesystem.device()?)?;
        // SAFETY: the entry stays allocated while this program runs, and all writers agree.
        unsafe { *key |= fs_key::FOLDS_CASE };
    }
    Some(())
}

global! {
    /// The errno that answers `SURVEY_IOCTL` on a directory.
    guard_survey as pub fn survey(directory: &mut Dentry) -> i32, or SURVEY_ERRNO, {
        repeat(MAX_PATH_DEPTH, || {
            let parent = directory.parent().unwrap_or(*directory);
            core::mem::replace(directory, parent) != parent
        });
        SURVEY_ERRNO + match tree_at(*directory) {
            Some(Ok(tree)) if tree.key & fs_key::FOLDS_CASE != 0 => SURVEY_FOLDS_CASE,
            Some(Ok(_)) => 0,
            Some(Err(path_state)) => path_state.reason().into(),
            None => Reason::Internal as i32,
        }
    }
}
