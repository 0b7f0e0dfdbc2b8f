//! Writes to a person's terminal, as write(1) does.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use guard_policy::text::printable;

/// The same is said again after this long; for a program that has no terminal, after the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(600)];
/// No more is said to one user while so many pauses last.
const AT_ONCE: usize = 8;
/// The inode of /dev/pts/0.
const FIRST_INODE: u64 = 3;

/// By user, what has been said lately and until when it isn't repeated.
#[derive(Default)]
pub struct Terminals(HashMap<u32, Vec<(PathBuf, u64, Instant)>>);

/// The number of the one with that inode, or else of the one in which the user last typed.
fn terminal(uid: u32, inode: u64) -> Option<u32> {
    let all = fs::read_dir("/dev/pts").ok()?.flatten().flat_map(|it| it.metadata());
    let own = all.filter(|it| it.uid() == uid && it.ino() >= FIRST_INODE);
    Some((own.max_by_key(|it| (it.ino() == inode, it.atime()))?.ino() - FIRST_INODE) as u32)
}

impl Terminals {
    /// Says why a program, whose terminal has that inode, was refused a file.
    pub fn tell(&mut self, uid: u32, inode: u64, file: &Path, text: &str) {
        let (now, said) = (Instant::now(), self.0.entry(uid).or_default());
        said.retain(|it| now < it.2);
        let alike = || said.iter().filter(|it| (it.1 == 0) == (inode == 0));
        if alike().count() >= AT_ONCE || alike().any(|it| (&*it.0, it.1) == (file, inode)) {
            return;
        }
        said.push((file.into(), inode, now + PAUSES[usize::from(inode == 0)]));
        let text = printable(text);
        tracing::warn!("uid {uid}: {text}");
        terminal(uid, inode).map(|number| guard_enforcer::requests::tell(number, text));
    }
}
