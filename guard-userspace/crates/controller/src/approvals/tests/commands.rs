//! Held commands, with real processes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use super::*;
use crate::approvals::inspect;

fn subject(process: &Process) -> Subject {
    let held = process.held();
    inspect(held.pid, &held.program, me().uid, held.gid).unwrap()
}

/// Written by another process: a descriptor that a parallel test's fork inherited would make
/// the file busy.
fn install(from: &Path, to: &Path) {
    assert!(Command::new("install").args([from, to]).status().unwrap().success());
}

#[test]
fn an_allowed_command_is_remembered_until_revoked() {
    let (desk, process) = (Desk::new(), Process::with(&["push"]));
    let first = desk.hold(me(), &process);
    let id = first.id().to_owned();
    assert_eq!(desk.list(0).pending[0].pids, [process.child.id()]);
    desk.answer(0, &id, Answer::Allow).unwrap();
    assert!(desk.allowed(first));

    let desk = desk.restart();
    let again = desk.hold(me(), &Process::with(&["push"]));
    assert!(again.request.is_none() && desk.allowed(again));
    assert!(desk.hold(Owner { agent: "other".into(), ..me() }, &process).request.is_some());

    desk.answer(0, &id, Answer::Revoke).unwrap();
    assert!(desk.restart().hold(me(), &process).request.is_some());
}

#[test]
fn a_denial_reaches_every_waiter_and_is_not_remembered() {
    let (desk, process) = (Desk::new(), Process::with(&[]));
    let [first, second] = [(); 2].map(|()| desk.hold(me(), &process));
    assert_eq!(first.id(), second.id());
    desk.answer(0, first.id(), Answer::Deny).unwrap();
    assert!(!desk.allowed(first) && !desk.allowed(second));
    assert!(desk.hold(me(), &process).request.is_some());
}

#[test]
fn once_releases_one_process() {
    let (desk, process) = (Desk::new(), Process::with(&[]));
    let [first, second] = [(); 2].map(|()| desk.hold(me(), &process));
    desk.answer(0, first.id(), Answer::Once).unwrap();
    assert_fails(desk.answer(0, first.id(), Answer::Once), "no request");
    assert!(desk.allowed(first));
    let listing = desk.list(0);
    assert_eq!(listing.approved, []);
    desk.answer(0, &listing.pending[0].summary.id, Answer::Deny).unwrap();
    assert!(!desk.allowed(second));
}

#[test]
fn a_time_out_denies_and_clears_the_request() {
    let config = Config { timeout: Duration::from_millis(20), ..quiet_config() };
    let (desk, process) = (Desk::with(config, tempfile::tempdir().unwrap()), Process::with(&[]));
    let decision = desk.hold(me(), &process);
    let id = decision.id().to_owned();
    assert!(!desk.allowed(decision));
    assert_fails(desk.answer(0, &id, Answer::Allow), "timed out");
}

#[test]
fn a_request_leaves_with_its_last_process() {
    let (desk, process) = (Desk::new(), Process::with(&[]));
    for (decision, left) in [1, 0].map(|left| (desk.hold(me(), &process), left)) {
        decision.allowed.abort();
        assert!(desk.runtime.block_on(decision.allowed).is_err());
        assert_eq!(desk.approvals.pending_count(), left);
    }
}

#[test]
fn a_process_that_has_ended_is_denied_without_asking() {
    let (desk, mut process) = (Desk::new(), Process::with(&[]));
    process.child.kill().unwrap();
    let stat = format!("/proc/{}/stat", process.child.id());
    eventually("a zombie", || fs::read_to_string(&stat).unwrap().contains(") Z").then_some(()));
    let decision = desk.hold(me(), &process);
    assert!(decision.request.is_none() && !desk.allowed(decision));
}

#[test]
fn arguments_directory_name_and_loader_variables_are_bound() {
    let base = || {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "read line"]).current_dir("/").env_clear();
        command
    };
    let of = |command: &mut Command| subject(&Process::spawn(command));
    assert_eq!(of(&mut base()), of(base().arg0("sh").env("TERM", "dumb")));
    let long = "x".repeat(100_000);
    let all = [
        of(&mut base()),
        of(base().arg("")),
        of(base().arg("a b")),
        of(base().args(["a", "b"])),
        of(base().arg(OsStr::from_bytes(b"\xff"))),
        of(base().arg(r"\xff")),
        of(base().args(["--token", "one"])),
        of(base().args(["--token", "two"])),
        of(base().args([&long, "a"])),
        of(base().args([&long, "b"])),
        of(base().current_dir("/usr")),
        of(base().arg0("other")),
        of(base().env("BASH_ENV", "x")),
    ];
    for (index, subject) in all.iter().enumerate() {
        assert!(!all[..index].contains(subject), "variant {index} isn't told apart");
    }
    assert!(all[8].command().unwrap().cut);
}

