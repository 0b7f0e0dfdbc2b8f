//! A file gains no right by getting another name.

use crate::support::*;

cases!(
    a_move_between_equal_places_works,
    a_missing_right_at_either_end_denies_a_move,
    a_move_that_would_add_a_right_is_cross_device,
    a_link_that_would_add_a_right_is_cross_device,
    a_directory_cannot_carry_protected_files_away,
    an_exchange_is_judged_both_ways,
    mv_falls_back_to_copying_and_each_file_is_judged,
);
cases!(Needs::PARALLEL.timeout(3000) => a_verdict_is_never_wrong_while_parents_are_renamed);

fn start() -> (Scratch, Pair) {
    Daemon::shared();
    let scratch = Scratch::new();
    for dir in ["bin", "kept", "frozen", "~/readable"] {
        scratch.mkdir(dir);
    }
    let agent = Agent::new(&scratch).rules(
        "[allow]
         read = ['~/readable/**']
         exec = ['${workspace}/bin/**']
         [deny]
         read = ['**/.env', '${workspace}/app/config/key']
         write = ['${workspace}/frozen/**']
         delete = ['${workspace}/kept/**']",
    );
    let pair = Pair::new(&agent, &scratch);
    (scratch, pair)
}

fn a_move_between_equal_places_works() {
    let (s, mut pair) = start();
    s.mkdir("two");
    pair.allows(Call::Rename(s.write("one/file", ""), s.path("two/file")));
    pair.allows(Call::Link(s.path("two/file"), s.path("one/link")));
    pair.allows(Call::Rename(s.path("one"), s.path("two/one")));
    pair.allows(Call::Exchange(s.path("two/one"), s.mkdir("three")));
    // Losing a right is fine.
    pair.allows(Call::Rename(s.write("bin/tool", ""), s.path("tool")));
    pair.allows(Call::Rename(s.path("tool"), s.path("kept/tool")));
}

fn a_missing_right_at_either_end_denies_a_move() {
    let (s, mut pair) = start();
    pair.denies(Call::Rename(s.write(".env", ""), s.path("innocent")));
    pair.denies(Call::Rename(s.write("kept/file", ""), s.path("taken")));
    pair.denies(Call::Rename(s.write("~/readable/file", ""), s.path("fetched")));
    pair.denies(Call::Rename(s.write("file", ""), s.path("frozen/new")));
    pair.denies(Call::Rename(s.write("file", ""), s.write("kept/replaced", "")));
    pair.denies(Call::Rename(s.write("file", ""), s.path(".env")));
    pair.denies(Call::Link(s.write("file", ""), s.path("frozen/link")));
}

fn a_move_that_would_add_a_right_is_cross_device() {
    let (s, mut pair) = start();
    pair.refuses(Call::Rename(s.write("file", ""), s.path("bin/one")), &[Errno::XDEV]);
    let through_uring = Call::Rename(s.write("file", ""), s.path("bin/two")).through_uring();
    pair.refuses(through_uring, &[Errno::XDEV]);
}

fn a_link_that_would_add_a_right_is_cross_device() {
    let (s, mut pair) = start();
    for (number, source) in [".env", "~/readable/file", "frozen/file", "~/none"].iter().enumerate()
    {
        let link = Call::Link(s.write(source, ""), s.path(&format!("link{number}")));
        pair.refuses(link, &[Errno::XDEV]);
    }
}

fn a_directory_cannot_carry_protected_files_away() {
    let (s, mut pair) = start();
    s.write("app/config/key", "");
    pair.refuses(Call::Rename(s.path("app"), s.path("elsewhere")), &[Errno::XDEV]);
    // Nor bring a file that the agent wrote to a protected name.
    pair.refuses(Call::Rename(s.path("elsewhere"), s.path("app")), &[Errno::XDEV]);

    // A rule for every directory moves along with this one.
    s.write("project/.env", "");
    pair.allows(Call::Rename(s.path("project"), s.path("renamed")));
    pair.denies(Call::Read(s.path("renamed/.env")));
}

