//! Rules on filesystems that may ignore case.

use super::*;

/// Checks lines of `VERDICT PATH` for reading, against `explain` and the table.
#[track_caller]
fn expect_on(kind: &str, mounts: &[(&str, &str)], tables: &str, lines: &str) {
    let mounts =
        mounts.iter().map(|&(root, point)| Mount { root: root.into(), point: point.into() });
    let mut filesystems = one_disk();
    filesystems.push(Filesystem { key: 17, kind: kind.into(), mounts: mounts.collect() });
    let stack = Stack::of(policy(tables));
    let table = compile(&stack, &filesystems).unwrap();
    for line in lines.lines().map(str::trim_start) {
        let (expected, path) = line.split_once(' ').unwrap();
        let (on, within) = locate(&filesystems, path.as_ref()).unwrap();
        let target = Target::Path { names: on.names(&within), directory: false };
        let explained = stack.explain_on(&filesystems, Op::Read, &target).verdict;
        let compiled = ruling(&table, &[file_key(on.key, &within, false)], Right::Read);
        let verdicts = [explained, compiled.verdict(stack.enforcing).0].map(Verdict::name);
        assert_eq!(verdicts, [expected; 2], "{line:?} on {kind}");
    }
}

const HOME: &[(&str, &str)] = &[("/", "/h")];
const RULES: &str = "allow.read = ['/**']
    deny.read = ['**/.env*', '!**/.env.example', '~/.ssh', '~/.git/config', '**/*.key', '**/*secret*',
                 '~/café', '~/Ключи', '~/文档', '~/straße', '~/id_[a-r]']";

#[test]
fn no_spelling_dodges_a_deny() {
    for kind in ["vfat", "fuseblk", "9p", "virtiofs", "nfs4", "of the future"] {
        let lines = "deny /h/.ENV
            deny /h/a/.Env.Local
            deny /h/.SSH/id
            deny /h/.ßh/id
            deny /h/.ſſh/id
            deny /h/.ssh./id
            deny /h/.ssh /id
            deny /h/.s\u{200c}sh/id
            deny /h/\u{feff}.ssh/id
            deny /h/.gıt/CONFIG
            deny /h/.git/conﬁg
            deny /h/a.\u{212a}ey
            deny /h/paßecret
            deny /h/CAFÉ
            deny /h/cafe\u{301}
            deny /h/café\u{200d}
            deny /h/кЛЮЧИ/a
            deny /h/文档/a
            deny /h/STRASSE
            deny /h/ID_B
            deny /h/.ENV.EXAMPLE";
        expect_on(kind, HOME, RULES, lines);
    }
}

#[test]
fn ordinary_names_stay_usable() {
    let lines = "allow /h/.env.example
        allow /h/README.md
        allow /h/Größe.txt
        allow /h/ışık.txt
        allow /h/❤\u{fe0f}.txt
        allow /h/می\u{200c}خواهم
        allow /h/项目/a
        allow /h/Книга/a
        allow /h/notes.txt~
        allow /h/notes.~1~
        allow /h/12:30.log
        allow /elsewhere/.ENV
        allow /elsewhere/ENV~1";
    expect_on("fuse.sshfs", HOME, RULES, lines);
}

#[test]
fn windows_other_names_are_denied_only_where_it_may_be_behind() {
    let names = ["ENV~1", "PRIVA~12.TXT", "_E7F3K~B", "SSH~1/id", "x::$DATA", ".git\\config"];
    for (kind, verdict) in [("vfat", "deny"), ("cifs", "deny"), ("9p", "deny"), ("nfs", "allow")] {
        let lines = names.map(|name| format!("{verdict} /h/{name}")).join("\n");
        expect_on(kind, HOME, RULES, &lines);
    }
}

#[test]
fn a_grant_holds_only_as_it_is_written() {
    let lines = "allow /h/work/a\ndeny /h/WORK/a\ndeny /h/work/PRIVATE";
    expect_on("fuse", HOME, "allow.read = ['~/work/**', '!~/work/private']", lines);
}

#[test]
fn a_second_mount_keeps_its_rules_under_every_spelling() {
    let mounts = [("/", "/mnt/c"), ("/Users/me", "/h")];
    let lines = "allow /mnt/c/Users/me/notes
        deny /mnt/c/Users/me/.SSH/id
        deny /mnt/c/USERS/me/.ssh/id
        allow /mnt/c/USERS/you/notes";
    expect_on("9p", &mounts, RULES, lines);
}
