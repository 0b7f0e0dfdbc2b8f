//! Finds a policy's files, and follows `extends` and `[subagents]`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::path::{Component, Path};
use std::sync::Arc;

use guard_common::limits::MAX_SUBAGENT_DEPTH;
use sha2::{Digest, Sha256};

use crate::discovery::Discovery;
use crate::document::{Document, Settings, Text, Unit};
use crate::env::EnvRules;
use crate::error::Error;
use crate::expand::{Expansion, check_workspaces};
use crate::limits::{MAX_FILES, MAX_NAME_BYTES};
use crate::parsed::Parsed;
use crate::pattern::Variables;
use crate::presets::{preset_names, preset_of_label, preset_text};
use crate::quota::Quota;
use crate::source::{SavedFile, Source};
use crate::substitute::Substitution;
use crate::system::{EmptySystem, System};
use crate::text::printable;

/// Whether `spec` is a policy's name, rather than a path.
pub fn is_name(spec: &str) -> bool {
    !spec.is_empty() && !spec.contains('/') && !spec.starts_with('.') && !spec.ends_with(".toml")
}

/// Loads a file, or the policy of that name: `policy_dir`/NAME.toml, else the preset.
pub fn load(spec: &str, policy_dir: &Path, system: &dyn System) -> Result<Parsed, Error> {
    Loader::new(policy_dir, system).load(spec)
}

/// As [`load`], and also returns a copy of each file that it read outside `policy_dir`.
pub(crate) fn load_and_save(
    spec: &str,
    policy_dir: &Path,
    system: &dyn System,
) -> Result<Vec<SavedFile>, Error> {
    let mut loader = Loader { copies: Copies::Save(Vec::new()), ..Loader::new(policy_dir, system) };
    loader.load(spec)?;
    Ok(if let Copies::Save(files) = loader.copies { files } else { Vec::new() })
}

/// As [`load`], but outside `policy_dir` it reads only these copies.
pub(crate) fn load_saved(
    spec: &str,
    files: &[SavedFile],
    policy_dir: &Path,
    system: &dyn System,
) -> Result<Parsed, Error> {
    Loader { copies: Copies::Use(files), ..Loader::new(policy_dir, system) }.load(spec)
}

pub(crate) fn too_many_files() -> Error {
    Error::new(format!("the policy loads more than {MAX_FILES} files"))
}

/// Parses and checks one file.
pub(crate) fn parse_unit(source: Source, quota: &mut Quota) -> Result<Unit, Error> {
    let unit = Unit { document: Document::parse(&source)?, source, untrusted: false };
    let (variables, discovery) = (Variables::Placeholders, &Discovery::default());
    let substitution = Substitution {
        variables,
        discovery,
        system: &EmptySystem,
        is_ceiling: false,
        audits: false,
    };
    let mut expansion = Expansion { unit: &unit, substitution, quota };
    expansion.lists()?;
    expansion.excepts()?;
    EnvRules::default().add(&unit)?;
    crate::credential_text::add(&mut Vec::new(), &unit, substitution)?;
    check_workspaces(&unit)?;
    Ok(unit)
}

/// Loads a policy that is held in memory, as if from a file `name`.toml. It can extend only presets.
pub fn load_text(name: &str, text: &str) -> Result<Parsed, Error> {
    let mut loader = Loader::new(Path::new(""), &EmptySystem);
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
    /// The places in the walk's `done` of the file and of all that it extends.
    units: BTreeSet<usize>,
}

enum Copies<'a> {
    None,
    Save(Vec<SavedFile>),
    Use(&'a [SavedFile]),
}

/// One policy's walk over `extends`.
#[derive(Default)]
struct Walk {
    open: Vec<Arc<Unit>>,
    done: Vec<(Arc<Unit>, Merged)>,
}

struct Loader<'a> {
    policy_dir: &'a Path,
    system: &'a dyn System,
    /// By label, so that each file is read once and has one identity.
    units: HashMap<String, Arc<Unit>>,
    visits: usize,
    quota: Quota,
    copies: Copies<'a>,
}

impl<'a> Loader<'a> {
    fn new(policy_dir: &'a Path, system: &'a dyn System) -> Self {
        let (units, quota) = Default::default();
        Self { policy_dir, system, units, visits: 0, quota, copies: Copies::None }
    }

