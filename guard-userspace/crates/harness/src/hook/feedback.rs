//! What the model is told after a denial. On its own, "Permission denied" invites retries.

use std::collections::HashSet;

use guard_policy::text::printable;
use guard_protocol::events::Event;

/// A build can be refused thousands of times; a few lines say enough.
const MAX_LINES: usize = 8;
const MAX_TARGET_CHARS: usize = 200;

/// The hook runs after the command, so a question that no denial followed was answered with yes.
fn was_released(event: &Event) -> bool {
    event.verdict == "ask" && ["command", "exec"].contains(&&*event.op)
}

pub fn explain(events: &[&Event]) -> Option<String> {
    // A held command has a second event if it is denied, and that one says why.
    let mut seen = HashSet::new();
    let mut distinct: Vec<_> =
        events.iter().rev().filter(|e| seen.insert((&e.op, &e.target))).collect();
    distinct.retain(|event| !was_released(event));
    distinct.reverse();
    if distinct.is_empty() {
        return None;
    }
    let mut text = String::from("agent-guard, which enforces the user's policy, blocked:\n");
    for event in distinct.iter().take(MAX_LINES) {
        // Quoted, since whoever named the file may have written for the model.
        let target: String = event.target.chars().take(MAX_TARGET_CHARS).collect();
        let mut line = format!("- {} {target:?}: {}", event.op, event.cause());
        if let Some(remedy) = event.remedy().filter(|it| it.len() <= 2 * MAX_TARGET_CHARS) {
            line += &format!("; for the user only, {remedy}");
        }
        text += &(printable(&line) + "\n");
    }
    if distinct.len() > MAX_LINES {
        text += &format!("- and {} more\n", distinct.len() - MAX_LINES);
    }
    text += "The kernel applies these rules to every program, so a retry or another tool will \
        fail too. Go on without this access, or tell the user what you need and why.";
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_folded_and_a_name_stays_on_its_line() {
        let event = |n| Event { op: "read".into(), target: format!("/a\n{n}"), ..Event::default() };
        let events: Vec<_> = (0..1000).map(|n| event(n % 20)).collect();
        let text = explain(&events.iter().collect::<Vec<_>>()).unwrap();
        assert_eq!(text.lines().count(), MAX_LINES + 3);
        assert!(text.contains(r#"- read "/a\n0""#) && text.contains("and 12 more"), "{text}");
        assert_eq!(explain(&[]), None);
    }
}
