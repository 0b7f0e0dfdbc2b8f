//! Finds grants that give the boundary away, by asking the policy about the usual ways out.

use std::path::Path;

use guard_common::verdict::{Op, Verdict};
use serde::Serialize;

use super::context::Context;
use super::pattern::Matcher;
use super::rules::{Key, List, Resolved, Tier};
use super::target::Target;
use crate::rules::RuleRef;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Warning {
    pub message: String,
    /// `None` if a default or the workspace is the cause.
    pub rule: Option<RuleRef>,
}

/// Targets, and what an agent gains by them. `GIT` is the workspace's repository.
const WAYS_OUT: &[(Op, &[&str], &str)] = &[
    (
        Op::Write,
        &["~/.bashrc", "~/.profile", "~/.zshrc", "~/.gitconfig", "~/.config/fish/config.fish"],
        "your own shell or git runs it, outside the guard",
    ),
    (
        Op::Write,
        &["~/.config/systemd/user/any.service", "~/.config/autostart/any.desktop"],
        "your next login runs it, outside the guard",
    ),
    (
        Op::Write,
        &["~/.local/bin/ls", "~/bin/ls", "~/.cargo/bin/cargo"],
        "it is on your PATH, outside the guard",
    ),
    (Op::Write, &["~/.ssh/authorized_keys"], "it grants logins outside the guard"),
    (Op::Write, &["GIT/hooks/pre-commit", "GIT/config"], "your own git runs it, outside the guard"),
    (
        Op::Write,
        &["/etc/cron.d/any", "/etc/ld.so.preload", "/usr/bin/ls", "/usr/local/bin/ls"],
        "only file permissions keep the agent from changing the system",
    ),
    (
        Op::Read,
        &["~/.ssh/id_ed25519", "~/.aws/credentials", "~/.kube/config", "~/.git-credentials"],
        "it holds credentials (the preset `secrets` denies it)",
    ),
    (
        Op::Connect,
        &["127.0.0.1:2375", "127.0.0.1:22"],
        "that server starts processes outside the guard",
    ),
    (Op::Connect, &["169.254.169.254:80"], "a cloud's metadata service hands out credentials"),
    (
        Op::Connect,
        &["unix:/tmp/.X11-unix/X0", "unix:@/tmp/.X11-unix/X0"],
        "an X client can type into your other windows",
    ),
];

/// Sockets whose servers start processes for their clients. Others of the same name count too.
const LAUNCHERS: &[&str] = &[
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/run/dbus/system_bus_socket",
    "/run/systemd/private",
    "/run/user/UID/bus",
    "/tmp/tmux-UID/default",
];

impl Resolved {
    pub fn warnings(&self, context: &Context) -> Vec<Warning> {
        let mut warnings: Vec<Warning> = Vec::new();
        let mut probe = |op: Op, text: &str, why: &str| {
            let Ok(target) = Target::parse(op, text) else { return };
            let decision = self.decide(op, &target);
            // One example of each danger is enough for a rule.
            let said =
                |known: &Warning| known.rule == decision.rule && known.message.ends_with(why);
            if decision.verdict == Some(Verdict::Allow) && !warnings.iter().any(said) {
                let message = format!("{} {text} is allowed: {why}", op.name());
                warnings.push(Warning { message, rule: decision.rule });
            }
        };
        for &(op, targets, why) in WAYS_OUT {
            for text in targets.iter().filter_map(|target| in_context(target, context)) {
                probe(op, &text, why);
            }
        }
        let uid = rustix::process::getuid().as_raw().to_string();
        let usual = LAUNCHERS.iter().map(|path| path.replace("UID", &uid));
        for path in self.named_launchers().chain(usual) {
            probe(
                Op::Connect,
                &format!("unix:{path}"),
                "its server starts processes outside the guard",
            );
        }
        warnings.extend(self.lists.iter().flat_map(unfollowed));
        warnings.extend(context.warning().map(|message| Warning { message, rule: None }));
        warnings
    }

    fn named_launchers(&self) -> impl Iterator<Item = String> {
        let lists =
            self.lists.iter().filter(|list| (list.tier, list.key) == (Tier::Allow, Key::Connect));
        lists.flat_map(List::matchers).filter_map(|matcher| {
            let Matcher::Path(glob) = matcher else { return None };
            let path = glob.literal_part();
            let known =
                LAUNCHERS.iter().any(|known| Path::new(known).file_name() == path.file_name());
            known.then(|| path.display().to_string())
        })
    }
}

fn in_context(target: &str, context: &Context) -> Option<String> {
    let path = match target.split_once('/') {
        Some(("~", rest)) => context.home.join(rest),
        Some(("GIT", rest)) => context.git_common_dir.as_ref()?.join(rest),
        _ => return Some(target.to_owned()),
    };
    Some(path.display().to_string())
}

fn unfollowed(list: &List) -> impl Iterator<Item = Warning> {
    list.rules.iter().chain(&list.exceptions).filter_map(|rule| {
        let link = rule.unfollowed.as_ref()?;
        let message = format!(
            "the symlink {link} is not followed, since the policy lets the agent replace it: \
             name its target, or end a directory's pattern with `/`"
        );
        Some(Warning { message, rule: Some(list.cite(rule)) })
    })
}
