//! From a pattern as a person types it, in some directory, to one that means the same anywhere.

use std::path::{Component, Path};

use guard_common::verdict::{Op, Verdict};

use crate::context::Context;
use crate::error::Error;
use crate::keys::{Key, Tier};
use crate::lift::{Lift, any_of};
use crate::pattern::{End, Matcher, PathGlob, Variables, escape_path};
use crate::rules::Resolved;
use crate::system::{Symlinks, System};
use crate::target::Target;

/// `text` as an absolute pattern. The name of a file that exists is no pattern, whatever it holds.
fn absolute(text: &str, here: &Path, system: &dyn System) -> String {
    let exists = || system.lstat(&here.join(text)).is_ok();
    let (mut base, mut rest) = (here.to_owned(), Path::new(text).components());
    if text.starts_with(['/', '~']) || text.starts_with("${") || text.starts_with("**/") {
        return if text.starts_with('/') && exists() { escape_path(text) } else { text.to_owned() };
    }
    while let Some(step @ (Component::CurDir | Component::ParentDir)) = rest.clone().next() {
        if step == Component::ParentDir {
            base.pop();
        }
        rest.next();
    }
    let rest = rest.as_path();
    let rest = if exists() { escape_path(rest) } else { rest.display().to_string() };
    let end = ["/.", "/"].into_iter().find(|end| text.ends_with(end)).unwrap_or_default();
    let path = format!("{}/{rest}", escape_path(base));
    format!("{}{end}", path.trim_end_matches('/'))
}

/// The pattern with its symlinks followed. An agent that could have made one might be aiming the
/// person's approval at a file of its own choice.
fn real(
    glob: &PathGlob,
    key: Key,
    policy: &Resolved,
    system: &dyn System,
) -> Result<PathGlob, Error> {
    let path = glob.literal_part();
    // Deleting a symlink doesn't follow it.
    let is_link_itself = key == Key::Delete && glob.is_literal() && glob.end == End::Any;
    let (followed, last) = match path.parent().zip(path.file_name()).filter(|_| is_link_itself) {
        Some((parent, name)) => (parent, Some(name)),
        None => (&*path, None),
    };
    let mut route = Symlinks::new(system).walk(followed);
    route.real.extend(last);
    let is_writable =
        |link: &Path| policy.decide(Op::Write, &Target::file(link)).verdict == Some(Verdict::Allow);
    if let Some(hop) = route.hops.iter().find(|hop| is_writable(&hop.link)) {
        let message = format!("{} is a symlink that the agent could have made", hop.link.display());
        return Err(
            Error::new(message).help(format!("if you mean {}, name that", route.real.display()))
        );
    }
    Ok(glob.with_literal_part(&route.real))
}

impl Lift {
    /// Reads `text` as typed in the directory `here`, for an agent with this policy and context.
    pub fn typed(
        (key, text, over): (Key, &str, Tier),
        here: &Path,
        policy: &Resolved,
        context: &Context,
        system: &dyn System,
    ) -> Result<Self, Error> {
        if text.trim().is_empty() {
            return Err(Error::new("the pattern is empty"));
        }
        let text = match (key, text.strip_prefix("unix:").filter(|name| !name.starts_with('@'))) {
            (Key::Connect, Some(path)) => format!("unix:{}", absolute(path, here, system)),
            _ if key.is_for_files() => absolute(text, here, system),
            _ => text.to_owned(),
        };
        let spell = |matcher: &Matcher| match matcher {
            Matcher::Path(glob) => Ok(Matcher::Path(real(glob, key, policy, system)?).spell(key)),
            other => Ok(other.to_string()),
        };
        let any = Matcher::parse(key, &text, Variables::Of(context))?;
        if any.is_empty() {
            return Err(Error::new(format!("`{text}` stands for nothing in this workspace")));
        }
        Self::new(key, &any_of(any.iter().map(spell).collect::<Result<_, Error>>()?), over)
    }
}
