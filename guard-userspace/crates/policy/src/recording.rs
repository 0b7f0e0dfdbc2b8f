//! Which allowed actions a stack records.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use crate::context::Context;
use crate::keys::{Key, Role, Tier};
use crate::pattern::{End, Matcher, Name, PathGlob};
use crate::rules::{List, Resolved, Rule};
use crate::spelling::Spelling;
use crate::stack::Stack;
use crate::target::Target;

/// A checkpoint has no use for changes here, unless the workspace lies inside.
const SCRATCH: [&str; 5] = ["/dev", "/proc", "/sys", "/tmp", "/var/tmp"];

fn trees<'a>(roots: impl IntoIterator<Item = &'a Path>) -> Vec<Arc<Rule>> {
    let rule = |root: &Path| {
        let mut glob = PathGlob::literal(root, End::Any);
        glob.names.push(Name::AnyDepth);
        Rule::new(glob.to_string(), 0, vec![Matcher::Path(glob)]).into()
    };
    roots.into_iter().map(rule).collect()
}

impl Resolved {
    /// This policy, recording the changes that a run with a checkpoint has to know.
    #[must_use]
    pub fn recording_changes(&self, context: &Context) -> Self {
        let own = [context.workspace.as_deref(), context.git_common_dir.as_deref()];
        let in_scratch = |path: &&Path| SCRATCH.iter().any(|it| path.starts_with(it));
        let images = self.containers_rule().and_then(|_| context.containers());
        let mut lists = Vec::new();
        for key in [Key::Write, Key::Delete] {
            let empty =
                List { role: Role::Record, ..List::new(Tier::Deny, key, "checkpoint".into()) };
            let (rules, exceptions) = (
                trees([Path::new("/")]),
                trees(SCRATCH.map(Path::new).into_iter().chain(images.as_deref())),
            );
            lists.push(List { rules, exceptions, ..empty.clone() });
            let rules = trees(own.into_iter().flatten().filter(in_scratch));
            lists.push(List { rules, ..empty });
        }
        self.also_watching(Vec::new(), lists)
    }
}

impl Stack {
    fn record_lists(&self, key: Key) -> impl Iterator<Item = &List> {
        self.policies().flat_map(|(_, it)| &it.recorded).filter(move |list| list.key == key)
    }

    pub fn records_anything(&self) -> bool {
        self.policies().any(|(_, policy)| !policy.recorded.is_empty())
    }

    /// Whether any layer records this, whatever its mode.
    pub fn records(&self, key: Key, target: &Target) -> bool {
        let names = target.target_names(Spelling::Exact);
        self.record_lists(key).any(|list| names.iter().any(|name| list.find(name).is_some()))
    }

    /// Whether any layer records a connection to `peer`, to which the name `host` led. Without a
    /// resolver no name is known, so a pattern for a host records all of its ports.
    pub fn records_peer(&self, peer: SocketAddr, host: Option<&str>) -> bool {
        let host = host.map(|name| Target::Host { name: name.into(), port: peer.port() });
        let targets = Vec::from_iter(host.into_iter().chain([Target::Address(peer)]));
        let names = Vec::from_iter(targets.iter().flat_map(|it| it.target_names(Spelling::Exact)));
        let covers = |rules: &[Arc<Rule>]| {
            rules.iter().any(|rule| names.iter().any(|name| rule.covers(name, false, true)))
        };
        let may_be_named = |list: &List| {
            let has_port =
                |it: &Matcher| matches!(it, Matcher::Host(it) if it.ports.contains(peer.port()));
            list.matchers().any(has_port) && !self.has_host_rules()
        };
        self.record_lists(Key::Connect)
            .any(|list| (covers(&list.rules) || may_be_named(list)) && !covers(&list.exceptions))
    }
}
