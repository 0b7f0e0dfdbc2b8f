//! The table against the plain matcher, on generated stacks, mounts and targets.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use guard_common::verdict::{FLOOR, Layers, with_floor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

// Few names, so that rules and targets meet often.
const NAMES: &[&str] = &["a", "b", "ab", ".a", "é", "a.b", "A", "É", "b.", "a~1"];
const GLOBS: &[&str] =
    &["a", "b", "ab", "é", "*", "**", "a*", "*b", "?", "??", "[ab]", "[!a]*", "{a,.a}"];
const PEERS: &[&str] = &[
    "10.0.0.1:80",
    "10.0.0.0/8:*",
    "10.0.0.0/23:255-513",
    "[::1]:80",
    "[::]/0:256",
    "*:80",
    "0.0.0.0/0:1-300",
    "localhost:*",
    "[fd00::]/9:*",
    "unix:@a*",
    "unix:@a b",
    "unix:/a/**",
    "unix:**/b",
];
const HOSTS: &[&str] = &[
    "10.0.0.1",
    "10.0.1.255",
    "10.0.2.0",
    "127.0.0.1",
    "[::1]",
    "[::ffff:10.0.0.1]",
    "[fd7f::1]",
    "[fd80::]",
];
const WORDS: &[&str] = &["a", "b", "a*", "*b", "*", "{a,ab}"];

fn path() -> impl Strategy<Value = PathBuf> + Clone {
    vec(select(NAMES), 0..4).prop_map(|names| format!("/{}", names.join("/")).into())
}

fn pattern(key: Key) -> BoxedStrategy<String> {
    match key {
        Key::Connect => select(PEERS).prop_map(String::from).boxed(),
        Key::Command => (select(&["", "", "| "][..]), vec(select(WORDS), 1..4))
            .prop_map(|(pipe, words)| format!("{pipe}{}", words.join(" ")))
            .boxed(),
        _ => (
            select(&["/", "/", "/", "**/"][..]),
            vec(select(GLOBS), 1..4),
            select(&["", "", "/", "/."][..]),
        )
            .prop_map(|(start, names, end)| format!("{start}{}{end}", names.join("/")))
            .boxed(),
    }
}

fn list() -> impl Strategy<Value = String> {
    (select(&Tier::ALL[..]), select(&Key::ALL[..Key::Request as usize])).prop_flat_map(
        |(tier, key)| {
            (vec(pattern(key), 1..3), vec(pattern(key), 0..2)).prop_map(
                move |(rules, exceptions)| {
                    let all =
                        rules.into_iter().chain(exceptions.iter().map(|text| format!("!{text}")));
                    format!("{}.{} = {:?}", tier.name(), key.name(), Vec::from_iter(all))
                },
            )
        },
    )
}

fn lift() -> impl Strategy<Value = Option<Lift>> {
    (select(&Key::ALL[..Key::Request as usize]), select(&[Tier::Ask, Tier::Deny][..]))
        .prop_flat_map(|(key, over)| {
            // The controller answers for commands, and no table does.
            let over = if key == Key::Command { Tier::Deny } else { over };
            pattern(key).prop_map(move |pattern| Lift::new(key, &pattern, over).ok())
        })
}

/// Each list comes from a file of its own, as with `extends`.
fn layer() -> impl Strategy<Value = Arc<Resolved>> {
    (vec(list(), 0..5), prop::array::uniform5(select(&Tier::ALL[..])), vec(lift(), 0..3)).prop_map(
        |(lists, defaults, lifts)| {
            let files = lists.iter().filter_map(|list| try_policy(list, &context()).ok());
            let mut lists: Vec<_> = files.flat_map(|file| file.lists).collect();
            if defaults[0] == Tier::Ask {
                lists.extend(policy("allow.connect = ['self']").lists);
            }
            let lifts = Vec::from_iter(lifts.into_iter().flatten().map(|lift| ("id".into(), lift)));
            Arc::new(Resolved { lists, defaults, ..policy("") }.lifted(&lifts))
        },
    )
}

