//! What a filesystem's type means for the names of its files.

use guard_common::report::Reason;
use guard_common::table::fs_key;

use crate::kernel::SuperBlock;
use crate::maps::{FILESYSTEMS, lookup};
use crate::place::Place;

mod magic {
    pub const ANON_INODE: u32 = 0x0904_1934;
    pub const BTRFS: u32 = 0x9123_683e;
    pub const CIFS: u32 = 0xff53_4d42;
    pub const DEVPTS: u32 = 0x1cd1;
    pub const EXFAT: u32 = 0x2011_bab0;
    pub const EXT4: u32 = 0xef53;
    pub const HUGETLB: u32 = 0x9584_58f6;
    pub const MQUEUE: u32 = 0x1980_0202;
    pub const MSDOS: u32 = 0x4d44;
    pub const NSFS: u32 = 0x6e73_6673;
    pub const OVERLAY: u32 = 0x794c_7630;
    pub const PIDFS: u32 = 0x5049_4446;
    pub const PIPEFS: u32 = 0x5049_5045;
    pub const PROC: u32 = 0x9fa0;
    pub const RAMFS: u32 = 0x8584_58f6;
    pub const SMB2: u32 = 0xfe53_4d42;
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

/// The place of any file on a filesystem that no mount table lists.
#[inline(always)]
pub fn unlisted(filesystem: SuperBlock, magic: u32) -> Option<Place> {
    use magic::*;
    let anonymous = match magic {
        PIPEFS | SOCKFS | ANON_INODE | NSFS | PIDFS => true,
        TMPFS | HUGETLB | RAMFS => {
            filesystem.is_internal()? || !filesystem.owner()?.is_initial()?
        }
        _ => false,
    };
    Some(if anonymous { Place::ANONYMOUS } else { Place::lost(Reason::UnknownFilesystem) })
}

/// Whether other spellings of a name lead to the same file, in every directory.
#[inline(always)]
pub fn always_folds_case(magic: u32) -> bool {
    use magic::*;
    matches!(magic, MSDOS | EXFAT | CIFS | SMB2)
}

/// Elsewhere a directory can change its name without a rename that this kernel sees.
#[inline(always)]
pub fn has_stable_names(magic: u32) -> bool {
    use magic::*;
    matches!(magic, EXT4 | XFS | BTRFS | TMPFS | OVERLAY)
}
