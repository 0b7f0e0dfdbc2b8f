//! Carries an undo out.
//!
//! The undo is stored as a run before anything is touched, and each file is replaced in one step.
//! After a crash, the same undo goes on where it stopped, and undoing the undo goes back.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use rustix::fs::{self as sys, AtFlags, Mode, OFlags, RenameFlags, StatxFlags};
use rustix::io::Errno;

use crate::authors::Authors;
use crate::disk::{self, Needs, step};
use crate::plan::Plan;
use crate::progress::Progress;
use crate::review::Review;
use crate::run::{Run, new_id};
use crate::snapshot::{Content, Entry, Key, Stat, split};
use crate::store::{Lock, Store};

const OWNER: u32 = 0o700;

struct Applier<'a> {
    store: &'a Store,
    plan: &'a Plan,
    draft: String,
    /// The modes that directories get at the end. Until then, their owner has every right.
    modes: BTreeMap<Key, u32>,
}

fn set_mode(directory: &OwnedFd, mode: u32) -> io::Result<()> {
    step(Needs::Nothing)?;
    // fchmod(2) takes no descriptor of this kind, and a directory without rights gives no other.
    fs::set_permissions(
        format!("/proc/self/fd/{}", directory.as_raw_fd()),
        Permissions::from_mode(mode & 0o7777),
    )
}

/// Fails unless the name is still as the plan saw it.
fn verify(parent: &OwnedFd, name: &[u8], expected: Option<&Entry>) -> anyhow::Result<()> {
    let is_same = match (
        sys::statx(
            parent,
            name,
            AtFlags::SYMLINK_NOFOLLOW,
            StatxFlags::BASIC_STATS | StatxFlags::BTIME,
        ),
        expected,
    ) {
        (Err(Errno::NOENT), expected) => expected.is_none(),
        (stat, expected) => {
            expected.is_some_and(|it| stat.is_ok_and(|stat| it.stat.has_data_of(&Stat::of(&stat))))
        }
    };
    ensure!(is_same, "it was changed just now");
    Ok(())
}