    fn load(&mut self, spec: &str) -> Result<Parsed, Error> {
        let unit = if is_name(spec) {
            self.named(spec, Path::new(""), &[])?
        } else {
            self.file(Path::new(spec))?
        };
        self.policy(spec, &unit, &[])
    }

    /// `outer` holds the subagent types of the policies above this one.
    fn policy(&mut self, spec: &str, top: &Arc<Unit>, outer: &[&Types]) -> Result<Parsed, Error> {
        if outer.len() > MAX_SUBAGENT_DEPTH {
            let message = format!("[subagents] nest deeper than {MAX_SUBAGENT_DEPTH} at {spec}");
            return Err(Error::new(message));
        }
        let mut walk = Walk::default();
        let Merged { settings, types, .. } = self.visit(top, &mut walk)?;
        let split = |(index, (unit, merged)): (usize, (Arc<Unit>, Merged))| {
            (unit, Vec::from_iter(merged.units.into_iter().filter(|&base| base != index)))
        };
        let (units, bases): (Vec<_>, Vec<_>) = walk.done.into_iter().enumerate().map(split).unzip();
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
        let (name, discovery, is_ceiling) = (name_of(spec), Arc::default(), false);
        Ok(Parsed { name, hash, files, settings, units, bases, subagents, discovery, is_ceiling })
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
            return Err(too_many_files());
        }
        let Unit { source, document, .. } = &**unit;
        let mut own = Merged { settings: document.settings, ..Merged::default() };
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
        own.units.insert(walk.done.len());
        walk.done.push((unit.clone(), own.clone()));
        Ok(own)
    }

    /// The file that `spec` means when `from` says it.
    fn find(&mut self, spec: &str, from: &Source, open: &[Arc<Unit>]) -> Result<Arc<Unit>, Error> {
        let directory = from.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        // A preset means the same on every host, so it only ever extends presets.
        let from_preset = preset_of_label(&from.label).is_some();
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
            self.system.lstat(&path).is_err_and(|error| error.kind() == ErrorKind::NotFound);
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
                let is_file = |file: &&str| self.system.real_file(&beside.join(file)).is_some();
                Err(match [&file, name].into_iter().find(is_file) {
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
        let climbs = path.components().any(|it| it == Component::ParentDir);
        let source = match &mut self.copies {
            // Root's files are read anew each time, so that root's `reload` reaches every agent.
            _ if path.starts_with(self.policy_dir) && !climbs => Source::read(path, self.system)?,
            Copies::None => Source::read(path, self.system)?,
            Copies::Save(files) => {
                let source = Source::read(path, self.system)?;
                if files.iter().all(|file| file.path != path) {
                    files.push(SavedFile::of(path, &source));
                }
                source
            }
            Copies::Use(files) => {
                let missing = || Error::new(format!("no copy of {} was kept", path.display()));
                files.iter().find(|file| file.path == path).ok_or_else(missing)?.source()
            }
        };
        self.parse(source)
    }

    fn parse(&mut self, source: Source) -> Result<Arc<Unit>, Error> {
        if let Some(unit) = self.units.get(&source.label) {
            return Ok(unit.clone());
        }
        if self.units.len() == MAX_FILES {
            return Err(too_many_files());
        }
        let unit = Arc::new(parse_unit(source, &mut self.quota)?);
        self.units.insert(unit.source.label.clone(), unit.clone());
        Ok(unit)
    }
}

impl Merged {
    fn add_sibling(&mut self, other: Self, overridden: &Types) -> Result<(), Error> {
        self.settings = self.settings.beside(other.settings);
        self.units.extend(other.units);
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
        self.settings = self.settings.over(bases.settings);
        self.units = bases.units;
        for (kind, policy) in bases.types {
            self.types.entry(kind).or_insert(policy);
        }
    }
}

/// The name in events and metrics: the file's, without its directory and `.toml`.
fn name_of(spec: &str) -> String {
    let file = spec.rsplit('/').next().unwrap_or(spec);
    let name = file.strip_suffix(".toml").filter(|stem| !stem.is_empty()).unwrap_or(file);
    let name = printable(name);
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
}
