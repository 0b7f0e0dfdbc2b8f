//! Which files are under review.

use std::cell::RefCell;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::error::Error;
use crate::keys::{Key, Role, Tier};
use crate::pattern::{End, Matcher, Name, PathGlob, Variables, names_of};
use crate::personal::PROJECT_FILE;
use crate::presets::preset_of_label;
use crate::rules::{List, Resolved, Rule, RuleRef};
use crate::spelling::Spelling;
use crate::stack::Stack;
use crate::target::Target;

fn globs(rules: &[Arc<Rule>]) -> impl Iterator<Item = &PathGlob> {
    let matchers = rules.iter().flat_map(|rule| &rule.any);
    matchers.filter_map(|it| if let Matcher::Path(glob) = it { Some(glob) } else { None })
}

fn cite<'a>(mut lists: impl Iterator<Item = &'a List>, target: &Target) -> Option<RuleRef> {
    let names = target.target_names(Spelling::Exact);
    lists.find_map(|list| Some(list.cite(names.iter().find_map(|it| list.find(it))?)))
}

impl List {
    pub(crate) fn globs(&self) -> impl Iterator<Item = &PathGlob> {
        globs(&self.rules)
    }
}

impl PathGlob {
    /// Whether its name at `index` is a `**` after a plain name. If a symlink there were held, so
    /// would every link in the workspace be.
    fn is_wide_at(&self, index: usize) -> bool {
        self.names[index] == Name::AnyDepth && !matches!(self.names[..index], [.., Name::Wild(_)])
    }

    /// The places at which a symlink would lead a path of this pattern elsewhere.
    pub(crate) fn prefixes(&self) -> impl Iterator<Item = Self> {
        let ends = 0..self.names.len().saturating_sub(usize::from(self.end.takes(false)));
        ends.filter(|&last| !self.is_wide_at(last))
            .map(|last| Self { names: self.names[..=last].into(), end: End::Any })
    }
}

impl Resolved {
    /// The `[review]` rule that covers a file.
    pub fn review_rule(&self, target: &Target) -> Option<RuleRef> {
        cite(self.reviewed.iter(), target)
    }

    /// Whether it may let anything be written that the pattern covers. It errs towards yes.
    fn may_write(&self, glob: &PathGlob) -> bool {
        let granting = self
            .lists
            .iter()
            .filter(|it| it.tier != Tier::Deny && matches!(it.key, Key::Write | Key::Delete));
        [Key::Write, Key::Delete].iter().any(|&key| self.default_for(key) != Some(Tier::Deny))
            || granting.flat_map(List::globs).any(|it| !it.is_apart_from(glob))
    }

    /// This policy, with the project's policy files and these patterns under review too.
    pub fn reviewing(&self, context: &Context, patterns: &[String]) -> Result<Self, Error> {
        let mut lists = Vec::new();
        let own = context.workspace.as_ref().map(|_| format!("${{workspace}}/**/{PROJECT_FILE}/!"));
        for (file, patterns) in [
            ("the guard itself", own.as_slice()),
            ("a file under review that leads there", patterns),
        ] {
            let rule = |text: &String| {
                let any = Matcher::parse(Key::Write, text, Variables::Of(context))?;
                Ok::<_, Error>(Arc::new(Rule::new(text.as_str().into(), 0, any)))
            };
            let mut rules = patterns.iter().map(rule).collect::<Result<Vec<_>, _>>()?;
            rules.retain(|rule| globs(std::slice::from_ref(rule)).any(|it| self.may_write(it)));
            let list = List {
                role: Role::Review,
                rules,
                ..List::new(Tier::Deny, Key::Write, file.into())
            };
            lists.extend((!list.rules.is_empty()).then_some(list));
        }
        Ok(self.also_watching(lists, Vec::new()))
    }