fn stack() -> impl Strategy<Value = Stack> {
    let paths = (prop::array::uniform7(vec(path(), 0..2)), prop::option::of(path()));
    let floor = paths.prop_map(|(paths, everywhere)| {
        let [
            mut unwritable,
            unreadable,
            closed_sockets,
            open_sockets,
            quiet_sockets,
            runnable,
            granted,
        ] = paths;
        unwritable.extend(everywhere.and_then(|path| path.file_name().map(Into::into)));
        let unreadable = unreadable.into_iter().filter(|path| path.iter().count() > 2).collect();
        (
            Floor { unwritable, unreadable, closed_sockets, open_sockets, quiet_sockets, runnable },
            granted,
        )
    });
    (floor, prop::option::of(layer()), vec(layer(), 1..3), any::<Layers>()).prop_map(
        |((floor, granted), ceiling, layers, enforcing)| {
            let grant = |path| Grant { number: 7, target: GrantTarget::Path(path) };
            let grants = granted.into_iter().map(grant).collect();
            Stack { floor, ceiling, layers, enforcing: with_floor(enforcing & 0b1110), grants }
        },
    )
}

/// A few stacks of wildcards are too large. proptest fails if it has to reject many.
fn table_of(stack: &Stack, filesystems: &[Filesystem]) -> Result<Vec<u64>, TestCaseError> {
    compile(stack, filesystems).map_err(|error| TestCaseError::reject(error.to_string()))
}

fn filesystems() -> impl Strategy<Value = Vec<Filesystem>> {
    let mount = (path(), path()).prop_map(|(root, point)| Mount { root, point });
    (vec(mount.clone(), 0..3), vec(mount, 0..3), select(&["tmpfs", "cgroup2", "nfs", "vfat"][..]))
        .prop_map(|(binds, mounts, kind)| {
            let mut filesystems = one_disk();
            filesystems[0].mounts.extend(binds);
            filesystems.push(Filesystem { key: 0x2f00_012f, kind: kind.into(), mounts });
            filesystems
        })
}

fn other_target() -> impl Strategy<Value = (Op, Target)> {
    let ports = select(&[0, 80, 254, 255, 256, 300, 301, 513, 514, 65535][..]);
    let word = || select(&["a", "b", "ab", "a b", "", "a/b", "/b/a"][..]).prop_map(Vec::from);
    prop_oneof![
        (select(HOSTS), ports).prop_map(|(host, port)| {
            (Op::Connect, Target::Address(format!("{host}:{port}").parse().unwrap()))
        }),
        word().prop_map(|name| (Op::Connect, Target::Abstract(name))),
        (vec(word(), 1..3), vec(word(), 0..4), any::<bool>())
            .prop_map(|(names, args, piped)| (Op::Command, Target::Command { names, args, piped })),
    ]
}

/// The ruling that the plain matcher's decisions come to.
fn expected(stack: &Stack, on: Option<&Filesystem>, op: Op, target: &Target) -> Ruling {
    let explanation = stack.explain_at(on, op, target);
    let mut ruling = if explanation.floor.is_some() { Ruling::FLOOR } else { Ruling::default() };
    for LayerDecision { bit, decision } in explanation.layers {
        let when = |holds: bool| Layers::from(holds) << bit;
        let is = |verdict| decision.verdict == Some(verdict);
        ruling.deny |= when(is(Verdict::Deny));
        ruling.ask |= when(is(Verdict::Ask));
        let settleable =
            op == Op::Connect && !is(Verdict::Allow) || op == Op::Exec && is(Verdict::Ask);
        ruling.soft |= when(decision.rule.is_none() && settleable);
        ruling.settles |= when(match op {
            Op::Connect => stack.layer(bit).unwrap().self_rule().is_some(),
            Op::Command => is(Verdict::Allow),
            _ => false,
        });
    }
    ruling
}

