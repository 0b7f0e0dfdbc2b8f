//! Remembered approvals on disk: one JSON file, replaced in a single step.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use guard_common::verdict::Op;
use serde::{Deserialize, Serialize};

use super::subject::{CommandSubject, Owner, Subject};
use super::timestamp;

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Approval {
    /// The id of the request that it answered.
    pub id: String,
    pub owner: Owner,
    pub subject: Subject,
    pub granted: SystemTime,
    pub by: String,
    pub expires: Option<SystemTime>,
    /// Never stored: a crash right after its use would bring it back.
    pub once: bool,
}

impl Approval {
    pub fn covers(&self, owner: &Owner, subject: &Subject) -> bool {
        self.owner == *owner && self.subject == *subject
    }

    pub fn in_force(&self, now: SystemTime) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{}: {cause}", path.display())]
    Format { path: PathBuf, cause: serde_json::Error },
    #[error("{} has version {version}, and this agent-guard reads version {VERSION}", path.display())]
    Version { path: PathBuf, version: u32 },
    #[error("{} could not be loaded: repair or remove it, then restart the daemon", path.display())]
    NotLoaded { path: PathBuf },
}

pub(super) struct Store {
    path: PathBuf,
    /// A file that we couldn't read is never replaced.
    loaded: bool,
}

/// The next content of the store, already on disk under another name.
#[must_use]
pub(super) struct Prepared<'a>(&'a Store);

impl Store {
    pub fn new(dir: &Path) -> Result<Self, Error> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        made.map_err(|cause| Error::Io { path: dir.into(), cause })?;
        Ok(Self { path: dir.join("approvals.json"), loaded: false })
    }

    pub fn load(&mut self) -> Result<Vec<Approval>, Error> {
        let approvals = match fs::read(&self.path) {
            Ok(bytes) => self.parse(&bytes)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            Err(error) => return Err(self.io_error(error)),
        };
        self.loaded = true;
        Ok(approvals)
    }

    fn parse(&self, bytes: &[u8]) -> Result<Vec<Approval>, Error> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let malformed = |cause| Error::Format { path: self.path.clone(), cause };
        let Header { version } = serde_json::from_slice(bytes).map_err(malformed)?;
        if version != VERSION {
            return Err(Error::Version { path: self.path.clone(), version });
        }
        let document: Document = serde_json::from_slice(bytes).map_err(malformed)?;
        Ok(document.approvals.into_iter().map(Approval::from).collect())
    }

    /// Does all that can fail for want of space.
    pub fn prepare(&self, approvals: &[Approval]) -> Result<Prepared<'_>, Error> {
        if !self.loaded {
            return Err(Error::NotLoaded { path: self.path.clone() });
        }
        let write = || {
            let lasting = approvals.iter().filter(|approval| !approval.once);
            let approvals = lasting.map(Record::try_from).collect::<io::Result<_>>()?;
            let mut bytes = serde_json::to_vec_pretty(&Document { version: VERSION, approvals })?;
            bytes.push(b'\n');
            let mut options = File::options();
            let mut file =
                options.write(true).create(true).truncate(true).mode(0o600).open(self.draft())?;
            file.write_all(&bytes)?;
            file.sync_all()
        };
        write().map_err(|error| self.io_error(error))?;
        Ok(Prepared(self))
    }

    fn draft(&self) -> PathBuf {
        self.path.with_extension("json.new")
    }

    fn io_error(&self, cause: io::Error) -> Error {
        Error::Io { path: self.path.clone(), cause }
    }
}

impl Prepared<'_> {
    pub fn commit(self) -> Result<(), Error> {
        let store = self.0;
        fs::rename(store.draft(), &store.path)
            .and_then(|()| File::open(store.path.with_file_name("."))?.sync_all())
            .map_err(|error| store.io_error(error))
    }
}

// An unknown field may be a restriction, so a reader that ignored it would approve too much.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: u32,
    approvals: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    id: String,
    uid: u32,
    agent: String,
    workspace: Option<StoredPath>,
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

impl TryFrom<&Approval> for Record {
    type Error = io::Error;

    fn try_from(approval: &Approval) -> io::Result<Self> {
        let Approval { id, owner, subject, granted, by, expires, once: _ } = approval.clone();
        let subject = match subject {
            Subject::Command(command) => StoredSubject::Command(command),
            Subject::Connect { target } => StoredSubject::Connect(target),
            Subject::File { op: Op::Read, path } => StoredSubject::Read(path.into()),
            Subject::File { op: Op::Write, path } => StoredSubject::Write(path.into()),
            Subject::File { op: Op::Delete, path } => StoredSubject::Delete(path.into()),
            Subject::File { op: Op::Exec, path } => StoredSubject::Exec(path.into()),
            Subject::File { op, .. } => {
                return Err(io::Error::other(format!("{} is no file operation", op.name())));
            }
        };
        Ok(Self {
            id,
            uid: owner.uid,
            agent: owner.agent,
            workspace: owner.workspace.map(Into::into),
            subject,
            granted: Time(granted),
            by,
            expires: expires.map(Time),
        })
    }
}

impl From<Record> for Approval {
    fn from(record: Record) -> Self {
        let Record { id, uid, agent, workspace, subject, granted, by, expires } = record;
        let file = |op, path: StoredPath| Subject::File { op, path: path.into() };
        let subject = match subject {
            StoredSubject::Command(command) => Subject::Command(command),
            StoredSubject::Connect(target) => Subject::Connect { target },
            StoredSubject::Read(path) => file(Op::Read, path),
            StoredSubject::Write(path) => file(Op::Write, path),
            StoredSubject::Delete(path) => file(Op::Delete, path),
            StoredSubject::Exec(path) => file(Op::Exec, path),
        };
        Self {
            id,
            owner: Owner { uid, agent, workspace: workspace.map(Into::into) },
            subject,
            granted: granted.0,
            by,
            expires: expires.map(|time| time.0),
            once: false,
        }
    }
}
