//! The ways out of the guard: grants by which an agent could act outside it, or take credentials.

use crate::context::Context;
use crate::decide::sources;
use crate::keys::{Key, Role, Tier};
use crate::lift::Lift;
use crate::pattern::{Matcher, Variables};
use crate::presets::preset_of_label;
use crate::rules::Resolved;
use crate::spelling::Spelling;
use crate::target::Target;

pub(crate) struct WayOut {
    pub key: Key,
    /// Typical targets, about which `check` asks a policy. `GIT` is the workspace's repository.
    pub examples: &'static [&'static str],
    /// All that `allow` takes for this way.
    patterns: &'static [&'static str],
    /// What an agent gains by it.
    pub why: &'static str,
}

pub(crate) const LAUNCHES: &str = "its server starts processes outside the guard";

pub(crate) const WAYS_OUT: &[WayOut] = &[
    WayOut {
        key: Key::Write,
        examples: &[
            "~/.bashrc",
            "~/.profile",
            "~/.zshrc",
            "~/.gitconfig",
            "~/.config/fish/config.fish",
        ],
        patterns: &[
            "~/.{bashrc,bash_profile,bash_login,bash_logout,bash_aliases,profile}",
            "~/.{zshrc,zshenv,zprofile,zlogin,zlogout,gitconfig,config/git,config/fish}",
        ],
        why: "your own shell or git runs it, outside the guard",
    },
    WayOut {
        key: Key::Write,
        examples: &["~/.config/systemd/user/any.service", "~/.config/autostart/any.desktop"],
        patterns: &["~/.config/{systemd,autostart,environment.d}", "~/.local/share/systemd"],
        why: "your next login runs it, outside the guard",
    },
    WayOut {
        key: Key::Write,
        examples: &["~/.local/bin/ls", "~/bin/ls", "~/.cargo/bin/cargo"],
        patterns: &["~/{bin,.local/bin,.cargo/bin,go/bin}"],
        why: "it is on your PATH, outside the guard",
    },
    WayOut {
        key: Key::Write,
        examples: &["~/.ssh/authorized_keys"],
        patterns: &["~/.ssh"],
        why: "it grants logins outside the guard",
    },
    WayOut {
        key: Key::Write,
        examples: &["GIT/hooks/pre-commit", "GIT/config"],
        patterns: &["**/.git/{hooks,config}", "${git_common_dir}/{hooks,config}"],
        why: "your own git runs it, outside the guard",
    },
    WayOut {
        key: Key::Write,
        examples: &[],
        patterns: &["~/.{claude,claude.json,codex,openclaw,npmrc,cargo/config,cargo/config.toml}"],
        why: "it can name programs that a tool later runs outside the guard",
    },
    WayOut {
        key: Key::Write,
        examples: &["/etc/cron.d/any", "/etc/ld.so.preload", "/usr/bin/ls", "/usr/local/bin/ls"],
        patterns: &["/{etc,usr,boot,bin,sbin,lib,lib64,proc/sys,var/spool/cron}"],
        why: "only file permissions keep the agent from changing the system",
    },
    WayOut {
        key: Key::Read,
        examples: &["~/.ssh/id_ed25519"],
        patterns: &[
            "~/.ssh",
            "/tmp/ssh-*",
            "/run/user/*/{{gcr,keyring}/ssh,openssh_agent,ssh-agent.socket}",
        ],
        why: "it holds credentials; `run --with ssh-agent` lets SSH sign without reading a key",
    },
    WayOut {
        key: Key::Read,
        examples: &[],
        patterns: &["~/.gnupg", "/run/user/*/gnupg"],
        why: "it holds credentials; `run --with gpg-agent` lets gpg sign through its agent",
    },
    WayOut {
        key: Key::Read,
        examples: &[],
        patterns: &["~/.config/gh"],
        why: "it holds credentials; `run --with github` lets gh and git use that token unseen",
    },
    WayOut {
        key: Key::Read,
        examples: &["~/.aws/credentials", "~/.kube/config", "~/.git-credentials"],
        patterns: &["~/.{aws,azure,kube,netrc,git-credentials,config/gcloud}"],
        why: "it holds credentials (the preset `secrets` denies it)",
    },
    WayOut {
        key: Key::Read,
        examples: &[],
        patterns: &[
            "~/.{claude/.credentials.json,codex/auth.json,npmrc,m2/settings.xml}",
            "~/.{mozilla,config/google-chrome,config/chromium}",
            "/etc/{shadow,gshadow}",
        ],
        why: "it may hold credentials",
    },
    // A `read` rule covers connecting too.
    WayOut {
        key: Key::Read,
        examples: &[],
        patterns: &[
            "/run/{dbus,systemd/private,docker.sock,containerd,podman}",
            "/run/user/*/{bus,systemd,podman,docker.sock}",
            "/tmp/tmux-*",
            "/run/screen",
            "**/{docker,podman,containerd}.sock",
        ],
        why: LAUNCHES,
    },
    WayOut {
        key: Key::Connect,
        examples: &[],
        patterns: &["keyring", "unix:/run/user/*/keyring"],
        why: "it holds credentials, such as Kerberos tickets",
    },
    WayOut {
        key: Key::Connect,
        examples: &["127.0.0.1:2375", "127.0.0.1:22"],
        patterns: &["{127.0.0.0/8,0.0.0.0,[::1],[::]}:{22,2375,2376}", "unix:@/tmp/dbus*"],
        why: "that server starts processes outside the guard",
    },
    WayOut {
        key: Key::Connect,
        examples: &["169.254.169.254:80"],
        patterns: &["{169.254.0.0/16,100.100.100.200,[fd00:ec2::254]}:*"],
        why: "a cloud's metadata service hands out credentials",
    },
    WayOut {
        key: Key::Connect,
        examples: &["unix:/tmp/.X11-unix/X0", "unix:@/tmp/.X11-unix/X0"],
        patterns: &["unix:/tmp/.X11-unix", "unix:@/tmp/.X11-unix*", "unix:/run/user/*/wayland-*"],
        why: "an X client can type into your other windows",
    },
];

