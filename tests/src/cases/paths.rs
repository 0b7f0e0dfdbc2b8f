//! Rules follow a file under any name, at any depth, and from its first moment.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};

use crate::support::*;

cases!(
    a_deny_inside_an_allowed_directory_wins_in_either_order,
    a_path_that_is_absent_at_launch_is_denied_from_its_first_moment,
    depth_hides_no_file_and_the_limit_denies,
    names_of_every_length_are_matched_to_their_last_byte,
    other_spellings_of_a_path_get_its_verdict,
    a_rule_on_a_symlink_holds_by_both_names,
    an_allow_rule_follows_no_symlink_that_the_agent_could_have_made,
    a_symlink_that_changes_between_runs_is_followed_afresh,
    a_workspace_with_glob_characters_is_literal,
    a_directory_renamed_from_outside_takes_the_rules_of_its_new_name,
    two_agents_in_one_directory_keep_their_own_verdicts,
    proc_is_judged_by_the_names_that_the_kernel_gives_it,
    pipes_and_memfds_need_no_rule,
    probing_what_is_absent_is_no_event,
    removing_the_home_directory_spares_all_but_the_write_grants,
);

fn start(rules: &str) -> (Scratch, Pair) {
    Daemon::shared();
    let scratch = Scratch::new();
    let pair = Pair::new(&Agent::new(&scratch).rules(rules), &scratch);
    (scratch, pair)
}

fn a_deny_inside_an_allowed_directory_wins_in_either_order() {
    let (allow, deny) = ("[allow]\nread = ['~/docs/**']\n", "[deny]\nread = ['~/docs/private']\n");
    for rules in [format!("{allow}{deny}"), format!("{deny}{allow}")] {
        let (scratch, mut pair) = start(&rules);
        pair.denies(Call::Read(scratch.write("~/docs/private/file", "")));
        pair.allows(Call::Read(scratch.write("~/docs/private2/file", "")));
        pair.allows(Call::Read(scratch.write("~/docs/privat", "")));
    }
}

fn a_path_that_is_absent_at_launch_is_denied_from_its_first_moment() {
    let (scratch, mut pair) = start("[deny]\nread = ['${workspace}/later/key']");
    pair.allows(Call::Mkdir(scratch.path("later")));
    pair.denies(Call::Create(scratch.path("later/key")));
    pair.denies(Call::Read(scratch.path("later/key")));
}

fn depth_hides_no_file_and_the_limit_denies() {
    let (scratch, mut pair) = start(NO_ENV);
    // Such paths are too long to name, so everybody descends step by step.
    let open_dir = |parent: &OwnedFd| fs::openat(parent, "d", OFlags::DIRECTORY, Mode::empty());
    let mut dir = fs::open(&scratch.workspace, OFlags::DIRECTORY, Mode::empty()).unwrap();
    let limit = guard_common::limits::MAX_PATH_DEPTH as usize;
    let enter = |dir: &str| Call::Syscall(libc::SYS_chdir, vec![Arg::Text(dir.into())]);
    pair.unguarded.succeeds(&enter(&scratch.workspace));
    // A file in home/dev/work is 4 names deep.
    let mut reached = 4;
    for depth in [15, 16, 17, 25, 32, 33, 300, limit, limit + 1] {
        for _ in reached..depth {
            fs::mkdirat(&dir, "d", 0o755.into()).unwrap();
            dir = open_dir(&dir).unwrap();
        }
        let steps = (depth - reached) as u64;
        for probe in [&mut pair.guarded, &mut pair.unguarded] {
            assert_eq!(probe.succeeds(&enter("d").times(steps)), steps.to_string());
        }
        reached = depth;
        for name in [".env", "plain"] {
            std::fs::write(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()), "").unwrap();
            let read = Call::Read(name.into());
            pair.unguarded.succeeds(&read);
            let allowed = name == "plain" && depth <= limit;
            let expected = if allowed { Ok(String::new()) } else { Err(Errno::ACCESS) };
            assert_eq!(pair.guarded.call(&read), expected, "{name} at depth {depth}");
        }
    }
    sh(&format!("rm -r {}", scratch.workspace));
}

/// The kernel keeps short names inside the dentry, and long ones elsewhere.
fn names_of_every_length_are_matched_to_their_last_byte() {
    let (scratch, mut pair) = start("[deny]\nread = ['**/*.key', '**/*é/**']");
    for length in (4..=42).chain([63, 64, 65, 127, 128, 129, 254, 255]) {
        let stem = "n".repeat(length - 4);
        pair.watch(&scratch.mkdir(&length.to_string()));
        pair.denies(Call::Read(scratch.write(&format!("{length}/{stem}.key"), "")));
        pair.allows(Call::Read(scratch.write(&format!("{length}/{stem}.kez"), "")));
        pair.denies(Call::Read(scratch.write(&format!("{length}/{stem}xxé/file"), "")));
        pair.allows(Call::Read(scratch.write(&format!("{length}/{stem}xxè/file"), "")));
    }
}

fn other_spellings_of_a_path_get_its_verdict() {
    let (scratch, mut pair) = start(NO_ENV);
    let secret = scratch.write(".env", "");
    scratch.mkdir("sub");
    for spelling in [
        scratch.symlink("innocent", ".env"),
        scratch.path("sub/../.env"),
        scratch.path(".//./.env"),
        format!("/proc/self/root{secret}"),
        scratch.symlink("way-out", &scratch.write("~/ungranted", "")),
    ] {
        pair.denies(Call::Read(spelling));
    }
    let handle = pair.allows(Call::Open(secret, libc::O_PATH));
    pair.guarded.is_denied(&Call::Read(format!("/proc/self/fd/{handle}")));
    pair.guarded.is_denied(&Call::Chmod(format!("/proc/self/fd/{handle}")));
}

