//! What the model is told after a denial. On its own, "Permission denied" invites retries.

use std::collections::HashSet;

use guard_policy::text::printable;
use guard_protocol::events::Event;

/// A build can be refused thousands of times; a few lines say enough.
const MAX_LINES: usize = 8;
const MAX_TARGET_CHARS: usize = 200;

pub fn explain(events: &[&Event]) -> Option<String> {
    let mut seen = HashSet::new();
    let distinct: Vec<_> = events.iter().filter(|e| seen.insert((&e.op, &e.target))).collect();
    if distinct.is_empty() {
        return None;
    }
    let mut text = String::from("agent-guard, which enforces the user's policy, blocked:\n");
    for event in distinct.iter().take(MAX_LINES) {
        // Quoted, since whoever named the file may have written for the model.
        let target: String = event.target.chars().take(MAX_TARGET_CHARS).collect();
        let mut line = format!("- {} {target:?}: {}", event.op, event.cause());
        if let Some(request) = &event.request {
            line += &format!("; the user can run `agent-guard approvals allow {request}`");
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
