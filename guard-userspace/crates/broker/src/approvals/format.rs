//! The format of approvals.json.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::SystemTime;

use guard_common::verdict::Op;
use guard_policy::{Key, Lift, Tier};
use guard_protocol::approvals::Owner;
use guard_protocol::events::timestamp;
use serde::{Deserialize, Serialize};

use super::grant::{Grant, Granted};
use super::subject::{CommandSubject, Subject};

// An unknown field may be a restriction, so a reader that ignored it would approve too much.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Document {
    version: u32,
    approvals: Vec<StoredExact>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    patterns: Vec<StoredPattern>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredPattern {
    id: String,
    uid: u32,
    agent: String,
    workspace: Option<StoredPath>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    main_workspace: Option<StoredPath>,
    op: Key,
    pattern: String,
    /// The strictest tier that it wins over.
    over: Tier,
    program: Option<StoredPath>,
    granted: Time,
    by: String,
    giver: u32,
    expires: Option<Time>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredExact {
    id: String,
    uid: u32,
    agent: String,
    workspace: Option<StoredPath>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    main_workspace: Option<StoredPath>,
    subject: StoredSubject,
    granted: Time,
    by: String,
    expires: Option<Time>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredSubject {
    Command(CommandSubject),
    Read(StoredPath),
    Write(StoredPath),
    Delete(StoredPath),
    Exec(StoredPath),
    Connect(String),
    Request(String),
    Push(String),
}

/// JSON strings can't hold every path.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredPath {
    Text(String),
    Bytes(Vec<u8>),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Time(SystemTime);

impl From<Time> for String {
    fn from(time: Time) -> Self {
        timestamp(time.0)
    }
}

impl TryFrom<String> for Time {
    type Error = humantime::TimestampError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_rfc3339(&text).map(Self)
    }
}

impl From<PathBuf> for StoredPath {
    fn from(path: PathBuf) -> Self {
        let text = path.into_os_string().into_string();
        text.map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

impl From<StoredPath> for PathBuf {
    fn from(path: StoredPath) -> Self {
        match path {
            StoredPath::Text(text) => text.into(),
            StoredPath::Bytes(bytes) => OsString::from_vec(bytes).into(),
        }
    }
}

impl Document {
    /// Leaves out the once-only grants.
    pub fn of(version: u32, grants: &[Grant]) -> io::Result<Self> {
        let mut document = Self { version, approvals: Vec::new(), patterns: Vec::new() };
        for Grant { id, owner, what, granted, by, expires, .. } in
            grants.iter().filter(|it| !it.once).cloned()
        {
            let (uid, agent, granted, expires) =
                (owner.uid, owner.agent, Time(granted), expires.map(Time));
            let [workspace, main_workspace] =
                [owner.workspace, owner.main_workspace].map(|it| it.map(Into::into));
            let subject = match what {
                Granted::Exact(subject) => subject.try_into()?,
                Granted::Pattern { lift, program, giver } => {
                    let (op, pattern, over, program) =
                        (lift.key(), lift.pattern().into(), lift.over(), program.map(Into::into));
                    document.patterns.push(StoredPattern {
                        id,
                        uid,
                        agent,
                        workspace,
                        main_workspace,
                        op,
                        pattern,
                        over,
                        program,
                        granted,
                        by,
                        giver,
                        expires,
                    });
                    continue;
                }
            };
            document.approvals.push(StoredExact {
                id,
                uid,
                agent,
                workspace,
                main_workspace,
                subject,
                granted,
                by,
                expires,
            });
        }
        Ok(document)
    }

    pub fn grants(self) -> Result<Vec<Grant>, guard_policy::Error> {
        // Each kind has these fields itself, since serde can't both flatten and refuse unknown ones.
        macro_rules! grant {
            ($it:ident, $what:expr) => {{
                let (workspace, main_workspace) =
                    ($it.workspace.map(Into::into), $it.main_workspace.map(Into::into));
                let owner = Owner { uid: $it.uid, agent: $it.agent, workspace, main_workspace };
                let (granted, expires) = ($it.granted.0, $it.expires.map(|time| time.0));
                Ok(Grant {
                    id: $it.id,
                    owner,
                    what: $what,
                    granted,
                    by: $it.by,
                    expires,
                    once: false,
                })
            }};
        }
        let exact =
            self.approvals.into_iter().map(|it| grant!(it, Granted::Exact(it.subject.into())));
        let patterns = self.patterns.into_iter().map(|it| {
            let (lift, program) =
                (Lift::new(it.op, &it.pattern, it.over)?, it.program.map(Into::into));
            grant!(it, Granted::Pattern { lift, program, giver: it.giver })
        });
        exact.chain(patterns).collect()
    }
}

impl TryFrom<Subject> for StoredSubject {
    type Error = io::Error;

    fn try_from(subject: Subject) -> io::Result<Self> {
        Ok(match subject {
            Subject::Command(command) => Self::Command(command),
            Subject::Connect { target } => Self::Connect(target),
            Subject::Web { op: Op::Push, target } => Self::Push(target),
            Subject::Web { target, .. } => Self::Request(target),
            Subject::File { op: Op::Read, path } => Self::Read(path.into()),
            Subject::File { op: Op::Write, path } => Self::Write(path.into()),
            Subject::File { op: Op::Delete, path } => Self::Delete(path.into()),
            Subject::File { op: Op::Exec, path } => Self::Exec(path.into()),
            Subject::File { op, .. } => {
                return Err(io::Error::other(format!("{} is no file operation", op.name())));
            }
        })
    }
}

impl From<StoredSubject> for Subject {
    fn from(subject: StoredSubject) -> Self {
        let file = |op, path: StoredPath| Self::File { op, path: path.into() };
        match subject {
            StoredSubject::Command(command) => Self::Command(command),
            StoredSubject::Connect(target) => Self::Connect { target },
            StoredSubject::Request(target) => Self::Web { op: Op::Request, target },
            StoredSubject::Push(target) => Self::Web { op: Op::Push, target },
            StoredSubject::Read(path) => file(Op::Read, path),
            StoredSubject::Write(path) => file(Op::Write, path),
            StoredSubject::Delete(path) => file(Op::Delete, path),
            StoredSubject::Exec(path) => file(Op::Exec, path),
        }
    }
}
