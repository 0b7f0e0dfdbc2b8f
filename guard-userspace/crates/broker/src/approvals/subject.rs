//! Who asks, and for what.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use std::sync::Arc;

use guard_common::verdict::Op;
use guard_sys::process::Process;
use serde::{Deserialize, Serialize};

use guard_policy::text::from_bytes;
use guard_protocol::approvals::Owner;

/// A process that the kernel stopped before its first instruction.
#[derive(Clone)]
pub struct Held {
    pub process: Arc<Process>,
    /// The resolved program or script.
    pub program: PathBuf,
}

/// What an approval is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Command(CommandSubject),
    File {
        op: Op,
        path: PathBuf,
    },
    /// `target` is as in events: `ADDR:PORT`, `HOST:PORT`, `unix:PATH` or `unix:@NAME`.
    Connect {
        target: String,
    },
    /// A request or a push, as in events.
    Web {
        op: Op,
        target: String,
    },
}

/// A command as [`inspect`](super::inspect::inspect) found it. Only `digest` identifies it; the rest is
/// for people, so that no secret from an argument needs to be stored.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandSubject {
    /// SHA-256 over everything that an approval binds.
    pub(super) digest: String,
    /// The resolved program and its arguments, redacted.
    pub(super) line: String,
    pub(super) directory: String,
    /// What else a person should know before answering.
    pub(super) notes: Vec<String>,
    /// `line` with its secrets, if it has any.
    #[serde(skip)]
    pub(super) unredacted: Option<String>,
    /// The command runs code that can't be hashed, so it can't be remembered.
    #[serde(skip)]
    pub(super) once_only: bool,
    /// `line` is only the start of the command.
    #[serde(skip)]
    pub(super) cut: bool,
}

impl PartialEq for CommandSubject {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Subject {
    pub(super) fn command(&self) -> Option<&CommandSubject> {
        match self {
            Self::Command(command) => Some(command),
            _ => None,
        }
    }

    pub(super) fn is_command(&self) -> bool {
        self.command().is_some()
    }

    pub(super) fn op(&self) -> Op {
        match self {
            Self::Command(_) => Op::Command,
            Self::File { op, .. } | Self::Web { op, .. } => *op,
            Self::Connect { .. } => Op::Connect,
        }
    }

    pub(super) fn target(&self) -> String {
        match self {
            Self::Command(command) => command.line.clone(),
            Self::File { path, .. } => path_text(path),
            Self::Connect { target } | Self::Web { target, .. } => target.clone(),
        }
    }
}

pub(super) fn path_text(path: &Path) -> String {
    from_bytes(path.as_os_str().as_bytes())
}

pub(super) fn may_manage(uid: u32, owner: &Owner) -> bool {
    uid == 0 || uid == owner.uid
}