#[test]
fn the_content_of_programs_and_scripts_is_bound() {
    let dir = tempfile::tempdir().unwrap();
    let [source, script, program] = ["source", "x.sh", "tool"].map(|name| dir.path().join(name));
    let look = |comment: &str| {
        fs::write(&source, format!("#!/bin/sh\nread line # {comment}\n")).unwrap();
        install(&source, &script);
        fs::write(&source, [&fs::read("/bin/sh").unwrap(), comment.as_bytes()].concat()).unwrap();
        install(&source, &program);
        [
            Process::spawn(&mut Command::new(&script)),
            Process::shell(dir.path(), &["-eu", "x.sh"]),
            Process::shell(dir.path(), &[script.to_str().unwrap()]),
            Process::spawn(&mut Command::new(&program)),
        ]
        .map(|process| subject(&process))
    };
    let (before, after) = (look("one"), look("two"));
    assert_eq!(before, look("one"));
    for (before, after) in before.iter().zip(&after) {
        assert_ne!(before, after);
        assert!(!before.command().unwrap().once_only);
    }
}

#[test]
fn a_script_that_changes_while_held_does_not_run() {
    let (desk, dir) = (Desk::new(), tempfile::tempdir().unwrap());
    fs::write(dir.path().join("x.sh"), "read line\n").unwrap();
    let process = Process::shell(dir.path(), &["x.sh"]);
    let decision = desk.hold(me(), &process);
    fs::write(dir.path().join("x.sh"), "read line\necho more\n").unwrap();
    desk.answer(0, decision.id(), Answer::Allow).unwrap();
    assert!(!desk.allowed(decision));
    assert!(desk.hold(me(), &process).request.is_some());
}

#[test]
fn a_script_that_is_no_file_is_never_remembered() {
    let (desk, dir) = (Desk::new(), tempfile::tempdir().unwrap());
    assert!(Command::new("mkfifo").arg(dir.path().join("fifo")).status().unwrap().success());
    for args in [&[][..], &["fifo"], &["/dev/stdin"]] {
        let process = Process::shell(dir.path(), args);
        let decision = desk.hold(me(), &process);
        assert_fails(desk.answer(0, decision.id(), Answer::Allow), "use --once");
        desk.answer(0, decision.id(), Answer::Once).unwrap();
        assert!(desk.allowed(decision));
    }
}

#[test]
fn scripts_are_read_with_the_users_rights() {
    let dir = tempfile::tempdir().unwrap();
    let script = dir.path().join("x.sh");
    fs::write(&script, "read line\n").unwrap();
    let process = Process::shell(dir.path(), &["x.sh"]);
    let opened = format!("/proc/{}/fd/10", process.child.id());
    let opened = [opened.clone(), opened.replace("fd/10", "fd/255")];
    eventually("the shell to open it", || opened.iter().find(|fd| Path::new(fd).exists()));
    fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
    // Root could read it either way, so it inspects for another user.
    let held = process.held();
    let (uid, gid) = if me().uid == 0 { (65534, 65534) } else { (me().uid, held.gid) };
    for (mode, unreadable) in [(0o644, false), (0o000, true)] {
        fs::set_permissions(&script, fs::Permissions::from_mode(mode)).unwrap();
        let subject = inspect(held.pid, &held.program, uid, gid).unwrap();
        assert_eq!(subject.command().unwrap().once_only, unreadable);
    }
}

#[test]
fn secrets_are_shown_on_request_and_never_written() {
    let (desk, process) = (Desk::new(), Process::with(&["--password", "hunter2"]));
    let decision = desk.hold(me(), &process);
    assert!(!format!("{:?}", desk.list(0)).contains("hunter2"));
    let revealed: Listing = desk.call(0, Call::List { reveal: true, after: None }).unwrap();
    assert!(revealed.pending[0].unredacted.as_ref().unwrap().ends_with("--password hunter2"));
    desk.answer(0, decision.id(), Answer::Allow).unwrap();
    for name in ["approvals.json", "answers.jsonl"] {
        let text = fs::read_to_string(desk.dir.path().join(name)).unwrap();
        assert!(text.contains("--password [redacted]") && !text.contains("hunter2"), "{text}");
    }
}
