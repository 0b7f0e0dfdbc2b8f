//! One row of the pane: what it shows, and what each key does to it.

use guard_policy::Key;
use guard_policy::text::printable;
use guard_protocol::approvals::{Answer, Pending};
use guard_protocol::events::Event;

use crate::cli::allow::{allow, owner_of};
use crate::cli::approvals::{allow_pattern, answer, show};

#[derive(Clone, Copy)]
pub enum Item<'a> {
    Request(&'a Pending),
    Denial(&'a Event),
}

/// A key, its label, and its work, which says what it did.
pub type Action<'a> = (char, &'static str, Box<dyn FnOnce() -> anyhow::Result<String> + 'a>);

impl<'a> Item<'a> {
    /// It names all that a key would allow, so a selection can't come to mean anything else.
    pub fn id(self) -> String {
        match self {
            Self::Request(it) => it.summary.id.clone(),
            Self::Denial(Event { uid, agent, subagent, workspace, op, target, allow, .. }) => {
                format!("{:?}", (uid, agent, subagent, workspace, op, target, allow))
            }
        }
    }

    pub fn row(self) -> String {
        match self {
            Self::Request(it) => {
                let state = if it.change.is_some() { "held" } else { "asks" };
                format!("{state} {} {} [{}]", it.summary.op, it.summary.target, it.actor())
            }
            Self::Denial(event) => event.headline(),
        }
    }

    pub fn details(self, reveal: bool) -> String {
        let lines = match self {
            Self::Request(it) => {
                let pattern = it.pattern.as_ref().map(|it| format!("\nits pattern: {it}"));
                return show::pending(it, reveal) + &pattern.unwrap_or_default();
            }
            Self::Denial(event) => {
                let place = event.workspace.as_ref().map(|it| format!(" in {it}"));
                let Event { time, exe, uid, .. } = event;
                let cause = format!("{time} by {exe} (uid {uid}){}", place.unwrap_or_default());
                [Some(event.headline()), Some(cause), event.reference(), event.remedy()]
            }
        };
        Vec::from_iter(lines.iter().flatten().map(|it| printable(it))).join("\n")
    }

    /// A denial shares no key with a request, which may take the selection from it at any moment.
    pub fn actions(self) -> Vec<Action<'a>> {
        let request = match self {
            Self::Request(request) => request,
            Self::Denial(event) => {
                let offer = Key::from_name(&event.op).zip(event.allow.clone());
                let action = |(key, pattern)| -> Action<'a> {
                    let work = move || allow(owner_of(event), key, vec![pattern], None);
                    ('y', "allow until revoked", Box::new(work))
                };
                return Vec::from_iter(offer.map(action));
            }
        };
        let id = || request.summary.id.clone();
        let answers: &[_] = match request {
            Pending { change: Some(_), .. } => {
                &[('o', "accept", Answer::Once), ('d', "reject", Answer::Deny)]
            }
            Pending { once_only: true, .. } => {
                &[('o', "once", Answer::Once), ('d', "deny", Answer::Deny)]
            }
            _ => &[
                ('o', "once", Answer::Once),
                ('d', "deny", Answer::Deny),
                ('h', "for 1 hour", Answer::For(3600)),
                ('a', "always", Answer::Allow),
            ],
        };
        let exact = answers.iter().map(|&(key, label, it)| -> Action<'a> {
            (key, label, Box::new(move || answer(id(), it)))
        });
        let pattern = request.pattern.clone().map(|it| -> Action<'a> {
            ('p', "always its pattern", Box::new(move || allow_pattern(id(), it, None)))
        });
        exact.chain(pattern).collect()
    }
}
