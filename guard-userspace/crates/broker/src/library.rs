//! The policies that root provides: presets, the policy directory and the ceiling.
//!
//! Everything here that gives a policy reads files, and so is called off the event loop.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, ensure};
use guard_policy::{self as policy, Context, Parsed, System};
use guard_protocol::config::Config;
use guard_protocol::paths;

use crate::files::{self, AsRoot};
use crate::sync::lock;

pub struct Library {
    pub dir: PathBuf,
    /// The last good version of each file in the directory.
    files: Mutex<BTreeMap<String, Arc<Parsed>>>,
    presets: Mutex<HashMap<String, Arc<Parsed>>>,
    pub ceiling: Option<Arc<Parsed>>,
}

/// Whether nobody but root can have written a policy's files.
pub(crate) fn is_roots(files: &[PathBuf]) -> bool {
    files.iter().all(|file| files::look(file).is_ok_and(|it| it.uid == 0 && it.mode & 0o002 == 0))
}

fn names_in(dir: &Path, required: bool) -> anyhow::Result<Vec<String>> {
    let unreadable = || format!("reading the policy directory {}", dir.display());
    let entries = match files::list(dir) {
        // A link to nowhere was put there for a reason.
        Err(error)
            if error.kind() == ErrorKind::NotFound && !required && AsRoot.lstat(dir).is_err() =>
        {
            return Ok(Vec::new());
        }
        entries => entries.with_context(unreadable)?,
    };
    let files = entries
        .into_iter()
        .filter_map(|it| Some(Path::new(&it.path).file_name()?.to_str()?.to_owned()));
    let names = files.filter_map(|file| Some(file.strip_suffix(".toml")?.to_owned()));
    Ok(names.filter(|name| policy::is_name(name) && !name.starts_with('.')).collect())
}

/// A user and a project, for trying a policy that is meant for anybody.
pub fn typical_context() -> Context {
    let (workspace, git) = ("/home/USER/PROJECT", Some(PathBuf::from("/home/USER/PROJECT/.git")));
    let (home, workspace) = ("/home/USER".into(), Some(workspace.into()));
    Context { home, workspace, git_dir: git.clone(), git_common_dir: git, ..Context::default() }
}

impl Library {
    /// Reads everything. A bad ceiling or a missing directory is an error, and the other bad files
    /// are listed. Only the default directory may be missing, unless `earlier` had files from it.
    pub fn load(
        config: &Config,
        earlier: Option<&Self>,
    ) -> anyhow::Result<(Self, Vec<policy::Error>)> {
        let dir = config.policy_dir.clone();
        let had_files = earlier.is_some_and(|it| it.dir == dir && !lock(&it.files).is_empty());
        let names = names_in(&dir, had_files || dir != Path::new(paths::POLICY_DIR))?;
        let ceiling =
            config.ceiling(&AsRoot).map(|spec| policy::load(spec, &dir, &AsRoot)).transpose()?;
        ceiling.iter().try_for_each(|it| it.resolve(&typical_context(), &AsRoot).map(drop))?;
        let (mut files, mut errors) = (BTreeMap::new(), Vec::new());
        for name in names {
            match policy::load(&name, &dir, &AsRoot) {
                Ok(parsed) => drop(files.insert(name, Arc::new(parsed))),
                Err(error) => errors.push(error),
            }
        }
        let (files, ceiling) = (Mutex::new(files), ceiling.map(Arc::new));
        Ok((Self { dir, files, presets: Mutex::default(), ceiling }, errors))
    }

    /// The policy of that name or file as it is now. If it has gone bad, or its whole directory
    /// has gone, that is added to `notices` and the last good version is used.
    pub(crate) fn get(&self, spec: &str, notices: &mut Vec<String>) -> anyhow::Result<Arc<Parsed>> {
        if !policy::is_name(spec) {
            let parsed = policy::load(spec, &self.dir, &AsRoot)?;
            ensure!(is_roots(parsed.files()), "{spec} no longer belongs to root alone");
            return Ok(parsed.into());
        }
        let last_good = || lock(&self.files).get(spec).cloned();
        let in_dir = AsRoot.lstat(&self.dir.join(format!("{spec}.toml"))).is_ok();
        if !in_dir && let Some(good) = last_good().filter(|_| files::list(&self.dir).is_err()) {
            notices.push(format!(
                "using the last good version of {spec}: {} is missing",
                self.dir.display()
            ));
            return Ok(good);
        }
        if !in_dir && let Some(preset) = lock(&self.presets).get(spec) {
            return Ok(preset.clone());
        }
        match policy::load(spec, &self.dir, &AsRoot).map(Arc::new) {
            Ok(parsed) if in_dir => {
                lock(&self.files).insert(spec.to_owned(), parsed.clone());
                Ok(parsed)
            }
            Ok(parsed) => {
                lock(&self.presets)
                    .extend(parsed.files().is_empty().then(|| (spec.into(), parsed.clone())));
                Ok(parsed)
            }
            Err(error) => {
                let Some(good) = last_good().filter(|_| in_dir) else { return Err(error.into()) };
                notices.push(format!("using the last good version of {spec}: {error}"));
                Ok(good)
            }
        }
    }

    /// The directory's policies by name.
    pub fn files(&self) -> BTreeMap<String, Arc<Parsed>> {
        lock(&self.files).clone()
    }

    /// What an administrator should hear.
    pub fn warnings(&self) -> Vec<String> {
        let is_ceiling = |file: &Parsed| {
            self.ceiling
                .as_ref()
                .is_some_and(|ceiling| file.files().iter().all(|it| ceiling.files().contains(it)))
        };
        let idle =
            self.files().into_iter().filter(|(_, it)| it.limits_workspaces() && !is_ceiling(it));
        let idle = idle
            .map(|(name, _)| format!("{name} has `workspaces`, which holds only in the ceiling"));
        self.ceiling.iter().filter_map(|ceiling| ceiling.ceiling_warning()).chain(idle).collect()
    }

    /// The name and hash of each file and of the ceiling.
    pub(crate) fn hashes(&self) -> BTreeMap<String, String> {
        let ceiling = self.ceiling.clone().map(|parsed| ("ceiling".to_owned(), parsed));
        self.files()
            .into_iter()
            .chain(ceiling)
            .map(|(name, it)| (name, it.hash().to_owned()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_directory_is_an_error_and_its_policies_stay() {
        let top = tempfile::tempdir().unwrap();
        let config = Config { policy_dir: top.path().join("policies"), ..Config::default() };
        std::fs::create_dir(&config.policy_dir).unwrap();
        std::fs::write(config.policy_dir.join("workspace.toml"), "version = 1").unwrap();
        let (library, _) = Library::load(&config, None).unwrap();
        std::fs::remove_dir_all(&config.policy_dir).unwrap();

        let error = Library::load(&config, Some(&library)).err().unwrap();
        assert!(error.to_string().contains(config.policy_dir.to_str().unwrap()), "{error}");
        let mut notices = Vec::new();
        assert_eq!(
            library.get("workspace", &mut notices).unwrap().files().len(),
            1,
            "not the preset"
        );
        assert_eq!(notices.len(), 1);
    }
}