impl Applier<'_> {
    /// A directory that can be written in. It is made if it is missing.
    fn directory(&mut self, path: &[u8]) -> anyhow::Result<OwnedFd> {
        let wanted =
            self.plan.result.entries.get(path).filter(|it| it.is_directory()).map(|it| it.mode);
        let directory = match disk::open_directory(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let ((above, name), mode) = (split(path), wanted.unwrap_or(OWNER));
                let parent = self.directory(above)?;
                self.drop_draft(&parent);
                step(Needs::Room)?;
                sys::mkdirat(&parent, &self.draft, Mode::RWXU)?;
                let made = disk::open_directory(&[above, b"/", self.draft.as_bytes()].concat())?;
                let put =
                    set_mode(&made, mode | OWNER).and_then(|()| self.put_draft(&parent, name));
                put.inspect_err(|_| self.drop_draft(&parent))?;
                self.modes.extend((mode & OWNER != OWNER).then(|| (path.into(), mode)));
                made
            }
            directory => directory?,
        };
        let mode = sys::fstat(&directory)?.st_mode;
        if mode & OWNER != OWNER {
            set_mode(&directory, mode | OWNER)?;
            self.modes.insert(path.into(), wanted.unwrap_or(mode));
        }
        Ok(directory)
    }

    fn drop_draft(&self, parent: &OwnedFd) {
        if step(Needs::Nothing).is_ok()
            && sys::unlinkat(parent, &self.draft, AtFlags::empty()) == Err(Errno::ISDIR)
        {
            let _ = sys::unlinkat(parent, &self.draft, AtFlags::REMOVEDIR);
        }
    }

    fn put_draft(&self, parent: &OwnedFd, name: &[u8]) -> io::Result<()> {
        step(Needs::Room)?;
        Ok(sys::renameat(parent, &self.draft, parent, name)?)
    }

    fn move_back(&mut self, from: &[u8], to: &[u8]) -> anyhow::Result<()> {
        let ((source, old), (target, new)) = (split(from), split(to));
        let (source, target) = (self.directory(source)?, self.directory(target)?);
        verify(&source, old, self.plan.result.entries.get(to))?;
        step(Needs::Room)?;
        Ok(sys::renameat_with(source, old, target, new, RenameFlags::NOREPLACE)?)
    }

    fn remove(&mut self, path: &[u8], now: &Entry) -> anyhow::Result<()> {
        let (parent, name) = (self.directory(split(path).0)?, split(path).1);
        verify(&parent, name, Some(now))?;
        step(Needs::Nothing)?;
        sys::unlinkat(
            parent,
            name,
            if now.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() },
        )?;
        self.modes.remove(path);
        Ok(())
    }

    fn write_draft(&self, parent: &OwnedFd, entry: &Entry) -> anyhow::Result<()> {
        step(Needs::Room)?;
        match &entry.content {
            Content::Link(target) => sys::symlinkat(target.as_slice(), parent, &self.draft)?,
            Content::File(hash) => {
                let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let (draft, object) = (
                    File::from(sys::openat(parent, &self.draft, flags, Mode::RUSR)?),
                    self.store.path_of(hash),
                );
                let saved =
                    File::open(&object).with_context(|| format!("opening {}", object.display()))?;
                ensure!(disk::copy(saved, &draft)? == *hash, "{} is damaged", object.display());
                step(Needs::Nothing)?;
                draft.set_permissions(Permissions::from_mode(entry.mode & 0o7777))?;
            }
            _ => bail!("the checkpoint doesn't hold it"),
        }
        Ok(())
    }

    fn restore(&mut self, path: &[u8], entry: &Entry, now: Option<&Entry>) -> anyhow::Result<()> {
        if entry.is_directory() {
            let directory = self.directory(path)?;
            if sys::fstat(&directory)?.st_mode != entry.mode {
                set_mode(&directory, entry.mode | OWNER)?;
                self.modes.insert(path.into(), entry.mode);
            }
            return Ok(());
        }
        let (parent, name) = (self.directory(split(path).0)?, split(path).1);
        self.drop_draft(&parent);
        let put = || {
            self.write_draft(&parent, entry)?;
            verify(&parent, name, now.filter(|it| !it.is_directory()))?;
            anyhow::Ok(self.put_draft(&parent, name)?)
        };
        put().inspect_err(|_| self.drop_draft(&parent))
    }

    /// Returns what failed.
    fn run(&mut self) -> BTreeMap<Key, anyhow::Error> {
        let (plan, mut failures, mut progress) =
            (self.plan, BTreeMap::new(), Progress::of_files("undoing"));
        let mut note = |path: &Key, result: anyhow::Result<()>| {
            progress.add(1);
            if let Err(error) = result {
                failures.entry(path.clone()).or_insert(error);
            }
        };
        for directory in plan.littered.iter().flat_map(|it| disk::open_directory(it)) {
            self.drop_draft(&directory);
        }
        for (from, to) in &plan.moves {
            note(to, self.move_back(from, to));
        }
        // Removals come first, since they make room.
        for (path, now) in
            plan.steps.iter().rev().filter_map(|(path, now)| Some((path, now.as_ref()?)))
        {
            if plan
                .result
                .entries
                .get(path)
                .is_none_or(|it| it.is_directory() != now.is_directory())
            {
                note(path, self.remove(path, now));
            }
        }
        for (path, now) in &plan.steps {
            if let Some(entry) = plan.result.entries.get(path) {
                note(path, self.restore(path, entry, now.as_ref()));
            }
        }
        for (path, mode) in self.modes.iter().rev() {
            note(
                path,
                disk::open_directory(path).and_then(|it| set_mode(&it, *mode)).map_err(Into::into),
            );
        }
        failures
    }
}

impl Store {
    /// Returns the undo's id, and each path that couldn't be changed with the reason.
    pub fn undo(
        &self,
        review: &Review,
        plan: &Plan,
    ) -> anyhow::Result<(String, Vec<(String, String)>)> {
        let roots = review.run.roots.clone();
        let workspace = Lock(File::open(self.directory_of(&roots.workspace))?);
        workspace.0.try_lock().context("another undo is at work here")?;
        let paths = plan.steps.keys().chain(plan.moves.iter().flat_map(|(from, to)| [from, to]));
        let by_path = paths.map(|path| (path.clone(), [String::new()].into())).collect();
        let authors =
            postcard::to_allocvec(&Authors { by_path, is_whole: true, ..Authors::default() })?;
        let mut batch = self.batch();
        let run = Run {
            id: new_id()?,
            agent: "undo".into(),
            undoes: Some(review.run.id.clone()),
            started: SystemTime::now(),
            before: batch.add_snapshot(&plan.present)?,
            after: Some(batch.add_snapshot(&plan.result)?),
            authors: Some(batch.add_bytes(&authors)?),
            roots,
        };
        batch.commit()?;
        self.write(&run)?;
        let failures =
            Applier { store: self, plan, draft: review.run.draft_name(), modes: BTreeMap::new() }
                .run();
        let failures = failures
            .into_iter()
            .map(|(path, error)| (run.roots.shown(&path), format!("{error:#}")));
        Ok((run.id.clone(), failures.collect()))
    }
}
