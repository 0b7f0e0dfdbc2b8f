//! File and connect requests.

use std::time::SystemTime;

use super::*;
use guard_protocol::approvals::limits::*;

#[test]
fn repeats_fold_into_one_request() {
    let fixture = Fixture::new();
    let id = fixture.ask_to_read(ALICE, "/a");
    assert_eq!(fixture.ask_to_read(ALICE, "/a"), id);
    assert_ne!(fixture.ask_to_read(ALICE, "/b"), id);
    assert_ne!(fixture.ask_to_read(BOB, "/a"), id);
    assert_eq!(fixture.approvals.pending_count(), 3);
    assert_eq!(fixture.list(ALICE).pending[0].count, 2);
    assert_eq!(fixture.approvals.active(&owner(ALICE)), []);
}

#[test]
fn a_flood_is_capped_and_leaves_room_for_others() {
    let fixture = Fixture::new();
    let flood = |owner: Owner| {
        let ask = |n| {
            fixture.approvals.request(owner.clone(), None, read(&format!("/{n}")), Hints::default())
        };
        (0..100).filter_map(ask).count()
    };
    assert_eq!(flood(me()), PENDING_PER_OWNER);
    let process = Process::with(&[]);
    assert!(fixture.hold(me(), &process).request.is_some(), "files crowded out a command");

    let agents = |uid| (0..10).map(|n| flood(Owner { agent: n.to_string(), ..owner(uid) })).sum();
    let accepted: Vec<usize> = (70_000..70_010).map(agents).collect();
    assert_eq!(accepted[..2], [PENDING_PER_USER; 2]);
    assert_eq!(fixture.approvals.pending_count(), PENDING_IN_ALL + 1);
}

#[test]
fn an_approval_is_for_one_user_agent_and_workspace() {
    let fixture = Fixture::new();
    let id = fixture.ask_to_read(ALICE, "/a");
    assert!(fixture.answer(ALICE, &id, Answer::Allow).unwrap().applied);
    let active = fixture.approvals.active(&owner(ALICE));
    assert_eq!((active[0].subject(), active[0].expires), (Some(&read("/a")), None));
    for other in [
        owner(BOB),
        Owner { agent: "other".into(), ..owner(ALICE) },
        Owner { workspace: None, ..owner(ALICE) },
    ] {
        assert_eq!(fixture.approvals.active(&other), []);
    }
    assert_eq!(fixture.ask_to_read(ALICE, "/a"), id, "a late report asked again");
    assert_eq!(fixture.approvals.pending_count(), 0);
}

#[test]
fn users_see_and_answer_only_their_own_and_root_all() {
    let fixture = Fixture::new();
    let id = fixture.ask_to_read(ALICE, "/a");
    assert_eq!(fixture.list(BOB).pending, []);
    for answer in [Answer::Allow, Answer::Once, Answer::Deny] {
        assert_fails(fixture.answer(BOB, &id, answer), "no request");
    }
    assert_eq!(fixture.list(0).pending.len(), 1);
    fixture.answer(0, &id, Answer::Allow).unwrap();
    assert_eq!(fixture.list(BOB).approved, []);
    assert_fails(fixture.answer(BOB, &id, Answer::Revoke), "no approval");
    assert_eq!(fixture.list(ALICE).approved[0].by, "terminal:0");
}