    /// This policy for a layer that can't hold files: it asks instead, unless one of `holding` has
    /// the same preset. `None` if that changes nothing.
    pub fn asking_for_reviews(&self, holding: &[&Self]) -> Option<Self> {
        let is_held = |list: &List| {
            let mut held = holding.iter().flat_map(|it| &it.reviewed);
            preset_of_label(&list.file).is_some() && held.any(|it| it.file == list.file)
        };
        let mut policy = (!self.reviewed.is_empty()).then(|| self.clone())?;
        for mut list in std::mem::take(&mut policy.reviewed).into_iter().filter(|it| !is_held(it)) {
            list.rules.iter_mut().for_each(|rule| Arc::make_mut(rule).is_vetted = true);
            policy.lists.push(List { role: Role::Caution, tier: Tier::Ask, ..list });
        }
        Some(policy)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Pattern {
    glob: PathGlob,
    list: usize,
    is_exception: bool,
}

/// The patterns of all the `[review]` lists that hold files for an agent.
///
/// A user's store has those of every run, and is read for each change. So they are kept as JSON,
/// which a process parses only when it needs them, and once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Reviewed {
    text: String,
    #[serde(skip)]
    patterns: OnceLock<Arc<[Pattern]>>,
}

impl Default for Reviewed {
    fn default() -> Self {
        Self::of(Vec::new())
    }
}

impl PartialEq for Reviewed {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Reviewed {}

impl Stack {
    fn review_lists(&self) -> impl Iterator<Item = &List> {
        let enforced = self.policies().filter(|(bit, _)| self.enforcing >> bit & 1 == 1);
        enforced.flat_map(|(_, policy)| &policy.reviewed)
    }

    pub fn holds_files(&self) -> bool {
        self.review_lists().any(|it| it.globs().next().is_some())
    }

    /// The rule by which a change to this file is held.
    pub fn review_rule(&self, target: &Target) -> Option<RuleRef> {
        cite(self.review_lists(), target)
    }

    pub fn reviewed(&self) -> Reviewed {
        let mut patterns = Vec::new();
        for (list, it) in self.review_lists().enumerate() {
            for (rules, is_exception) in [(&it.rules, false), (&it.exceptions, true)] {
                patterns.extend(globs(rules).map(|it| Pattern {
                    glob: it.clone(),
                    list,
                    is_exception,
                }));
            }
        }
        Reviewed::of(patterns)
    }
}

impl Reviewed {
    fn of(patterns: Vec<Pattern>) -> Self {
        let text = serde_json::to_string(&patterns).expect("patterns are text and numbers");
        Self { text, patterns: OnceLock::from(Arc::from(patterns)) }
    }

    fn patterns(&self) -> &[Pattern] {
        thread_local!(static PARSED: RefCell<FxHashMap<String, Arc<[Pattern]>>> = RefCell::default());
        let parse = |text: &String| {
            serde_json::from_str::<Vec<_>>(text).expect("only `of` writes the text").into()
        };
        self.patterns.get_or_init(|| {
            PARSED.with_borrow_mut(|all| {
                all.entry(self.text.clone()).or_insert_with_key(parse).clone()
            })
        })
    }

    /// Adds a list of patterns that have no variable.
    pub fn add(&mut self, patterns: &[String]) -> Result<(), Error> {
        let mut all = self.patterns().to_vec();
        let list = all.last().map_or(0, |it| it.list + 1);
        for pattern in patterns {
            let glob = PathGlob::try_from(pattern.clone())?;
            all.push(Pattern { glob, list, is_exception: false });
        }
        *self = Self::of(all);
        Ok(())
    }

    pub fn root(&self) -> Cursor<'_> {
        let mut cursor = Cursor(Vec::new());
        self.patterns().iter().for_each(|pattern| cursor.push(pattern, 0, false, true));
        cursor
    }

    pub fn at(&self, path: &Path, is_directory: bool) -> Cursor<'_> {
        let names = names_of(path);
        let steps = names.iter().zip(1..);
        steps.fold(self.root(), |cursor, (name, count)| {
            cursor.step(name, is_directory || count < names.len())
        })
    }

    /// Whether a regular file of this name is held.
    pub fn covers(&self, file: &Path) -> bool {
        self.at(file, false).is_covered()
    }

    /// Whether a file or a symlink is.
    pub fn concerns(&self, file: &Path) -> bool {
        self.at(file, false).is_on_the_way()
    }
}

/// How far one pattern has matched.
#[derive(Clone, Copy)]
struct Progress<'a> {
    pattern: &'a Pattern,
    next: usize,
    /// The last name of the path has brought it here.
    is_fresh: bool,
}

impl<'a> Progress<'a> {
    fn name(&self) -> Option<&'a Name> {
        self.pattern.glob.names.get(self.next)
    }

    fn is_prefix(&self) -> bool {
        self.is_fresh
            || self.name() == Some(&Name::AnyDepth) && !self.pattern.glob.is_wide_at(self.next)
    }
}

