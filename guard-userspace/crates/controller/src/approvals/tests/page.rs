//! The page in a real browser. With `SCREENSHOT=FILE`, this also takes the picture for the docs.

use std::sync::Mutex;
use std::time::SystemTime;

use super::browser::Browser;
use super::*;
use crate::approvals::{CommandSubject, timestamp};
use guard_protocol::events::{Event, RuleRef};

fn denial(subagent: Option<&str>, op: &str, target: &str, rule: Option<(&str, u32)>) -> Event {
    let rule = rule.map(|(pattern, line)| RuleRef {
        tier: "deny".into(),
        pattern: pattern.into(),
        file: "app.toml".into(),
        line,
    });
    Event {
        time: timestamp(SystemTime::now()),
        agent: "main".into(),
        subagent: subagent.map(String::from),
        verdict: "deny".into(),
        op: op.into(),
        target: target.into(),
        policy: "app".into(),
        rule,
        count: 1,
        ..Event::default()
    }
}

fn status(_uid: u32) -> Value {
    let lint =
        json!({ "id": "lint", "type": null, "policy": null, "processes": 1, "subagents": [] });
    let review = json!({
        "id": "review", "type": "explore", "policy": "read-only", "processes": 2, "subagents": [lint],
    });
    let main = json!({
        "id": "main", "user": "dev", "policy": "app", "mode": "enforce", "processes": 4,
        "subagents": [review],
    });
    json!({ "enforcing": true, "agents": [main] })
}

/// Fills the page with a typical scene. Returns the id of its command.
fn stage(fixture: &Fixture) -> String {
    let command = Subject::Command(CommandSubject {
        digest: "0".into(),
        line: "/usr/bin/git push https://dev:[redacted]@git.example.com/app main".into(),
        directory: "/home/dev/app".into(),
        notes: Vec::new(),
        unredacted: Some("/usr/bin/git push https://dev:hunter2@git.example.com/app main".into()),
        once_only: false,
        cut: false,
    });
    let connect = Subject::Connect { target: "pypi.org:443".into() };
    let earlier = fixture.approvals.request(owner(ALICE), None, connect).unwrap();
    fixture.answer(ALICE, &earlier, Answer::For(3600)).unwrap();
    let id = fixture.approvals.request(owner(ALICE), None, command).unwrap();
    fixture.approvals.request(owner(ALICE), Some("review".into()), read("/home/dev/notes/plan.md"));
    id
}

#[test]
fn the_page_shows_agents_and_denials_and_answers_requests() {
    let denials = Arc::new(Mutex::new(vec![
        denial(None, "delete", "/home/dev/photos/2025.tar", None),
        denial(Some("review/lint"), "read", "/home/dev/app/.env", Some(("**/.env", 12))),
    ]));
    let recent = denials.clone();
    let denials_view = Arc::new(move |_| recent.lock().unwrap().clone());
    let fixture = web::serving(Views { status: Arc::new(status), denials: denials_view });
    let command = stage(&fixture);
    fixture.ask_to_read(BOB, "/home/bob/private");
    let link: String = fixture.call(ALICE, Call::Web).unwrap();

    let mut browser = Browser::start();
    browser.open(&link);
    browser.see("#pending", "main/review wants to read");
    browser.see("#agents ul ul", "lint");
    browser.see("#denials", "\"**/.env\" at app.toml:12");
    assert_eq!(browser.eval("document.title"), "(2) agent-guard");
    assert_eq!(browser.eval("location.hash"), "");
    assert_eq!(browser.eval("/hunter2|bob/.test(document.body.innerText)"), false);
    if let Some(path) = std::env::var_os("SCREENSHOT") {
        eventually("buttons", || {
            (browser.eval("!document.querySelector(':disabled')") == true).then_some(())
        });
        browser.screenshot(path.as_ref());
    }

    browser.click("git push", "Always");
    browser.see("#approved", "git push");
    browser.click("plan.md", "Deny");
    browser.click("git push", "Revoke");
    let log = eventually("the answers", || Some(fixture.answer_log()).filter(|log| log.len() == 4));
    let mut answers: Vec<_> = log[1..].iter().map(|l| l["answer"].as_str().unwrap()).collect();
    answers.sort();
    assert_eq!(answers, ["allow", "deny", "revoke"]);
    assert_eq!([&log[1]["id"], &log[1]["by"]], [&command, "web:1000"]);

    // What arrives later shows without a reload, and as text.
    let markup = "/<img src=x onerror=alert(1)>\u{202e}";
    fixture.ask_to_read(ALICE, markup);
    denials.lock().unwrap().push(denial(Some(markup), "read", markup, None));
    for list in ["#pending", "#denials"] {
        browser.see(list, r"/<img src=x onerror=alert(1)>\u{202e}");
    }
    assert_eq!(browser.eval("document.images.length"), 0);

    browser.eval("document.body.replaceChildren(); location.reload()");
    browser.click("onerror", "Allow once");
    browser.see("#approved", "once");

    browser.eval("sessionStorage.clear()");
    browser.open(&link);
    browser.see("#notice", "used already");
    browser.see("#health", "Signed out");
    assert_eq!(browser.errors, [] as [Value; 0]);
}
