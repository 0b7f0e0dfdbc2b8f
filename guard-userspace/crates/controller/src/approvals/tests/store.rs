use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};

use super::*;
use crate::approvals::store::Store;
use guard_protocol::approvals::limits::{ANSWER_LOG_BYTES, APPROVALS_PER_USER};

/// What the first release wrote. It must load for good.
const VERSION_1: &str = include_str!("approvals-v1.json");

fn desk_with(store: &str) -> Desk {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("approvals.json"), store).unwrap();
    Desk::with(quiet_config(), dir)
}

fn approved(desk: &Desk) -> Vec<String> {
    desk.list(0).approved.into_iter().map(|approval| approval.summary.target).collect()
}

#[test]
fn version_1_is_read_and_written_unchanged() {
    let desk = desk_with(VERSION_1);
    assert_eq!(approved(&desk), ["/usr/bin/git push origin main", r"/\xff", "example.test:443"]);
    let path = OsStr::from_bytes(b"/\xff").into();
    let standing = desk.approvals.standing(&owner(ALICE));
    assert_eq!(standing.len(), 1);
    assert_eq!(standing[0].subject, Subject::File { op: Op::Write, path });

    let mut store = Store::new(desk.dir.path()).unwrap();
    let loaded = store.load().unwrap();
    store.prepare(&loaded).unwrap().commit().unwrap();
    assert_eq!(fs::read_to_string(desk.dir.path().join("approvals.json")).unwrap(), VERSION_1);
}

#[test]
fn lasting_answers_survive_a_restart_and_once_does_not() {
    let desk = Desk::new();
    for (path, answer) in [
        ("/once", Answer::Once),
        ("/always", Answer::Allow),
        ("/hour", Answer::For(3600)),
        ("/denied", Answer::Deny),
    ] {
        desk.answer(ALICE, &desk.ask_to_read(ALICE, path), answer).unwrap();
    }
    let desk = desk.restart();
    assert_eq!(approved(&desk), ["/always", "/hour"]);
    for name in ["approvals.json", "answers.jsonl"] {
        assert_eq!(fs::metadata(desk.dir.path().join(name)).unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_crash_at_any_point_of_a_write_leaves_the_old_approvals() {
    let mut desk = desk_with(VERSION_1);
    let before = approved(&desk);
    let mut store = Store::new(desk.dir.path()).unwrap();
    let loaded = store.load().unwrap();
    drop(store.prepare(&loaded[..1]).unwrap());
    let draft = desk.dir.path().join("approvals.json.new");
    let written = fs::read(&draft).unwrap();
    for length in [written.len(), written.len() / 2, 0] {
        fs::write(&draft, &written[..length]).unwrap();
        desk = desk.restart();
        assert_eq!(approved(&desk), before);
    }
    fs::write(&draft, VERSION_1.repeat(2)).unwrap();
    desk.answer(ALICE, "0a1b2c3d", Answer::Revoke).unwrap();
    assert_eq!(approved(&desk.restart()), before[1..]);
}

#[test]
fn a_store_that_cannot_be_read_approves_nothing_and_is_kept() {
    for (text, problem) in [
        (VERSION_1[..400].to_owned(), "at line 16"),
        (VERSION_1.replace("\"version\": 1", "\"version\": 2"), "has version 2"),
        (VERSION_1.replacen("\"by\"", "\"only_on\": 1, \"by\"", 1), "unknown field `only_on`"),
    ] {
        let desk = desk_with(&text);
        let listing = desk.list(0);
        assert_eq!(listing.approved, []);
        let reported = &listing.problems[0];
        assert!(reported.contains("approvals.json") && reported.contains(problem), "{reported}");
        let id = desk.ask_to_read(ALICE, "/a");
        assert_fails(desk.answer(ALICE, &id, Answer::Allow), "repair or remove");
        desk.answer(ALICE, &id, Answer::Once).unwrap();
        assert_eq!(fs::read_to_string(desk.dir.path().join("approvals.json")).unwrap(), text);
    }
}

#[test]
fn a_full_disk_allows_nothing_but_still_denies_and_revokes() {
    for name in ["approvals.json.new", "answers.jsonl"] {
        let desk = desk_with(VERSION_1);
        symlink("/dev/full", desk.dir.path().join(name)).unwrap();
        let id = desk.ask_to_read(ALICE, "/a");
        assert_fails(desk.answer(ALICE, &id, Answer::Allow), "No space left");
        desk.answer(ALICE, &id, Answer::Deny).unwrap();
        let revoked = desk.answer(ALICE, "1a1b2c3d", Answer::Revoke);
        assert_eq!(revoked.is_ok(), name == "answers.jsonl");
        assert_eq!(desk.approvals.standing(&owner(ALICE)), []);
        assert!(!approved(&desk.restart()).contains(&"/a".into()));
    }
}

#[test]
fn a_user_has_a_limited_number_of_approvals() {
    let mut store: Value = serde_json::from_str(VERSION_1).unwrap();
    store["approvals"] = vec![store["approvals"][2].clone(); APPROVALS_PER_USER].into();
    let desk = desk_with(&store.to_string());
    assert_fails(desk.answer(0, &desk.ask_to_read(ALICE, "/a"), Answer::Allow), "revoke some");
    desk.answer(0, &desk.ask_to_read(BOB, "/a"), Answer::Allow).unwrap();
}

#[test]
fn the_log_names_who_answered_survives_a_torn_line_and_rotates() {
    let desk = Desk::new();
    let log = desk.dir.path().join("answers.jsonl");
    fs::write(&log, "{\"version\":1,\"ti").unwrap();
    let id = desk.ask_to_read(ALICE, "/a");
    desk.answer(ALICE, &id, Answer::Allow).unwrap();
    let mut line = desk.answer_log().remove(0);
    humantime::parse_rfc3339(line["time"].take().as_str().unwrap()).unwrap();
    let expected = json!({
        "version": 1, "time": null, "answer": "allow", "by": "terminal:1000", "expires": null,
        "id": id, "uid": 1000, "agent": "main", "workspace": "/home/dev/app", "op": "read",
        "target": "/a", "directory": null, "notes": [],
    });
    assert_eq!(line, expected);

    fs::File::options().write(true).open(&log).unwrap().set_len(ANSWER_LOG_BYTES).unwrap();
    desk.answer(0, &id, Answer::Revoke).unwrap();
    let line = desk.answer_log().remove(0);
    assert_eq!([&line["answer"], &line["by"]], ["revoke", "terminal:0"]);
    assert!(log.with_extension("jsonl.1").exists());
}