#[test]
fn the_first_answer_wins() {
    let fixture = Fixture::new();
    for round in 0..10 {
        let id = fixture.ask_to_read(ALICE, &format!("/{round}"));
        let (fixture, id) = (&fixture, &id);
        let won = std::thread::scope(|scope| {
            [Answer::Allow, Answer::Deny, Answer::Once]
                .map(|answer| scope.spawn(move || fixture.answer(ALICE, id, answer).is_ok()))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(won.iter().filter(|won| **won).count(), 1);
        let stands = fixture.approvals.active(&owner(ALICE)).iter().any(|s| s.id == *id);
        assert_eq!(stands, !won[1]);
    }
    assert_eq!(fixture.answer_log().len(), 10);
}

#[test]
fn an_answer_returns_only_when_the_kernel_has_it() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), Runtime::new().unwrap());
    let approvals = open(dir.path(), quiet_config());
    let id = approvals.request(owner(ALICE), None, read("/a"), Hints::default()).unwrap();
    for (answer, active) in [(Answer::Allow, 1), (Answer::Revoke, 0)] {
        let mut changes = approvals.rollout().changes();
        let (caller, id, alice) = (approvals.clone(), id.clone(), Person::at_terminal(ALICE));
        let reply = runtime.spawn(async move { caller.answer(alice, &id, answer).await.unwrap() });
        runtime.block_on(changes.changed()).unwrap();
        assert_eq!(approvals.active(&owner(ALICE)).len(), active);
        std::thread::sleep(Duration::from_millis(50));
        assert!(!reply.is_finished());
        approvals.rollout().applied(*changes.borrow());
        assert!(runtime.block_on(reply).unwrap().applied);
    }
}

#[test]
fn a_once_approval_ends_when_it_is_used() {
    let fixture = Fixture::new();
    let [once, lasting] = ["/a", "/b"].map(|path| fixture.ask_to_read(ALICE, path));
    fixture.answer(ALICE, &once, Answer::Once).unwrap();
    fixture.answer(ALICE, &lasting, Answer::Allow).unwrap();
    assert!(fixture.approvals.active(&owner(ALICE))[0].once);
    fixture.approvals.consume(&once);
    fixture.approvals.consume(&lasting);
    let active = fixture.approvals.active(&owner(ALICE));
    assert_eq!(Vec::from_iter(active.iter().map(|s| &s.id)), [&lasting]);
    assert_ne!(fixture.ask_to_read(ALICE, "/a"), once);
}

#[test]
fn a_timed_approval_leaves_the_kernel_by_itself() {
    let fixture = Fixture::new();
    fixture.serve();
    let id = fixture.ask_to_read(ALICE, "/a");
    assert_fails(fixture.answer(ALICE, &id, Answer::For(0)), "from one second");
    assert_fails(fixture.answer(ALICE, &id, Answer::For(u64::MAX)), "366 days");
    assert!(fixture.answer(ALICE, &id, Answer::For(1)).unwrap().expires.is_some());
    eventually("the expiry", || {
        (*fixture.approvals.rollout().changes().borrow() == 2).then_some(())
    });
    assert_eq!(fixture.approvals.active(&owner(ALICE)), []);
}

#[test]
fn requests_outlive_their_agent_for_a_while() {
    let fixture = Fixture::new();
    fixture.ask_to_read(ALICE, "/a");
    fixture.ask_to_read(BOB, "/a");
    fixture.approvals.forget(&owner(ALICE));
    for (later, left) in [(Duration::ZERO, 2), (ORPHAN_LIFE, 1), (REQUEST_LIFE, 0)] {
        fixture.approvals.expire(SystemTime::now() + later);
        assert_eq!(fixture.approvals.pending_count(), left);
    }
}

#[test]
fn a_long_poll_returns_on_a_change() {
    let fixture = Fixture::new();
    let later = fixture.approvals.list_after(ALICE, false, Some(fixture.list(ALICE).revision));
    std::thread::scope(|scope| {
        let poll = scope.spawn(|| fixture.runtime.block_on(later));
        std::thread::sleep(Duration::from_millis(50));
        let id = fixture.ask_to_read(ALICE, "/a");
        assert_eq!(poll.join().unwrap().pending[0].summary.id, id);
    });
}

#[test]
fn an_agents_text_is_inert_in_listings() {
    let fixture = Fixture::new();
    fixture.approvals.request(
        owner(ALICE),
        Some("a\rb".into()),
        read("/x\x1b[2J\n"),
        Hints::default(),
    );
    let request = &fixture.list(ALICE).pending[0];
    assert_eq!(request.summary.target, r"/x\u{1b}[2J\n");
    assert_eq!(request.actor(), r"main/a\rb");
}
