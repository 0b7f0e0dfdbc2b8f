//! Confines this process with Landlock to about what the `workspace` preset grants.

use std::fs::File;
use std::io::Error;
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};

use crate::tree::WORKSPACE;

/// The rights of Landlock's second version, which Linux 6.1 has.
const ALL: u64 = (1 << 14) - 1;
/// Execute, read a file, and list a directory.
const USE: u64 = 0b1101;
const PATH_BENEATH: i32 = 1;

#[repr(C, packed)]
struct Rule {
    access: u64,
    directory: i32,
}

fn check(result: libc::c_long) -> Result<libc::c_long> {
    ensure!(result >= 0, "Landlock: {}", Error::last_os_error());
    Ok(result)
}

pub fn restrict() -> Result<()> {
    let grants = [("/usr", USE), ("/etc", USE), ("/proc", USE), ("/dev", ALL), ("/tmp", ALL)];
    // SAFETY: the pointer is to as many bytes as the size says.
    let ruleset = check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, &ALL, 8, 0) })?;
    for (path, access) in grants.into_iter().chain([(WORKSPACE, ALL)]) {
        let directory = File::open(path)?;
        let rule = Rule { access, directory: directory.as_raw_fd() };
        // SAFETY: the rule has the layout that the kernel expects for its kind.
        check(unsafe {
            libc::syscall(libc::SYS_landlock_add_rule, ruleset, PATH_BENEATH, &rule, 0)
        })?;
    }
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset, 0) }).map(drop)
}
