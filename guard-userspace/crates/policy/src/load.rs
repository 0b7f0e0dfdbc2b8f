//! Finds a policy's files, and follows `extends` and `[subagents]`.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use guard_common::limits::MAX_SUBAGENT_DEPTH;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::allowance::Allowance;
use super::document::{Document, Settings, Text, Unit};
use super::error::Error;
use super::expand::{check_workspaces, expand};
use super::limits::{MAX_FILES, MAX_NAME_BYTES};
use super::pattern::Variables;
use super::presets::{preset_names, preset_text};
use super::source::Source;

/// A policy with all that it extends, free of syntax errors, and the same for every user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parsed {
    name: String,
    hash: String,
    files: Vec<PathBuf>,
    pub(super) settings: Settings,
    /// Each file once, after those that it extends.
    pub(super) units: Vec<Arc<Unit>>,
    pub(super) subagents: BTreeMap<String, Parsed>,
}

impl Parsed {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The SHA-256 of the text of every file used, in hex.
    pub fn hash(&self) -> &str {
        &self.hash
    }

    /// The real paths of the files used. Presets have none.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Whether both were read from the same text, under the same names.
    pub fn is_same(&self, other: &Self) -> bool {
        let mut units = self.units.iter().zip(&other.units);
        let mut types = self.subagents.values().zip(other.subagents.values());
        (&self.name, &self.hash, &self.files) == (&other.name, &other.hash, &other.files)
            && units.all(|(a, b)| a.source.label == b.source.label)
            && types.all(|(a, b)| a.is_same(b))
    }

    /// Whether the preset `name` is this policy or a part of it.
    pub fn extends_preset(&self, name: &str) -> bool {
        self.units.iter().any(|unit| unit.source.label.strip_suffix(".toml") == Some(name))
    }
}

/// Whether `spec` is a policy's name, rather than a path.
pub fn is_name(spec: &str) -> bool {
    !spec.is_empty() && !spec.contains('/') && !spec.starts_with('.') && !spec.ends_with(".toml")
}

/// Loads a file, or the policy of that name: `policy_dir`/NAME.toml, else the preset.
pub fn load(spec: &str, policy_dir: &Path) -> Result<Parsed, Error> {
    let mut loader = Loader::new(policy_dir);
    let unit = if is_name(spec) {
        loader.named(spec, Path::new(""), &[])?
    } else {
        loader.file(Path::new(spec))?
    };
    loader.policy(spec, &unit, &[])
}

/// Loads a policy that is held in memory, as if from a file `name`.toml.
pub fn load_text(name: &str, text: &str, policy_dir: &Path) -> Result<Parsed, Error> {
    let mut loader = Loader::new(policy_dir);
    let unit = loader.parse(Source::new(format!("<{name}>"), None, text))?;
    loader.policy(name, &unit, &[])
}

/// A subagent type's policy: its spec, and the file that the spec names.
type Types = BTreeMap<String, (Text, Arc<Unit>)>;

/// What a file and those that it extends come to.
#[derive(Clone, Default)]
struct Merged {
    settings: Settings,
    types: Types,
}

/// One policy's walk over `extends`.
#[derive(Default)]
struct Walk {
    open: Vec<Arc<Unit>>,
    done: Vec<(Arc<Unit>, Merged)>,
}

struct Loader<'a> {
    policy_dir: &'a Path,
    /// By label, so that each file is read once and has one identity.
    units: HashMap<String, Arc<Unit>>,
    visits: usize,
    allowance: Allowance,
}

impl<'a> Loader<'a> {
    fn new(policy_dir: &'a Path) -> Self {
        Self { policy_dir, units: HashMap::new(), visits: 0, allowance: Allowance::default() }
    }

    /// `outer` holds the subagent types of the policies above this one.
    fn policy(&mut self, spec: &str, top: &Arc<Unit>, outer: &[&Types]) -> Result<Parsed, Error> {
        if outer.len() > MAX_SUBAGENT_DEPTH {
            let message = format!("[subagents] nest deeper than {MAX_SUBAGENT_DEPTH} at {spec}");
            return Err(Error::new(message));
        }
        let mut walk = Walk::default();
        let Merged { settings, types } = self.visit(top, &mut walk)?;
        let units: Vec<_> = walk.done.into_iter().map(|(unit, _)| unit).collect();
        let mut files: Vec<_> = units.iter().filter_map(|unit| unit.source.path.clone()).collect();
        let mut hash = Sha256::new();
        for unit in &units {
            hash.update((unit.source.text.len() as u64).to_le_bytes());
            hash.update(&unit.source.text);
        }
        let mut subagents = BTreeMap::new();
        for (kind, (spec, unit)) in &types {
            // A type's policy often extends the file that names it. The outer entry serves both.
            let inherited = outer.iter().rev().find_map(|types| types.get(kind));
            if inherited.is_some_and(|(_, known)| Arc::ptr_eq(known, unit)) {
                continue;
            }
            let policy = self.policy(&spec.value, unit, &[outer, &[&types]].concat())?;
            hash.update(&policy.hash);
            files.extend_from_slice(&policy.files);
            subagents.insert(kind.clone(), policy);
        }
        files.sort();
        files.dedup();
        let hash = hex::encode(hash.finalize());
        Ok(Parsed { name: name_of(spec), hash, files, settings, units, subagents })
    }

