//! The pattern that is offered for a request, so that a person answers once for all its like.

use std::path::Path;

use guard_policy::text::from_bytes;
use guard_policy::{Target, escape_path, escape_word};

use super::interpreter;
use super::redact::redact;

/// Programs whose arguments are another command.
const LAUNCHERS: [&str; 11] = [
    "busybox", "chrt", "env", "ionice", "nice", "nohup", "setsid", "stdbuf", "sudo", "timeout",
    "xargs",
];

/// `git commit *` for a command, and its directory for a file or a URL that lies deep enough.
pub(crate) fn suggest(target: &Target, home: &Path) -> Option<String> {
    match target {
        Target::Command { names, args, .. } => for_command(names, args),
        Target::Path { names, .. } => {
            let directory = names.first()?.parent()?;
            let is_wide = home.starts_with(directory) || directory.components().count() <= 2;
            (!is_wide).then(|| format!("{}/**", escape_path(directory)))
        }
        Target::Request(request) => request.pattern_for_its_like(),
        _ => None,
    }
}

fn for_command(names: &[Vec<u8>], args: &[Vec<u8>]) -> Option<String> {
    let runs_anything =
        |name: String| LAUNCHERS.contains(&&*name) || interpreter::inputs(&name, &[]).is_some();
    if names.iter().map(|name| from_bytes(name)).any(runs_anything) {
        return None;
    }
    let (program, first) = (escape_word(names.first()?), args.first().map(|arg| from_bytes(arg)));
    let is_plain = |word: &String| {
        (1..=24).contains(&word.len())
            && word.bytes().all(|c| c.is_ascii_alphabetic() || c == b'-')
            && redact(std::slice::from_ref(word))[0] == *word
    };
    match first {
        // Options come before git's subcommand, so they would leave that open.
        Some(word) if word.starts_with('-') && program == "git" => None,
        Some(word) if is_plain(&word) => Some(format!("{program} {word} *")),
        _ => Some(format!("{program} *")),
    }
}

#[cfg(test)]
mod tests {
    use guard_common::verdict::Op;

    use super::*;

    #[test]
    fn a_suggestion_covers_the_like_and_never_everything() {
        for (op, target, pattern) in [
            (Op::Command, "git commit -m 'a b'", Some("git commit *")),
            (Op::Command, "make", Some("make *")),
            (Op::Command, "rm -f a.o", Some("rm -f *")),
            (Op::Command, "curl https://example.com/", Some("curl *")),
            (Op::Command, "git -C app push", None),
            (Op::Command, "bash deploy.sh", None),
            (Op::Command, "env git push", None),
            (Op::Read, "/home/dev/notes/[a]/plan.md", Some(r"/home/dev/notes/\[a]/**")),
            (Op::Read, "/home/dev/plan.md", None),
            (Op::Write, "/etc/hosts", None),
            (Op::Connect, "10.0.0.5:5432", None),
        ] {
            let target = Target::parse(op, target).unwrap();
            assert_eq!(suggest(&target, "/home/dev".as_ref()).as_deref(), pattern, "{target:?}");
        }
    }
}