fn a_rule_on_a_symlink_holds_by_both_names() {
    Daemon::shared();
    let scratch = Scratch::new();
    let real = scratch.write("dotfiles/profile", "");
    let link = scratch.symlink("~/.profile", &real);
    let agent = Agent::new(&scratch).rules("[deny]\nwrite = ['~/.profile']");
    let mut pair = Pair::new(&agent, &scratch);
    pair.denies(Call::Append(link));
    pair.denies(Call::Append(real));
    pair.allows(Call::Create(scratch.path("dotfiles/other")));
}

fn an_allow_rule_follows_no_symlink_that_the_agent_could_have_made() {
    Daemon::shared();
    let scratch = Scratch::new();
    let key = scratch.write("~/private/key", "");
    scratch.symlink("cache", &scratch.path("~/private"));
    let agent = Agent::new(&scratch).rules("[allow]\nread = ['${workspace}/cache/**']");
    Pair::new(&agent, &scratch).denies(Call::Read(key));
}

/// The daemon remembers what a named policy resolved to.
fn a_symlink_that_changes_between_runs_is_followed_afresh() {
    Daemon::shared();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).named_policy("workspace");
    scratch.write("first", "");
    scratch.write("second", "");
    agent.sh("cat first second").ok();
    for (secret, open) in [("first", "second"), ("second", "first")] {
        shell(DEV, &format!("ln -sfn work/{secret} ~/.netrc")).ran().ok();
        agent.sh(&format!("cat {open}; ! cat {secret}")).ok();
    }
}

fn a_workspace_with_glob_characters_is_literal() {
    Daemon::shared();
    let mut scratch = Scratch::new();
    scratch.workspace = scratch.mkdir("~/a*[b] {c,d}");
    let mut pair = Pair::new(&Agent::new(&scratch).rules(""), &scratch);
    pair.allows(Call::Create(scratch.path("file")));
    pair.denies(Call::Append(scratch.write("~/axb c/file", "")));
}

/// The kernel remembers the state of directories that it has seen.
fn a_directory_renamed_from_outside_takes_the_rules_of_its_new_name() {
    let (scratch, mut pair) = start("[deny]\nread = ['**/secret/**']");
    let plain = Call::Read(scratch.write("plain/a/b/file", ""));
    let secret = Call::Read(scratch.path("secret/a/b/file"));
    for _ in 0..2 {
        assert_eq!(pair.allows(plain.clone().times(3)), "3");
        pair.unguarded.succeeds(&Call::Rename(scratch.path("plain"), scratch.path("secret")));
        assert_eq!(pair.allows(secret.clone().times(3)), "0");
        pair.unguarded.succeeds(&Call::Rename(scratch.path("secret"), scratch.path("plain")));
    }
}

fn two_agents_in_one_directory_keep_their_own_verdicts() {
    Daemon::shared();
    let scratch = Scratch::new();
    // More agents than a directory has cache entries.
    let files: Vec<_> = (0..6).map(|n| scratch.write(&format!("dir/{n}"), "")).collect();
    let deny = |file| Agent::new(&scratch).rules(&format!("[deny]\nread = ['{file}']")).probe();
    let mut probes: Vec<_> = files.iter().map(deny).collect();
    for (file_number, file) in files.iter().enumerate() {
        for (agent_number, probe) in probes.iter_mut().enumerate() {
            let successes = probe.succeeds(&Call::Read(file.clone()).times(2));
            assert_eq!(successes, if agent_number == file_number { "0" } else { "2" });
        }
    }
}

fn proc_is_judged_by_the_names_that_the_kernel_gives_it() {
    let (_scratch, mut pair) = start("[deny]\nread = ['/proc/*/limits']");
    for path in ["/proc/self/status", "/proc/mounts", "/proc/net/dev", "/proc/thread-self/stat"] {
        pair.allows(Call::Read(path.into()));
    }
    pair.denies(Call::Read("/proc/self/limits".into()));
}

fn pipes_and_memfds_need_no_rule() {
    let (_scratch, mut pair) = start("");
    assert_eq!(pair.allows(Call::exec(&["bash", "-c", "cat <(echo piped)"])), "piped");
    pair.allows(Call::Open("/proc/self/ns/net".into(), libc::O_RDONLY));
    let memfd = pair.allows(Call::Syscall(libc::SYS_memfd_create, vec![Arg::Text("m".into())]));
    pair.allows(Call::Append(format!("/proc/self/fd/{memfd}")));
}

fn probing_what_is_absent_is_no_event() {
    Daemon::shared();
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch).rules(NO_ENV);
    let mut probe = agent.probe();
    probe.fails(&Call::Read(scratch.path(".env")), &[Errno::NOENT]);
    probe.fails(&Call::Connect(scratch.path("~/absent.sock")), &[Errno::NOENT]);
    assert!(probe.finish().success());
    assert!(agent.events().is_empty(), "{:?}", agent.events());
}

fn removing_the_home_directory_spares_all_but_the_write_grants() {
    Daemon::shared();
    let scratch = Scratch::new();
    let precious = ["~/.ssh/id_ed25519", "~/.bashrc", "~/thesis/draft.tex", ".env"];
    for name in precious.iter().chain(&["build/output"]) {
        scratch.write(name, "content");
    }
    let script = r#"rm -rf "$HOME" "$HOME"/{work,thesis,.ssh,.bashrc}"#;
    Agent::new(&scratch).sh(script).fails();
    assert!(!scratch.exists("build"), "the command never got going");
    for name in precious {
        assert_eq!(scratch.read(name), "content");
    }
    // The home directory itself is an entry in root's /home.
    shell(DEV, script).ran();
    assert!(!precious.iter().any(|name| scratch.exists(name)));
}
