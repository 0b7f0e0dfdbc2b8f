//! The policies that root provides: presets, the policy directory and the ceiling.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, ensure};

use guard_policy::{self as policy, Context, Parsed, Recent, Resolved};
use guard_protocol::config::Config;
use guard_sys::users::User;

pub struct Library {
    dir: PathBuf,
    /// The last good version of each file in the directory.
    files: BTreeMap<String, Arc<Parsed>>,
    presets: HashMap<String, Arc<Parsed>>,
    ceiling: Option<Parsed>,
    /// Lets scopes with equal policies share one copy.
    resolved: HashSet<Arc<Resolved>>,
    recent: Recent,
}

/// Whether nobody but root can have written a policy's files.
pub fn is_roots(files: &[PathBuf]) -> bool {
    files.iter().all(|file| file.metadata().is_ok_and(|it| it.uid() == 0 && it.mode() & 0o002 == 0))
}

fn names_in(dir: &Path) -> anyhow::Result<Vec<String>> {
    let entries = match std::fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("reading {}", dir.display()))?,
    };
    let files = entries.flatten().flat_map(|entry| entry.file_name().into_string());
    let names = files.filter_map(|file| Some(file.strip_suffix(".toml")?.to_owned()));
    Ok(names.filter(|name| policy::is_name(name) && !name.starts_with('.')).collect())
}

impl Library {
    /// Reads everything. A bad ceiling is an error; the other bad files are listed.
    pub fn load(config: &Config) -> anyhow::Result<(Self, Vec<policy::Error>)> {
        let dir = config.policy_dir.clone();
        let ceiling = config.ceiling().map(|spec| policy::load(spec, &dir)).transpose()?;
        if let Some(ceiling) = &ceiling {
            let anywhere = Context::discover(Path::new("/home"), Some(Path::new("/usr")))?;
            ensure!(
                !ceiling.resolve(&anywhere)?.asks(),
                "the ceiling {} asks, but no approval lifts the ceiling: allow or deny instead",
                ceiling.name()
            );
        }
        let (mut files, mut errors) = (BTreeMap::new(), Vec::new());
        for name in names_in(&dir)? {
            match policy::load(&name, &dir) {
                Ok(parsed) => drop(files.insert(name, Arc::new(parsed))),
                Err(error) => errors.push(error),
            }
        }
        let (presets, resolved, recent) = Default::default();
        Ok((Self { dir, files, presets, ceiling, resolved, recent }, errors))
    }

    /// The policy of that name or file as it is now. If it has gone bad, that is added to
    /// `notices` and the last good version is used.
    pub fn get(&mut self, spec: &str, notices: &mut Vec<String>) -> anyhow::Result<Arc<Parsed>> {
        if !policy::is_name(spec) {
            let parsed = policy::load(spec, &self.dir)?;
            ensure!(is_roots(parsed.files()), "{spec} no longer belongs to root alone");
            return Ok(parsed.into());
        }
        let in_dir = self.dir.join(format!("{spec}.toml")).symlink_metadata().is_ok();
        if !in_dir && let Some(preset) = self.presets.get(spec) {
            return Ok(preset.clone());
        }
        match policy::load(spec, &self.dir).map(Arc::new) {
            Ok(parsed) if in_dir => {
                self.files.insert(spec.to_owned(), parsed.clone());
                Ok(parsed)
            }
            Ok(parsed) => {
                self.presets
                    .extend(parsed.files().is_empty().then(|| (spec.into(), parsed.clone())));
                Ok(parsed)
            }
            Err(error) => {
                let Some(good) = self.files.get(spec).filter(|_| in_dir) else {
                    return Err(error.into());
                };
                notices.push(format!("using the last good version of {spec}: {error}"));
                Ok(good.clone())
            }
        }
    }

    /// Resolves with the user's rights, since the context's paths are the user's to name.
    pub fn resolve(
        &mut self,
        parsed: &Parsed,
        user: &User,
        context: &Context,
    ) -> anyhow::Result<Arc<Resolved>> {
        let resolved = user.act(|| self.recent.resolve(parsed, context))??;
        Ok(self.share(resolved))
    }

    /// The ceiling for one agent. Its `~` is the account's home, whatever the caller says.
    pub fn ceiling(
        &mut self,
        user: &User,
        context: &Context,
    ) -> anyhow::Result<Option<Arc<Resolved>>> {
        let Some(ceiling) = &self.ceiling else { return Ok(None) };
        let resolved = user.act(|| {
            let home = Context::discover(&user.home, None)?.home;
            self.recent.resolve(ceiling, &Context { home, ..context.clone() })
        })?;
        Ok(Some(self.share(resolved.context("in the administrator's ceiling")?)))
    }

    pub fn share(&mut self, policy: Arc<Resolved>) -> Arc<Resolved> {
        if let Some(shared) = self.resolved.get(&policy) {
            return shared.clone();
        }
        self.resolved.retain(|shared| Arc::strong_count(shared) > 1);
        self.resolved.insert(policy.clone());
        policy
    }

    /// The name and hash of each file and of the ceiling.
    pub fn hashes(&self) -> BTreeMap<String, String> {
        let files = self.files.iter().map(|(name, parsed)| (name.as_str(), parsed.hash()));
        let ceiling = self.ceiling.iter().map(|parsed| ("ceiling", parsed.hash()));
        files.chain(ceiling).map(|(name, hash)| (name.to_owned(), hash.to_owned())).collect()
    }
}