/// A path, matched name by name, so that a walk pays little for each entry.
#[derive(Clone)]
pub struct Cursor<'a>(Vec<Progress<'a>>);

impl<'a> Cursor<'a> {
    fn push(&mut self, pattern: &'a Pattern, next: usize, is_fresh: bool, is_directory: bool) {
        let progress = Progress { pattern, next, is_fresh };
        let is_twin = |it: &Progress| {
            std::ptr::eq(it.pattern, pattern) && it.next == next && it.is_fresh >= is_fresh
        };
        let mut own = self.0.iter().rev().take_while(|it| std::ptr::eq(it.pattern, pattern));
        if progress.name().is_none() && !pattern.glob.end.takes(is_directory) || own.any(is_twin) {
            return;
        }
        self.0.push(progress);
        if progress.name() == Some(&Name::AnyDepth) {
            self.push(pattern, next + 1, false, is_directory);
        }
    }

    #[must_use]
    pub fn step(&self, name: &[u8], is_directory: bool) -> Self {
        let mut cursor = Self(Vec::with_capacity(self.0.len()));
        for it in &self.0 {
            match it.name() {
                None if !it.pattern.glob.covers_contents(false) => {}
                None => cursor.push(it.pattern, it.next, false, true),
                Some(Name::AnyDepth) => cursor.push(it.pattern, it.next, false, is_directory),
                Some(wanted) if wanted.matches(name) => {
                    cursor.push(it.pattern, it.next + 1, true, is_directory)
                }
                Some(_) => {}
            }
        }
        cursor
    }

    fn is_excepted(&self, list: usize) -> bool {
        self.0
            .iter()
            .any(|it| it.pattern.is_exception && it.pattern.list == list && it.name().is_none())
    }

    /// The positions in rules that no exception has taken out.
    fn live(&self, test: impl Fn(&Progress<'a>) -> bool) -> impl Iterator<Item = &Progress<'a>> {
        self.0.iter().filter(move |it| {
            !it.pattern.is_exception && test(it) && !self.is_excepted(it.pattern.list)
        })
    }

    pub fn is_covered(&self) -> bool {
        self.live(|it| it.name().is_none()).next().is_some()
    }

    /// Whether it is covered, or a symlink here would lead a reviewed path elsewhere.
    pub fn is_on_the_way(&self) -> bool {
        self.live(|it| it.name().is_none() || it.is_prefix()).next().is_some()
    }

    /// Whether a step by this name may be more than one through a `**`. It is quick.
    pub fn knows(&self, name: &[u8]) -> bool {
        self.0.iter().any(|it| match it.name() {
            None => !it.pattern.is_exception,
            Some(Name::AnyDepth) => !it.pattern.glob.is_wide_at(it.next),
            Some(wanted) => wanted.matches(name),
        })
    }

    /// The only names in this directory that can lead to a reviewed file. `None` if any can.
    pub fn names(&self) -> Option<Vec<&'a [u8]>> {
        let literal = |it: &Progress<'a>| {
            if let Some(Name::Literal(name)) = it.name() { Some(&name[..]) } else { None }
        };
        let mut names: Vec<_> = self.live(|_| true).map(literal).collect::<Option<_>>()?;
        names.sort();
        names.dedup();
        Some(names)
    }

    /// If an exception covers this directory, no `**` goes on through it.
    pub fn stop_at_exception(&mut self) {
        if self.0.iter().any(|it| it.pattern.is_exception && it.name().is_none()) {
            let is_wide = |it: &Progress| {
                it.name() == Some(&Name::AnyDepth)
                    || it.next > 0 && it.pattern.glob.names[it.next - 1] == Name::AnyDepth
            };
            self.0.retain(|it| it.name().is_none() || !is_wide(it));
        }
    }

    /// The patterns for what a symlink here, that leads to `target`, puts under reviewed names.
    pub fn beyond(&self, target: &Path) -> Vec<String> {
        let names = |it: &Progress| {
            let mut glob = PathGlob::literal(target, it.pattern.glob.end);
            glob.names.extend_from_slice(&it.pattern.glob.names[it.next..]);
            glob.to_string()
        };
        self.live(Progress::is_prefix).map(names).collect()
    }
}