/// The ways out for one agent.
pub struct Boundary(Vec<(Key, Matcher, &'static str)>);

impl Boundary {
    /// Those that every policy has.
    pub(crate) fn of_context(context: &Context) -> Self {
        let mut ways = Vec::new();
        for WayOut { key, patterns, why, .. } in WAYS_OUT {
            // A pattern fails only where it needs a workspace and there is none.
            let matchers =
                patterns.iter().flat_map(|it| Matcher::parse(*key, it, Variables::Of(context)));
            ways.extend(matchers.flatten().map(|matcher| (*key, matcher, *why)));
        }
        Self(ways)
    }

    pub fn of(policy: &Resolved, context: &Context) -> Self {
        let Self(mut ways) = Self::of_context(context);
        // Presets deny nothing lightly, and their rules know where the person's symlinks lead. Only a
        // project's `.env` is something that a person may well hand over.
        let presets = policy
            .lists
            .iter()
            .chain(&policy.aside)
            .filter(|it| it.tier == Tier::Deny && preset_of_label(&it.file).is_some());
        for list in presets {
            let why = match list.key {
                Key::Read => "it holds credentials",
                Key::Connect => {
                    "what the agent runs could send your files there, under a key of its own"
                }
                Key::Command => "it can destroy your files or this machine",
                _ => "it is run or trusted later, outside the guard",
            };
            let rules = list.rules.iter().filter(|rule| !rule.pattern.contains("/.env"));
            ways.extend(rules.flat_map(|rule| &rule.any).map(|it| (list.key, it.clone(), why)));
        }
        // What a preset takes out of its grants by a tool's name, or for what the launch saw there.
        let grants = policy.lists.iter().filter(|it| {
            (it.tier, it.key, it.role) == (Tier::Allow, Key::Read, Role::Rule)
                && preset_of_label(&it.file).is_some()
        });
        let tokens = grants.flat_map(|it| &it.exceptions).filter(|rule| rule.origin.is_some());
        let why = "it may hold a token";
        ways.extend(tokens.flat_map(|rule| &rule.any).map(|it| (Key::Read, it.clone(), why)));
        Self(ways)
    }

    /// What an agent would gain by being allowed this one target, if that is a way out.
    pub fn crossed_by(&self, key: Key, target: &Target) -> Option<&'static str> {
        let names = target.target_names(Spelling::Exact);
        self.find(key, |way| names.iter().any(|name| way.covers_name(name, false, true)))
    }

    /// What an agent would gain by `lift`, if that is a way out.
    pub fn given_away_by(&self, lift: &Lift) -> Option<&'static str> {
        lift.any.iter().find_map(|matcher| self.met_by(lift.key(), matcher))
    }

    pub(crate) fn met_by(&self, key: Key, matcher: &Matcher) -> Option<&'static str> {
        self.find(key, |way| matcher.meets(way))
    }

    fn find(&self, key: Key, test: impl Fn(&Matcher) -> bool) -> Option<&'static str> {
        let bearing = sources(Tier::Deny, key);
        Some(self.0.iter().find(|(key, way, _)| bearing.contains(key) && test(way))?.2)
    }
}

#[cfg(test)]
#[test]
fn every_way_out_parses() {
    for WayOut { key, patterns, .. } in WAYS_OUT {
        for pattern in *patterns {
            Matcher::parse(*key, pattern, Variables::Placeholders).expect(pattern);
        }
    }
}