fn check_file(stack: &Stack, table: &[u64], on: &Filesystem, path: &Path, directory: bool) {
    let names = on.names(path);
    let key = [file_key(on.key, path, directory)];
    if names.is_empty() {
        return assert!(
            Right::ALL.iter().all(|&right| ruling(table, &key, right) == Ruling::FLOOR)
        );
    }
    // A file can't be mounted as the root directory.
    if !directory && (path.parent().is_none() || names.iter().any(|name| name.parent().is_none())) {
        return;
    }
    let target = Target::Path { names: names.clone(), directory };
    for op in Key::WITH_DEFAULT.map(Key::op) {
        let expected = expected(stack, Some(on), op, &target);
        assert_eq!(ruling(table, &key, right_of(op)), expected, "{op:?} {target:?}");
    }
    let exec = expected(stack, Some(on), Op::Exec, &target);
    let denied_by_rule = stack.policies().filter(|(_, policy)| {
        let denies = |policy: &Resolved, op| {
            policy
                .decide_as(Process::Agent, Some(on), op, &target)
                .rule
                .is_some_and(|rule| rule.tier == "deny")
        };
        let mut for_exec = Resolved::clone(policy);
        for_exec.lists.retain(|list| list.key != Key::Read);
        denies(policy, Op::Read) || denies(&for_exec, Op::Exec)
    });
    let deny = denied_by_rule.fold(exec.deny & FLOOR, |layers, (bit, _)| layers | 1 << bit);
    assert_eq!(ruling(table, &key, Right::Map), Ruling { deny, ..Ruling::default() });

    let is_named = |path: &PathBuf| names.contains(path);
    let granted = stack
        .grants
        .iter()
        .any(|grant| matches!(&grant.target, GrantTarget::Path(p) if is_named(p)));
    assert_eq!(field(table, &key[0], record::GRANT) as u32, if granted { 7 } else { 0 });
    let quiet = stack.floor.quiet_sockets.iter().any(is_named);
    let flags = field(table, &key[0], record::FLAGS) & !record::ANY_LINKS;
    assert_eq!(flags, if quiet { record::QUIET } else { 0 });
}

/// Every reachable state's flags say exactly what its transitions and its record do.
fn check_flags(table: &[u64]) {
    let mut pending: Vec<State> =
        (0..=255).map(|byte| table.step(State::ROOT, byte).unwrap()).collect();
    let mut seen = HashSet::new();
    while let Some(state) = pending.pop() {
        if !seen.insert(state) {
            continue;
        }
        let steps = (0..=255).map(|byte| (byte, table.step(state, byte).unwrap()));
        let leaving: Vec<_> = steps.filter(|&(_, next)| next != state).collect();
        assert_eq!(state.has(State::FINAL), leaving.is_empty());
        assert_eq!(
            state.has(State::NAME_SETTLED),
            leaving.iter().all(|(byte, _)| b"\0/".contains(byte))
        );
        for initial in (1..=255).filter(|&byte| byte != b'/') {
            if let Some(usual) = table.shortcut(state).unwrap().state(initial) {
                assert!(
                    table.step(state, initial) == Some(usual) && usual.has(State::NAME_SETTLED)
                );
            }
        }
        for right in Right::ALL {
            let ruling = Ruling::from_cell(table.field(state, right as u32).unwrap());
            assert_eq!(state.has(State::clear_flag(right)), ruling.objectors() == 0);
        }
        pending.extend(leaving.chunk_by(|a, b| a.1 == b.1).map(|run| run[0].1));
    }
}

