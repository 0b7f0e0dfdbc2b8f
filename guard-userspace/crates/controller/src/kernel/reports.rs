//! Reads the records of the ring buffer.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use guard_common::report::{Reason, Report};
use guard_common::verdict::{Op, Verdict};

use guard_sys::mounts::export_path;

/// A report with its payload taken apart.
#[derive(Clone, Debug)]
pub struct Decoded<'a> {
    pub head: Report,
    pub op: Op,
    pub verdict: Verdict,
    pub reason: Reason,
    /// The names of the target, as the kernel sent them.
    pub target: &'a [u8],
    exe: &'a [u8],
    pub text: &'a [u8],
    /// Everything but the time: equal for a repeat.
    pub identity: &'a [u8],
}

/// The path within a filesystem, from names that run upwards.
fn path(names: &[u8]) -> PathBuf {
    let mut downwards = names.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty()).peekable();
    // Only an NFS export has a slash, and it comes first.
    let export = downwards.next_if(|name| name.contains(&b'/')).and_then(export_path);
    let mut path = Vec::with_capacity(names.len() + 1);
    path.extend_from_slice(export.map_or(b"/", |it| it.as_os_str().as_bytes()));
    for name in downwards {
        if path.last() != Some(&b'/') {
            path.push(b'/');
        }
        path.extend_from_slice(name);
    }
    OsString::from_vec(path).into()
}

impl<'a> Decoded<'a> {
    pub fn new(record: &'a [u8]) -> Option<Self> {
        let (head, payload) = record.split_first_chunk::<{ size_of::<Report>() }>()?;
        // SAFETY: a report is integers without padding, and there are enough bytes.
        let head = unsafe { head.as_ptr().cast::<Report>().read_unaligned() };
        let [target_end, exe_end, end] =
            [head.target_end, head.exe_end, head.text_end].map(|end| end as usize);
        Some(Self {
            head,
            op: *Op::ALL.get(usize::from(head.op))?,
            verdict: (Verdict::REPORTED.into_iter().chain([Verdict::Allow]))
                .nth(head.verdict.into())?,
            reason: *Reason::ALL.get(usize::from(head.reason))?,
            target: payload.get(..target_end)?,
            exe: payload.get(target_end..exe_end)?,
            text: payload.get(exe_end..end)?,
            identity: record.get(size_of::<u64>()..size_of::<Report>() + end)?,
        })
    }

    /// Takes the pid out of a record, so that its repeats by other processes are equal to it.
    pub fn take_pid(record: &mut [u8]) -> Option<u32> {
        let pid = record.get_mut(std::mem::offset_of!(Report, pid)..)?.first_chunk_mut()?;
        Some(u32::from_ne_bytes(std::mem::take(pid)))
    }

    pub fn has(&self, flag: u16) -> bool {
        self.head.flags & flag != 0
    }

    /// The target's device and its path within that filesystem, if it is a file.
    pub fn target(&self) -> Option<(u32, PathBuf)> {
        (self.head.target_device != 0).then(|| (self.head.target_device, path(self.target)))
    }

    pub fn exe(&self) -> (u32, PathBuf) {
        (self.head.exe_device, path(self.exe))
    }
}
