//! Tests of the ask tier that need no kernel support.

#[test]
fn decide_can_be_spawned() {
    fn is_send(_: impl Send) {}
    let dir = tempfile::tempdir().unwrap();
    let approvals = super::Approvals::open(dir.path(), Default::default()).unwrap();
    let owner = super::Owner { uid: 0, agent: "a".into(), workspace: None };
    let held = super::Held { pid: 0, program: "/".into(), gid: 0 };
    is_send(approvals.decide(owner, None, held, |_| ()));
    is_send(approvals.handle(0, super::Call::Web));
}