/// Whether some key below two states tells them apart for the enforcing layers.
fn differ(table: &[u64], start: [State; 2], enforcing: Layers) -> bool {
    let mask = Ruling { deny: enforcing, ask: enforcing, soft: enforcing, settles: enforcing };
    let view = |state| {
        let rulings =
            Right::ALL.map(|right| table.field(state, right as u32).unwrap() & mask.to_cell());
        (rulings, table.field(state, record::GRANT).unwrap() as u32)
    };
    let (mut pending, mut seen) = (vec![start], HashSet::new());
    while let Some(pair) = pending.pop() {
        if view(pair[0]) != view(pair[1]) {
            return true;
        }
        let steps = b"abA.~1/z\0\xc3\x89\xa9\xaa"
            .iter()
            .map(|&byte| pair.map(|state| table.step(state, byte).unwrap()));
        pending.extend(steps.filter(|next| next[0] != next[1] && seen.insert(*next)));
    }
    false
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_table_equals_the_plain_matcher(
        stack in stack(),
        filesystems in filesystems(),
        paths in vec((path(), path(), any::<bool>()), 40),
        others in vec(other_target(), 40),
    ) {
        let table = table_of(&stack, &filesystems)?;
        check_flags(&table);
        for (head, tail, directory) in &paths {
            let path = head.join(tail.strip_prefix("/").unwrap());
            for (on, path) in filesystems.iter().flat_map(|on| [(on, head), (on, &path)]) {
                check_file(&stack, &table, on, path, *directory);
            }
            let ends = [head, tail].map(|path| file_key(fs_key::FIRST_DYNAMIC, path, true));
            let classes = ends.each_ref().map(|key| field(&table, key, record::MOVE_CLASS));
            let states = ends.map(|key| table.feed(State::ROOT, &key).unwrap());
            prop_assert_eq!(classes[0] != classes[1], differ(&table, states, stack.enforcing));
        }
        for (op, target) in &others {
            let (mut found, expected) = (ruling(&table, &keys(target), right_of(*op)), expected(&stack, None, *op, target));
            // The kernel adds up a command's names, and then the strictest verdict counts.
            found.ask &= !found.deny;
            found.settles &= if *op == Op::Command { !found.objectors() } else { Layers::MAX };
            prop_assert_eq!(found, expected, "{:?}", target);
        }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn order_and_transport_change_no_cell(stack in stack(), filesystems in filesystems()) {
        let mut sent: Stack = serde_json::from_str(&serde_json::to_string(&stack).unwrap()).unwrap();
        prop_assert_eq!(&sent, &stack);
        for list in sent.layers.iter_mut().map(|layer| &mut Arc::make_mut(layer).lists) {
            list.reverse();
            list.iter_mut().for_each(|list| list.rules.reverse());
        }
        let reversed: Vec<_> = filesystems.iter().rev().cloned().collect();
        prop_assert!(table_of(&stack, &filesystems)? == compile(&sent, &reversed).unwrap());
    }
}

#[test]
fn an_unknown_filesystem_or_tag_is_denied_by_the_floor() {
    let table = compile(&Stack::of(policy("allow.write = ['/']")), &one_disk()).unwrap();
    for key in
        [file_key(17, Path::new("/a"), false), file_key(16 << 8, Path::new("/"), true), b"?".into()]
    {
        assert_eq!(field(&table, &key, record::FLAGS), record::UNKNOWN_FILESYSTEM);
        assert_eq!(ruling(&table, &[key], Right::Read), Ruling::FLOOR);
    }
}

#[test]
fn without_command_rules_the_kernel_reads_no_argument() {
    let table = compile(&Stack::of(policy("extends = ['workspace']")), &one_disk()).unwrap();
    for tag in [tag::COMMAND, tag::PIPED_COMMAND] {
        let state = table.step(State::ROOT, tag).unwrap();
        assert!(state.has(State::FINAL | State::clear_flag(Right::Exec)));
    }
}

#[test]
fn most_names_in_the_workspace_need_no_step() {
    let table = compile(&Stack::of(policy("extends = ['claude']")), &one_disk()).unwrap();
    let key = file_key(fs_key::FIRST_DYNAMIC, Path::new("/h/work/src"), true);
    let shortcut = table.shortcut(table.feed(State::ROOT, &key).unwrap()).unwrap();
    assert!((b'a'..=b'z').filter_map(|initial| shortcut.state(initial)).count() >= 20);
    assert_eq!(shortcut.state(b'.'), None);
}

#[test]
fn a_grant_marks_only_its_own_peer() {
    let address = |text: &str| text.parse().unwrap();
    let grants = vec![
        Grant { number: 1, target: GrantTarget::Address(address("10.0.0.1:80")) },
        Grant { number: 2, target: GrantTarget::Abstract(b"a*".into()) },
    ];
    let table = compile(&Stack { grants, ..Stack::of(policy("")) }, &[]).unwrap();
    for (text, number) in
        [("[::ffff:10.0.0.1]:80", 1), ("10.0.0.1:81", 0), ("unix:@a*", 2), ("unix:@ab", 0)]
    {
        let key = &keys(&Target::parse(Op::Connect, text).unwrap())[0];
        assert_eq!(field(&table, key, record::GRANT) as u32, number, "{text}");
    }
}
