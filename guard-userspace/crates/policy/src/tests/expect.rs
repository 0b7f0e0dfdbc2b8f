//! Checks verdicts against the plain matcher and the table. The tests of `guard-harness` use it too.

use std::ffi::OsStr;
use std::net::IpAddr;

use guard_common::table::{State, Table, fs_key, record, tag};
use guard_common::verdict::{Op, Right, Ruling, Verdict};

use super::*;

pub fn context() -> Context {
    let git_dir = Some("/h/work/.git".into());
    let (home, workspace) = ("/h".into(), Some("/h/work".into()));
    Context { home, workspace, git_common_dir: git_dir.clone(), git_dir, ..Context::default() }
}

pub fn one_disk() -> Vec<Filesystem> {
    let mounts = vec![Mount { root: "/".into(), point: "/".into() }];
    vec![Filesystem { key: fs_key::FIRST_DYNAMIC, kind: "ext4".into(), mounts }]
}

pub fn file_key(filesystem: u32, path: &Path, directory: bool) -> Vec<u8> {
    let names = Vec::from_iter(path.iter().skip(1).map(OsStr::as_encoded_bytes)).join(&b'/');
    let mut key = [&[tag::FILE][..], &filesystem.to_le_bytes(), &names].concat();
    key.extend((directory && path.parent().is_some()).then_some(b'/'));
    key
}

/// The keys that the kernel would feed for a target on [`one_disk`].
pub fn keys(target: &Target) -> Vec<Vec<u8>> {
    match target {
        Target::Path { names, directory } => {
            vec![file_key(fs_key::FIRST_DYNAMIC, &names[0], *directory)]
        }
        Target::Socket { names } => vec![file_key(fs_key::FIRST_DYNAMIC, &names[0], false)],
        Target::Abstract(name) => vec![[&[tag::ABSTRACT][..], name].concat()],
        Target::Address(peer) => {
            let address = match peer.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            vec![[&[tag::ADDRESS][..], &address.octets(), &peer.port().to_be_bytes()].concat()]
        }
        Target::Host { .. } | Target::Request(_) | Target::Push(_) => vec![],
        Target::Facility(facility) => vec![vec![tag::FACILITY, *facility as u8]],
        Target::Port(port) => vec![[&[tag::PORT][..], &port.to_be_bytes()].concat()],
        Target::Command { names, args, piped } => {
            let tag = if *piped { tag::PIPED_COMMAND } else { tag::COMMAND };
            let line = |name| [std::slice::from_ref(name), args].concat().join(&0);
            names.iter().map(|name| [vec![tag], line(name)].concat()).collect()
        }
    }
}

pub fn right_of(op: Op) -> Right {
    match op {
        Op::Read => Right::Read,
        Op::Write => Right::Write,
        Op::Delete => Right::Delete,
        Op::Connect | Op::Listen | Op::Request | Op::Push => Right::Connect,
        Op::Exec | Op::Command | Op::Floor => Right::Exec,
    }
}

pub fn field(table: &[u64], key: &[u8], field: u32) -> u64 {
    table.field(table.feed(State::ROOT, key).unwrap(), field).unwrap()
}

/// Checks lines of `VERDICT OP TARGET` against the plain matcher and the table.
#[track_caller]
pub fn expect(policy: &Resolved, lines: &str) {
    expect_as(Process::Agent, policy, lines);
}

#[track_caller]
pub fn expect_as(process: Process, policy: &Resolved, lines: &str) {
    let stack = Stack::of(policy.clone());
    let table = compile(&stack, &one_disk()).unwrap();
    for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (expected, rest) = line.split_once(' ').unwrap();
        let (key, target) = rest.trim_start().split_once(' ').unwrap();
        let op = Key::from_name(key).unwrap().op();
        let target = Target::parse(op, target.trim_start()).unwrap();
        let verdict = policy.decide_as(process, None, op, &target).verdict;
        if op == Op::Write && verdict == Some(Verdict::Allow) {
            let is_held = field(&table, &keys(&target)[0], record::FLAGS) & record::REVIEW != 0;
            let said = [is_held, stack.review_rule(&target).is_some()];
            assert_eq!(said, [expected == "review"; 2], "{line}");
        }
        let expected = expected.replace("review", "allow");
        assert_eq!(verdict.map_or("none", Verdict::name), expected, "{line}");
        if !keys(&target).is_empty() {
            let first = if process == Process::Agent { record::OWN } else { 0 };
            let cells = keys(&target)
                .into_iter()
                .map(|key| field(&table, &key, first + right_of(op) as u32));
            // The plain matcher speaks of a file that the agent made.
            let ruling = Ruling::from_cell(cells.fold(0, |all, cell| all | cell));
            let is_own = policy.own_rule(op, &target).is_some() && verdict != Some(Verdict::Deny);
            let settled = if is_own { ruling.settles } else { 0 };
            let compiled = ruling.without(settled).verdict(stack.enforcing).0;
            assert_eq!(compiled, verdict.unwrap_or(Verdict::Allow), "in the table: {line}");
        }
    }
}
