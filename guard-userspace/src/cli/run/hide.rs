//! Keeps a parent from seeing that its child is held.
//!
//! The kernel holds an asked command by taking its rights and sending it SIGSTOP, at the end of its
//! exec. A shell with job control would report that and go on. But a tracer hears of an exec before
//! any signal is delivered, and only the tracer sees that stop. So each process is traced for the
//! length of its exec, and one that then has the kernel's SIGSTOP pending stays where it is. The
//! controller's SIGCONT takes the SIGSTOP away, and the process goes on without ever having stopped.
//!
//! Nothing here decides anything. Wherever it fails, the SIGSTOP arrives and holds the process.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, c_uint, siginfo_t};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// How often a held process is looked at. No call waits for a signal to be taken away.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];
/// The shell says only "Killed", and a model that has no hook would try again.
const NOT_APPROVED: &str =
    "agent-guard: this command needs a person's approval and didn't get it, so it didn't run\n";

/// Asks for the signals of the whole process. `libc` lacks it for arm64.
const PEEKSIGINFO_SHARED: u32 = 1;

struct Held {
    since: Instant,
    stderr: Option<OwnedFd>,
}

#[derive(Default)]
pub struct Tracer(HashMap<i32, Held>);

fn ptrace(request: c_uint, thread: i32, data: i32) {
    // SAFETY: these requests take a number for their data, and touch none of our memory.
    unsafe { libc::ptrace(request, thread, 0usize, data as usize) };
}

/// Whether the process is to stay stopped, or `None` if it is dying.
fn is_held(pid: i32) -> Option<bool> {
    // SAFETY: all zeros is a valid value.
    let mut pending: [siginfo_t; 32] = unsafe { std::mem::zeroed() };
    let which = libc::ptrace_peeksiginfo_args {
        off: 0,
        flags: PEEKSIGINFO_SHARED,
        nr: pending.len() as i32,
    };
    // SAFETY: the kernel writes at most `nr` entries.
    let count =
        unsafe { libc::ptrace(libc::PTRACE_PEEKSIGINFO, pid, &which, pending.as_mut_ptr()) };
    let pending = &pending[..usize::try_from(count).ok()?];
    // Ctrl-C and a harness's time-out must still end it. These are delivered before SIGSTOP.
    let is_ending =
        pending.iter().any(|it| [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(&it.si_signo));
    Some(
        !is_ending
            && pending.iter().any(|it| it.si_signo == SIGSTOP && it.si_code == libc::SI_KERNEL),
    )
}

/// A full pipe must not hold up every other call, so then nothing is said.
pub fn tell(stderr: &OwnedFd, text: &str) {
    if poll(&mut [PollFd::new(stderr, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1) {
        let _ = rustix::io::write(stderr, text.as_bytes());
    }
}

pub fn stderr_of(pid: i32) -> Option<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    pidfd_getfd(process, 2, PidfdGetfdFlags::empty()).ok()
}

impl Tracer {
    /// Traces a thread that is about to exec. If that fails, it is traced until its next exec or signal.
    pub fn follow(&self, thread: i32) {
        ptrace(libc::PTRACE_SEIZE, thread, libc::PTRACE_O_TRACEEXEC);
    }

    /// Takes the status of a traced thread that has stopped.
    pub fn stopped(&mut self, pid: i32, status: i32) {
        match status >> 16 {
            libc::PTRACE_EVENT_EXEC if is_held(pid) == Some(true) => {
                self.0.insert(pid, Held { since: Instant::now(), stderr: stderr_of(pid) });
            }
            0 => ptrace(libc::PTRACE_DETACH, pid, libc::WSTOPSIG(status)),
            _ => ptrace(libc::PTRACE_DETACH, pid, 0),
        }
    }

    /// Called when a process has died of `signal`, before its parent hears of that.
    pub fn died(&mut self, pid: i32, signal: Option<i32>) {
        let stderr = self.0.remove(&pid).and_then(|held| held.stderr);
        let Some(stderr) = stderr.filter(|_| signal == Some(SIGKILL)) else { return };
        tell(&stderr, NOT_APPROVED);
    }

    /// Lets go of those that are no longer held. Returns how soon to call this again.
    pub fn release(&mut self) -> Option<Duration> {
        for (pid, _) in self.0.extract_if(|&pid, _| is_held(pid) == Some(false)) {
            ptrace(libc::PTRACE_DETACH, pid, 0);
        }
        // A remembered approval comes within moments, and a person's answer within seconds.
        let youngest = self.0.values().map(|held| held.since.elapsed()).min()?;
        Some((youngest / 4).clamp(PAUSES[0], PAUSES[1]))
    }
}
