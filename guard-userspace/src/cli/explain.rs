//! `agent-guard explain`.

use std::env;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};
use guard_common::verdict::{AGENT_LAYER, CEILING_LAYER, FLOOR, Verdict};
use guard_protocol::calls;
use serde_json::{Value, json};

use super::check::cite;
use super::choice::{self, Choice};
use super::machine::Machine;
use super::options::key_parser;
use crate::cli::survey::Survey;
use guard_harness::machine::{OsSystem, caller_context, real_path};
use guard_policy::text::printable;
use guard_policy::{
    self as policy, Explanation, Filesystem, Key, LayerDecision, Process, Stack, Target,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// What ${workspace} stands for [default: the current directory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Ask all the layers of a running agent instead
    #[arg(long, value_name = "ID", conflicts_with_all = ["policy", "with", "workspace"])]
    agent: Option<String>,
    /// Ask those of its subagent with this id; join the ids of nested ones with /
    #[arg(long, value_name = "ID", requires = "agent")]
    subagent: Option<String>,
    /// Ask for the agent's own process, or for what it starts [default: agent; in a subagent, child]
    #[arg(long, value_name = "KIND", value_parser = Process::ALL.map(Process::name))]
    process: Option<String>,
    /// Print one line of JSON for each target
    #[arg(long)]
    json: bool,
    #[arg(value_parser = key_parser())]
    op: Key,
    /// A path, ADDRESS:PORT, HOST:PORT, unix:PATH, unix:@NAME, a port, or a command ("| sh" reads a pipe)
    #[arg(required = true)]
    target: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (stack, filesystems) = match &args.agent {
        Some(id) => guard_protocol::ask(calls::GetStack {
            id: id.clone(),
            subagent: args.subagent.clone(),
        })?,
        None => {
            let context = caller_context(args.workspace.as_deref())?;
            context.workspace.as_deref().into_iter().for_each(Survey::warn_about);
            let machine = Machine::as_configured()?;
            machine.admit(&context)?;
            let source = args.choice.policy_source("workspace")?;
            let policy = choice::load(&source, &context, &machine.config)?;
            let policy = policy.resolve(&context, &OsSystem)?.reviewing(&context, &[])?;
            (machine.stack(policy, &context)?, machine.filesystems)
        }
    };
    let targets = match &args.target[..] {
        words @ [_, _, ..] if args.op == Key::Command => {
            vec![shlex::try_join(words.iter().map(String::as_str))?]
        }
        targets => targets.to_vec(),
    };
    let is_child =
        args.subagent.is_some() || args.process.as_deref() == Some(Process::Child.name());
    let children = stack.for_children();
    let stack = if is_child { &children } else { &stack };
    let question = |stack| Question { stack, filesystems: &filesystems, key: args.op };
    let mut status = ExitCode::SUCCESS;
    for target in targets {
        let (answer, child) = (question(stack).ask(&target)?, question(&children).ask(&target)?);
        let child = Some(child).filter(|it| it.explanation.verdict != answer.explanation.verdict);
        let report = if args.json {
            let mut json = answer.to_json(stack);
            json["process"] = if is_child { Process::Child } else { Process::Agent }.name().into();
            child.into_iter().for_each(|child| json["child"] = child.to_json(&children));
            format!("{json}\n")
        } else {
            let child = child
                .filter(|_| args.process.is_none())
                .map(|it| format!("for the agent's children: {}", it.to_text(&children)));
            answer.to_text(stack) + &child.unwrap_or_default()
        };
        io::stdout().write_all(report.as_bytes())?;
        if answer.explanation.verdict != Verdict::Allow {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

struct Question<'a> {
    stack: &'a Stack,
    filesystems: &'a [Filesystem],
    key: Key,
}

struct Answer {
    key: Key,
    /// As an event would give it.
    target: String,
    /// The file, peer or program, as rules match it.
    subject: Target,
    explanation: Explanation,
}

impl Question<'_> {
    fn ask(&self, text: &str) -> Result<Answer> {
        let (key, op) = (self.key, self.key.op());
        let (target, explanation, subject) = match Target::parse(op, text)? {
            Target::Path { names, directory } => {
                let path = self.real(&names[0])?;
                let directory =
                    directory || path.symlink_metadata().is_ok_and(|found| found.is_dir());
                let shown = if directory { path.join("") } else { path.clone() };
                let target = Target::Path { names: self.names(&path), directory };
                // Only the kernel knows who made a file, so one that exists is taken for the person's.
                let is_foreign = path.symlink_metadata().is_ok()
                    && (matches!(key, Key::Write | Key::Delete) || !is_public(&path));
                let foreign = is_foreign.then(|| self.stack.for_foreign_files());
                let stack = foreign.as_ref().unwrap_or(self.stack);
                (
                    shown.display().to_string(),
                    stack.explain_on(self.filesystems, op, &target),
                    target,
                )
            }
            Target::Socket { names } => {
                let path = self.real(&names[0])?;
                let target = Target::Socket { names: self.names(&path) };
                (
                    format!("unix:{}", path.display()),
                    self.stack.explain_on(self.filesystems, op, &target),
                    target,
                )
            }
            Target::Command { mut names, args, piped } => {
                let is_operator = |word: &Vec<u8>| [&b"|"[..], b"||", b"&&"].contains(&&word[..]);
                ensure!(
                    !args.iter().any(is_operator),
                    "ask about one program at a time; \"| sh\" is sh reading from a pipe"
                );
                let path = self.real(&find_program(as_path(&names[0])))?;
                names.push(path.as_os_str().as_bytes().to_vec());
                let args = args
                    .iter()
                    .map(|arg| expand_home(as_path(arg)).into_os_string().into_encoded_bytes());
                let command = Target::Command { names, args: args.collect(), piped };
                let program = Target::Path { names: self.names(&path), directory: false };
                (
                    text.to_owned(),
                    self.stack.explain_run_on(self.filesystems, &program, &command),
                    program,
                )
            }
            target => (text.to_owned(), self.stack.explain(op, &target), target),
        };
        Ok(Answer { key, target, subject, explanation })
    }

    /// The file that the kernel would judge. Deleting a symlink doesn't follow it.
    fn real(&self, path: &Path) -> Result<PathBuf> {
        let path = path::absolute(expand_home(path)).context("the target is no path")?;
        Ok(match path.parent().zip(path.file_name()).filter(|_| self.key == Key::Delete) {
            Some((parent, name)) => real_path(parent).join(name),
            None => real_path(&path),
        })
    }

    fn names(&self, path: &Path) -> Vec<PathBuf> {
        let found = policy::locate(self.filesystems, path);
        found
            .map_or_else(|| vec![path.to_owned()], |(filesystem, within)| filesystem.names(&within))
    }
}

/// Whether every user may read the file, and pass through each directory above it.
fn is_public(path: &Path) -> bool {
    let grants = |path: &Path, bit| path.metadata().is_ok_and(|it| it.mode() & bit != 0);
    grants(path, 0o004) && path.ancestors().skip(1).all(|directory| grants(directory, 0o001))
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(std::ffi::OsStr::from_bytes(bytes))
}

/// Does for a quoted `~` what the shell would have done.
fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) if rest.as_os_str().is_empty() => real_path(&home),
        (Ok(rest), Some(home)) => real_path(&home).join(rest),
        _ => path.to_owned(),
    }
}

