//! The kernel's verdict against `explain`'s, on generated policies and paths.

use std::collections::BTreeSet;

use crate::support::*;

cases!(Needs::PLAIN.timeout(900) => the_kernel_agrees_with_explain_on_generated_paths);

/// Names on both sides of the length at which a dentry stops holding its name inline.
const NAMES: &[&str] = &[
    "a",
    "b",
    "ab",
    ".env",
    "é",
    "a b",
    "x.key",
    "a-name-of-exactly-31-bytes-----",
    "a-name-of-exactly-32-bytes------",
    "a-name-that-is-too-long-to-be-kept-in-any-dentry.key",
];
const GLOBS: &[&str] =
    &["a", "b", ".env", "é", "*", "**", "a*", "*.key", "?", "[!a]*", "{a,ab}", "*-32-*"];

/// Not in the home directory, where a mount left by a failure would break every later case.
const TREE: &str = "/srv/differential/tree";

/// A xorshift generator, so that a seed means the same everywhere.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 16) as usize % bound
    }

    pub fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.below(choices.len())]
    }

    fn path(&mut self, names: &[&str], most: usize) -> String {
        (0..=self.below(most)).map(|_| self.pick(names)).collect::<Vec<_>>().join("/")
    }

    fn list(&mut self, rules: usize) -> Vec<String> {
        let mut pattern = |mark: &str| {
            let (start, end) = (self.pick(&["/", "/**/"]), self.pick(&["", "", "/", "/."]));
            format!("{mark}{TREE}{start}{}{end}", self.path(GLOBS, 3))
        };
        (0..=rules).map(|index| pattern(if index == rules { "!" } else { "" })).collect()
    }

    fn tables(&mut self) -> String {
        let mut tables = String::new();
        for (tier, rules) in [("allow", 4), ("deny", 1)] {
            for key in ["read", "write", "delete", "exec"] {
                tables += &format!("{tier}.{key} = {:?}\n", self.list(rules));
            }
        }
        tables
    }
}

/// Makes files and directories, one of which has a second name. A directory's path ends in `/`.
fn plant(scratch: &Scratch, random: &mut Random) -> Vec<String> {
    let (source, point) = (scratch.mkdir("~/tree/a/b"), scratch.mkdir("~/tree/ab"));
    sh(&format!("mount --bind {source} {point}"));
    let mut paths = BTreeSet::new();
    for index in 0..120 {
        let depth = if index == 1 { 40 } else { 4 };
        let path = scratch.path(&format!("~/tree/{}", random.path(NAMES, depth)));
        let mut directories = std::path::Path::new(&path).ancestors().skip(1);
        if scratch.exists(&path) || directories.any(|ancestor| ancestor.is_file()) {
            continue;
        }
        if index % 3 == 0 || path.matches('/').count() == 4 {
            scratch.mkdir(&path);
        } else {
            scratch.executable(&path, "no program");
        }
    }
    let listing = sh(&format!("find {TREE} -type d -printf '%p/\\n' -o -print"));
    paths.extend(listing.lines().map(String::from));
    // Contents first, so that a deletion doesn't take later paths with it.
    paths.into_iter().rev().collect()
}

/// A few generated policies have too many wildcards to compile. `spare` more may be drawn for those.
fn fitting_agent(scratch: &Scratch, random: &mut Random, spare: &mut u64) -> Agent {
    loop {
        let agent = Agent::new(scratch).rules(&random.tables());
        let ran = agent.sh("true");
        if ran.status == 0 {
            return agent;
        }
        ran.exits(125).says("automaton is too large");
        *spare = spare.checked_sub(1).expect("too many generated policies don't compile");
    }
}

fn attempt(op: &str, path: &str) -> Call {
    match (op, path.ends_with('/')) {
        ("read", true) => Call::List(path.into()),
        ("read", false) => Call::Read(path.into()),
        ("write", true) => Call::SetTimes(path.into()),
        ("write", false) => Call::Append(path.into()),
        ("delete", true) => Call::Rmdir(path.into()),
        ("delete", false) => Call::Unlink(path.into()),
        _ => {
            Call::Syscall(libc::SYS_execve, vec![Arg::Text(path.into()), Arg::Int(0), Arg::Int(0)])
        }
    }
}

fn the_kernel_agrees_with_explain_on_generated_paths() {
    Daemon::shared();
    let (mut allowed, mut denied) = (0u32, 0u32);
    let mut wrong = Vec::new();
    let policies = size("DIFFERENTIAL_POLICIES", 2);
    let mut spare = policies / 10;
    for seed in 1..=policies {
        let mut random = Random::new(seed);
        let scratch = Scratch::at("/srv/differential");
        let paths = plant(&scratch, &mut random);
        let agent = fitting_agent(&scratch, &mut random, &mut spare);
        // The thousands of denials on standard error would bury a failure's message.
        let mut run = agent.command(Probe::ARGV);
        run.stderr(std::process::Stdio::null());
        let mut probe = Probe::start(run);
        for op in ["read", "write", "exec", "delete"] {
            // A directory can't be run, nor a mount point removed.
            let paths = paths.iter().filter(|path| match op {
                "exec" => !path.ends_with('/'),
                _ => op != "delete" || !path.ends_with("/tree/ab/"),
            });
            let paths: Vec<&str> = paths.map(String::as_str).collect();
            let explained = guard(
                DEV,
                &[&["explain", "--json", "--agent", &agent.id, op], &paths[..]].concat(),
            );
            assert_eq!(explained.stdout.lines().count(), paths.len(), "{}", explained.stderr);
            for (path, line) in paths.into_iter().zip(explained.stdout.lines()) {
                let allows =
                    serde_json::from_str::<serde_json::Value>(line).unwrap()["verdict"] == "allow";

                let kernel_allows = match probe.call(&attempt(op, path)) {
                    Ok(_) | Err(Errno::NOEXEC | Errno::NOTEMPTY) => true,
                    Err(Errno::ACCESS) => false,
                    // It was removed by its other name.
                    Err(Errno::NOENT) if op == "delete" => continue,
                    Err(error) => panic!("{op} {path}: {error}"),
                };
                *if kernel_allows { &mut allowed } else { &mut denied } += 1;
                if kernel_allows != allows {
                    wrong.push(format!("seed {seed}: {line}"));
                }
            }
        }
        probe.finish();
        sh(&format!("umount {TREE}/ab"));
    }
    println!("{allowed} allowed and {denied} denied");
    assert!(wrong.is_empty(), "the kernel disagrees:\n{}", wrong.join("\n"));
    assert!(allowed + denied > 1000 && allowed.min(denied) > 100);
}