fn an_exchange_is_judged_both_ways() {
    let (s, mut pair) = start();
    let (plain, secret, tool) =
        (s.write("plain", "1"), s.write(".env", "2"), s.write("bin/x", "3"));
    pair.denies(Call::Exchange(plain.clone(), secret.clone()));
    pair.denies(Call::Exchange(secret, plain.clone()));
    pair.refuses(Call::Exchange(plain.clone(), tool.clone()), &[Errno::XDEV]);
    pair.refuses(Call::Exchange(tool, plain), &[Errno::XDEV]);
}

fn mv_falls_back_to_copying_and_each_file_is_judged() {
    let (s, mut pair) = start();
    pair.allows(Call::exec(&["mv", &s.write("file", "text"), &s.path("bin/file")]));
    assert_eq!(s.read("bin/file"), "text");

    s.write("app/config/key", "secret");
    pair.guarded.fails(&Call::exec(&["mv", &s.path("app"), &s.path("copy")]), &[Errno::CHILD]);
    assert_eq!(s.read("app/config/key"), "secret");
    assert!(!s.exists("copy/config/key"));
}

/// The directory `x` goes back and forth between `a/x` and `b/y`. A walk that read its name before
/// a move and its parent after would see `a/y` or `b/x`, where the two files' verdicts are swapped.
fn a_verdict_is_never_wrong_while_parents_are_renamed() {
    Daemon::shared();
    let s = Scratch::new();
    // Deep enough for a walk to take several chunks.
    let tail = "d/".repeat(20);
    s.write(&format!("~/a/x/{tail}denied"), "");
    s.write(&format!("~/a/x/{tail}allowed"), "");
    s.mkdir("~/b");
    let agent = Agent::new(&s).rules(
        "[allow]
         read = ['~/a/x/**/allowed', '~/b/y/**/allowed', '~/a/y/**/denied', '~/b/x/**/denied']",
    );
    let mut pair = Pair::new(&agent, &s);
    let (here, there) = (s.path("~/a/x"), s.path("~/b/y"));
    for probe in [&mut pair.guarded, &mut pair.unguarded] {
        probe.succeeds(&Call::Syscall(libc::SYS_chdir, vec![Arg::Text(format!("{here}/{tail}"))]));
    }

    let opens = size("RACE_OPENS", 20_000) / 2;
    let done = std::sync::atomic::AtomicBool::new(false);
    let (results, renames) = std::thread::scope(|scope| {
        let renamer = scope.spawn(|| {
            let mut renames = 0u64;
            while !done.load(std::sync::atomic::Ordering::Relaxed) {
                std::fs::rename(&here, &there).unwrap();
                std::fs::rename(&there, &here).unwrap();
                renames += 2;
            }
            renames
        });
        let results = ["denied", "allowed"]
            .map(|name| pair.guarded.call(&Call::Read(name.into()).times(opens)));
        done.store(true, std::sync::atomic::Ordering::Relaxed);
        (results, renamer.join().unwrap())
    });
    println!("{} opens during {renames} renames", 2 * opens);
    assert_eq!(results, [Ok("0".into()), Ok(opens.to_string())]);
    assert!(renames > 0);
    pair.unguarded.succeeds(&Call::Read("denied".into()));

    // Events arrive in order, so this one comes after those of the race.
    let last = s.write("~/last", "");
    wait_until("the queue to have room", || {
        pair.guarded.is_denied(&Call::Read(last.clone()));
        agent.logged().iter().any(|event| event.target == last)
    });
    let real = [here, there].map(|dir| format!("{dir}/{tail}denied"));
    let mut events = agent.logged();
    events.retain(|event| event.target.ends_with("denied"));
    assert!(!events.is_empty());
    for Event { target, .. } in events {
        assert!(real.contains(&target), "an event names {target}, which never existed");
    }
}