/// Looks a name up as a shell does. One that isn't installed is taken to be in /usr/bin.
fn find_program(name: &Path) -> PathBuf {
    if name.components().count() > 1 {
        return name.to_owned();
    }
    let directories = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&directories).map(|directory| directory.join(name));
    candidates.find(|path| path.is_file()).unwrap_or_else(|| Path::new("/usr/bin").join(name))
}

fn role(bit: usize) -> &'static str {
    match bit {
        CEILING_LAYER => "ceiling",
        AGENT_LAYER => "agent",
        _ => "subagent",
    }
}

impl Answer {
    /// The layers that cause the verdict, then the others.
    fn layers<'a>(&'a self, stack: &'a Stack) -> Vec<(&'a LayerDecision, &'a policy::Resolved)> {
        let layers = self.explanation.layers.iter();
        let mut layers: Vec<_> =
            layers.filter_map(|layer| Some((layer, stack.layer(layer.bit)?))).collect();
        layers.sort_by_key(|(layer, _)| self.explanation.causes >> layer.bit & 1 == 0);
        layers
    }

    fn origin<'a>(
        &self,
        policy: &'a policy::Resolved,
        decision: &policy::Decision,
    ) -> Option<&'a str> {
        policy.origin(decision.rule.as_ref()?, &self.subject)
    }

    fn review(&self, stack: &Stack) -> Option<policy::RuleRef> {
        let is_change = matches!(self.key, Key::Write | Key::Delete)
            && self.explanation.verdict != Verdict::Deny;
        stack.review_rule(&self.subject).filter(|_| is_change)
    }

    fn to_text(&self, stack: &Stack) -> String {
        let Explanation { verdict, floor, .. } = self.explanation;
        let mut lines = vec![format!("{} {} {}", verdict.name(), self.key.name(), self.target)];
        lines.extend(floor.map(|why| format!("  floor: {why}")));
        for (LayerDecision { bit, decision }, policy) in self.layers(stack) {
            let cause = match (&decision.rule, decision.verdict) {
                (None, Some(verdict)) => {
                    format!("no rule matches, and the default is {}", verdict.name())
                }
                (rule, _) => match self.origin(policy, decision) {
                    Some(origin) => format!("{} ({origin})", cite(rule.as_ref())),
                    None => cite(rule.as_ref()),
                },
            };
            let mode = if stack.enforcing >> bit & 1 == 0 { " (audit mode)" } else { "" };
            lines.push(format!("  {} policy {}{mode}: {cause}", role(*bit), policy.name()));
            let own = policy.own_rule(self.key.op(), &self.subject);
            if own.is_some() && decision.verdict != Some(Verdict::Allow) {
                lines.push(format!("    unless an agent made it: {}", cite(own.as_ref())));
            }
            let may_be_own = ["unix:", "127.", "[::1]", "localhost:"]
                .iter()
                .any(|start| self.target.starts_with(start));
            let is_settled = self.key != Key::Connect
                || decision.rule.is_some()
                || decision.verdict == Some(Verdict::Allow);
            if let Some(rule) = policy.self_rule().filter(|_| may_be_own && !is_settled) {
                lines.push(format!(
                    "    unless the agent itself listens there: {}",
                    cite(Some(&rule))
                ));
            }
        }
        lines.extend(
            self.review(stack)
                .map(|rule| format!("  the change is held for review: {}", cite(Some(&rule)))),
        );
        lines.iter().map(|line| printable(line) + "\n").collect()
    }

    fn to_json(&self, stack: &Stack) -> Value {
        let layers = self.layers(stack);
        let by_floor = self.explanation.causes == FLOOR;
        let first = layers.first().filter(|_| !by_floor);
        let describe = |(layer, policy): &(&LayerDecision, &policy::Resolved)| {
            json!({
                "layer": role(layer.bit),
                "policy": policy.name(),
                "mode": if stack.enforcing >> layer.bit & 1 == 0 { "audit" } else { "enforce" },
                "verdict": layer.decision.verdict.map(Verdict::name),
                "rule": layer.decision.rule,
                "origin": self.origin(policy, &layer.decision),
            })
        };
        json!({
            "verdict": self.explanation.verdict.name(),
            "op": self.key,
            "target": self.target,
            "rule": first.and_then(|(layer, _)| layer.decision.rule.as_ref()),
            "floor": self.explanation.floor,
            "review": self.review(stack),
            "layers": Vec::from_iter(layers.iter().map(describe)),
        })
    }
}
