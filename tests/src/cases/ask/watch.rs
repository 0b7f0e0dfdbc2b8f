//! `agent-guard watch`, in tmux.

use super::*;

cases!(watch_answers_with_one_key, watch_accepts_a_held_file_and_allows_a_denial);

/// Waits until the selected row has `text`, and takes `key`.
#[track_caller]
fn prompt(terminal: &Terminal, text: &str, key: &str) {
    wait_until(text, || {
        let screen = terminal.screen();
        screen.lines().any(|it| it.starts_with("> ") && it.contains(text))
            && screen.contains(&format!("[{key}] "))
    });
}

#[track_caller]
fn answer(terminal: &Terminal, text: &str, key: &str) {
    prompt(terminal, text, key);
    terminal.press(&[key]);
}

fn watch_answers_with_one_key() {
    let (scratch, agent) = setup(ASK_TOUCH);
    deny_earlier_requests();
    guard(DEV, &["watch"]).fails().says("needs a terminal");
    let terminal = Terminal::start("/", "agent-guard approvals watch && stty -a");
    terminal.see("waiting 0");

    let script = "for name in once denied hour always elsewhere; do touch $name || :; done
                  touch -- --token hunter2";
    let job = Job::sh(&agent, script);
    answer(&terminal, "touch once", "o");
    // Neither a paste nor an arrow key (`ESC [ A`) is an answer.
    prompt(&terminal, "touch denied", "a");
    terminal.press(&["a banana", "Up"]);
    terminal.resize(100, 30);
    terminal.see(&format!("\n{}\n", "─".repeat(100)));
    for (name, key) in [("denied", "d"), ("hour", "h"), ("always", "a")] {
        answer(&terminal, &format!("touch {name}"), key);
    }
    prompt(&terminal, "touch elsewhere", "d");
    pending(&agent)[0].answer("deny");
    answer(&terminal, "--token [redacted]", "r");
    terminal.see("--token hunter2");
    terminal.press(&["d"]);
    job.finish().exits(KILLED);
    let made = ["once", "denied", "hour", "always", "elsewhere"].map(|name| scratch.exists(name));
    assert_eq!(made, [true, false, true, true, false]);
    let approved = listed(DEV, "approved", &agent);
    assert_eq!(Vec::from_iter(approved.iter().map(|a| a.0["expires"].is_null())), [false, true]);

    terminal.press(&["C-c"]);
    assert!(terminal.see("ended with 0").contains(" icanon iexten echo "));
}

fn watch_accepts_a_held_file_and_allows_a_denial() {
    let daemon = Daemon::with_config("log.path = '/var/log/agent-guard/own.jsonl'");
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch)
        .rules("review.write = ['${workspace}/.envrc']\ndeny.read = ['**/note*']");
    let terminal = Terminal::start("/", "agent-guard watch");
    terminal.see("Waiting for requests");
    daemon.stop();
    terminal.see("still trying");
    daemon.start();

    scratch.write("notes", "");
    scratch.write("note\x1b[2J", "");
    let script = "cat notes || seq 150 >.envrc; until test -e go; do sleep 0.2; done
                  cat notes; cat note?[2J";
    let job = Job::sh(&agent, script);
    prompt(&terminal, "held review /home/dev/work/.envrc", "o");
    assert!(!terminal.see("MORE LINES").contains("| +150"));
    terminal.press(&["NPage"; 20]);
    terminal.see("| +150");
    shell(DEV, "cat ~/work/.envrc").ran().fails();
    terminal.press(&["o"]);
    wait_until("the release", || shell(DEV, "cat ~/work/.envrc").status().unwrap().success());

    answer(&terminal, "deny read /home/dev/work/notes", "y");
    terminal.see("may now read /home/dev/work/notes");
    terminal.see("denials 0");
    scratch.write("go", "");
    assert_eq!(job.finish().fails().stderr.matches("cat: notes:").count(), 1);
    terminal.see("[2J");
    terminal.see("denials 1");
    terminal.press(&["q"]);
    terminal.see("ended with 0");
}