    fn visit(&mut self, unit: &Arc<Unit>, walk: &mut Walk) -> Result<Merged, Error> {
        if let Some((_, merged)) = walk.done.iter().find(|(done, _)| Arc::ptr_eq(done, unit)) {
            return Ok(merged.clone());
        }
        if let Some(start) = walk.open.iter().position(|open| Arc::ptr_eq(open, unit)) {
            let cycle = walk.open[start..].iter().chain([unit]);
            let labels: Vec<_> = cycle.map(|unit| unit.source.label.as_str()).collect();
            return Err(Error::new(format!("`extends` forms a cycle: {}", labels.join(" -> "))));
        }
        self.visits += 1;
        if self.visits > MAX_FILES {
            return Err(Error::new(format!("the policy loads more than {MAX_FILES} files")));
        }
        let Unit { source, document } = &**unit;
        let mut own = Merged { settings: document.settings, types: Types::new() };
        for (kind, spec) in &document.subagents {
            let policy = self.find(&spec.value, source, &[]);
            let policy = policy.map_err(|error| error.at(source.place(&spec.span)))?;
            own.types.insert(kind.clone(), (spec.clone(), policy));
        }
        walk.open.push(unit.clone());
        let mut bases = Merged::default();
        for spec in &document.extends {
            self.find(&spec.value, source, &walk.open)
                .and_then(|base| self.visit(&base, walk))
                .and_then(|base| bases.add_sibling(base, &own.types))
                .map_err(|error| error.at(source.place(&spec.span)))?;
        }
        walk.open.pop();
        own.inherit(bases);
        walk.done.push((unit.clone(), own.clone()));
        Ok(own)
    }

    /// The file that `spec` means when `from` says it.
    fn find(&mut self, spec: &str, from: &Source, open: &[Arc<Unit>]) -> Result<Arc<Unit>, Error> {
        let directory = from.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        // A preset means the same on every host, so it only ever extends presets.
        let from_preset = from.label.strip_suffix(".toml").and_then(preset_text).is_some();
        match preset_text(spec) {
            Some(text) if from_preset => self.preset(spec, text),
            _ if is_name(spec) => self.named(spec, directory, open),
            _ => self.file(&directory.join(spec)),
        }
    }

    fn named(&mut self, name: &str, beside: &Path, open: &[Arc<Unit>]) -> Result<Arc<Unit>, Error> {
        let file = format!("{name}.toml");
        let path = self.policy_dir.join(&file);
        // Any other failure is an error: to fall back on the preset could widen the policy.
        let absent =
            path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let unit = if absent { None } else { Some(self.file(&path)?) };
        match (unit, preset_text(name)) {
            // A file that replaces a preset may extend it.
            (Some(unit), Some(text)) if open.iter().any(|open| Arc::ptr_eq(open, &unit)) => {
                self.preset(name, text)
            }
            (Some(unit), _) => Ok(unit),
            (None, Some(text)) => self.preset(name, text),
            (None, None) => {
                let (path, presets) = (path.display(), Vec::from_iter(preset_names()));
                let error =
                    Error::new(format!("no preset is called `{name}`, nor is there {path}"));
                Err(match [&file, name].into_iter().find(|file| beside.join(file).is_file()) {
                    Some(file) => error.help(format!("for the file, write ./{file}")),
                    None => error.choose_from(name, &presets),
                })
            }
        }
    }

    fn preset(&mut self, name: &str, text: &str) -> Result<Arc<Unit>, Error> {
        self.parse(Source::new(format!("{name}.toml"), None, text))
    }

    fn file(&mut self, path: &Path) -> Result<Arc<Unit>, Error> {
        self.parse(Source::read(path)?)
    }

    fn parse(&mut self, source: Source) -> Result<Arc<Unit>, Error> {
        if let Some(unit) = self.units.get(&source.label) {
            return Ok(unit.clone());
        }
        if self.units.len() == MAX_FILES {
            return Err(Error::new(format!("the policy loads more than {MAX_FILES} files")));
        }
        let unit = Arc::new(Unit { document: Document::parse(&source)?, source });
        expand(&unit, Variables::Placeholders, &mut self.allowance)?;
        check_workspaces(&unit)?;
        self.units.insert(unit.source.label.clone(), unit.clone());
        Ok(unit)
    }
}

impl Merged {
    /// Order in `extends` never matters, so where two bases disagree the stricter one holds.
    fn add_sibling(&mut self, other: Self, overridden: &Types) -> Result<(), Error> {
        self.settings.audit =
            [self.settings.audit, other.settings.audit].into_iter().flatten().min();
        for (ours, theirs) in self.settings.defaults.iter_mut().zip(other.settings.defaults) {
            *ours = theirs.max(*ours);
        }
        for (kind, theirs) in other.types {
            let ours = self.types.entry(kind.clone()).or_insert_with(|| theirs.clone());
            if !Arc::ptr_eq(&ours.1, &theirs.1) && !overridden.contains_key(&kind) {
                let message = format!("two extended policies disagree on subagent type `{kind}`");
                return Err(Error::new(message).help("choose one under [subagents] in this file"));
            }
        }
        Ok(())
    }

    fn inherit(&mut self, bases: Self) {
        self.settings.audit = self.settings.audit.or(bases.settings.audit);
        for (ours, theirs) in self.settings.defaults.iter_mut().zip(bases.settings.defaults) {
            *ours = ours.or(theirs);
        }
        for (kind, policy) in bases.types {
            self.types.entry(kind).or_insert(policy);
        }
    }
}

/// The name in events and metrics: the file's, without its directory and `.toml`.
fn name_of(spec: &str) -> String {
    let file = spec.rsplit('/').next().unwrap_or(spec);
    let name = file.strip_suffix(".toml").filter(|stem| !stem.is_empty()).unwrap_or(file);
    let name = crate::text::printable(name);
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
}
