//! `[record]`: which allowed actions are kept.

use super::*;

/// Whether the kernel would send a record.
fn is_sent(table: &[u64], op: Op, target: &Target) -> bool {
    let keys = keys(target);
    if op == Op::Command {
        return ruling(table, &keys, Right::Exec).soft != 0;
    }
    let is_flagged = field(table, &keys[0], record::FLAGS) & record::recorded(op as u8) != 0;
    let state = table.feed(State::ROOT, &keys[0]).unwrap();
    assert!(!is_flagged || !state.has(State::clear_flag(right_of(op))), "{target:?}");
    is_flagged
}

/// Checks lines of `yes|no OP TARGET` against the plain matcher and the table.
#[track_caller]
fn expect_records(stack: &Stack, lines: &str) {
    let table = compile(stack, &one_disk()).unwrap();
    for line in lines.lines().map(str::trim) {
        let [expected, key, target] = Vec::from_iter(line.splitn(3, ' '))[..] else { panic!() };
        let key = Key::from_name(key).unwrap();
        let target = Target::parse(key.op(), target).unwrap();
        let found = [stack.records(key, &target), is_sent(&table, key.op(), &target)];
        assert_eq!(found, [expected == "yes"; 2], "{line}");
    }
}

#[test]
fn what_is_listed_is_recorded_and_no_verdict_changes() {
    let policy = policy(
        "extends = ['workspace']
        [record]
        write = ['/**', '!/tmp/**']
        delete = ['${workspace}/src/**']
        command = ['git *', '!git status']
        connect = ['*:443', 'unix:/run/**']",
    );
    expect_records(
        &Stack::of(policy.clone()),
        "yes write /h/work/a
        no write /tmp/a
        no read /h/work/a
        yes delete /h/work/src/a
        no delete /h/work/a
        yes command git push
        no command git status
        no command ls
        yes connect 10.0.0.1:443
        no connect 10.0.0.1:80
        yes connect unix:/run/a",
    );
    expect(&policy, "allow write /h/work/a\ndeny write /etc/a\ndeny connect 10.0.0.1:443");
}

#[test]
fn a_policy_that_records_nothing_has_no_flag_for_it() {
    let stack = Stack::of(policy("extends = ['workspace']"));
    assert!(!stack.records_anything());
    expect_records(&stack, "no write /h/work/a\nno command ls\nno connect 127.0.0.1:80");
}

#[test]
fn no_layer_takes_back_what_the_ceiling_records() {
    let ceiling = Some(policy("extends = ['record']").into());
    let stack = Stack { ceiling, ..Stack::of(policy("record.write = ['/a/**', '!/h/**']")) };
    expect_records(&stack, "yes write /h/work/a\nyes command ls\nno write /tmp/a");
}

#[test]
fn a_checkpoint_records_its_workspace_even_in_tmp() {
    let context = Context { workspace: Some("/tmp/work".into()), ..context() };
    let stack = Stack::of(policy("").recording_changes(&context));
    expect_records(&stack, "yes write /tmp/work/a\nyes delete /h/.bashrc\nno write /tmp/other");
}

/// The digest finds a compiled table.
#[test]
fn copies_for_other_launches_have_other_digests() {
    let (first, second) = (policy("allow.write = ['/h/**']"), policy("deny.read = ['/a']"));
    let elsewhere = Context { workspace: Some("/tmp/work".into()), ..context() };
    [&first, &second].into_iter().for_each(Resolved::warm_up);
    let reviewing = |path: &str| first.reviewing(&context(), &[path.into()]).unwrap();
    let copies = [
        first.recording_changes(&context()),
        first.recording_changes(&elsewhere),
        second.recording_changes(&context()),
        first.recording_changes(&context()).recording_changes(&elsewhere),
        reviewing("/h/work/a"),
        reviewing("/h/work/b"),
    ];
    assert!(copies.iter().all(Resolved::has_digest));
    let digests = std::collections::BTreeSet::from_iter(copies.iter().map(crate::digest));
    assert_eq!(digests.len(), copies.len());
}

#[test]
fn reading_is_refused_as_a_key_with_its_line() {
    let error = try_policy("[record]\nread = ['/**']", &context()).unwrap_err().to_string();
    assert!(error.contains(":3") && error.contains("read"), "{error}");
}
