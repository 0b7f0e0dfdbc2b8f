//! Real tools at work.

use std::os::unix::process::parent_id;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;

use crate::controller::{busy, cpu_time, own_time};
use crate::tree::{Tree, succeed};

/// Eight C files, ten npm packages and a wheel of 50 modules each, and a program with two crates.
const PROJECTS: &str = r#"cd projects; mkdir c out packages wheels rust
    for n in {0..7}; do
        printf '#include <%s.h>\n' stdio stdlib string unistd >c/s$n.c
        echo "int f$n(void) { char *s = strdup(\"x\"); printf(\"%s %d\", s, getpid()); free(s); return 0; }" >>c/s$n.c
    done
    echo 'int main(void) { return f0(); }' >>c/s0.c
    printf 'CFLAGS = -O2\napp: %s\n\t$(CC) -o $@ $^\n' "$(echo s{0..7}.o)" >c/Makefile

    for n in {0..9}; do
        mkdir -p package/lib; echo "{\"name\": \"p$n\", \"version\": \"1.0.0\"}" >package/package.json
        for m in {1..50}; do printf "exports.f%d = () => $m;\n" {1..40} >package/lib/m$m.js; done
        tar -czf packages/p$n.tgz package
    done

    cd wheels; mkdir local local-1.dist-info; : >local-1.dist-info/RECORD
    printf 'Metadata-Version: 2.1\nName: local\nVersion: 1\n' >local-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >local-1.dist-info/WHEEL
    for m in {1..50}; do printf "def f%d(x): return x + $m\n" {1..40} >local/m$m.py; done
    python3 -m zipfile -c local-1-py3-none-any.whl local local-1.dist-info

    cd ../rust; export USER=bench CARGO_HOME=$PWD/home
    cargo new -q --vcs none app; cargo new -q --vcs none --lib one; cargo new -q --vcs none --lib two
    printf '%s = { path = "../%s" }\n' one one two two >>app/Cargo.toml; cd app; cargo generate-lockfile -q --offline"#;

/// Each has a new directory in `$out`.
const JOBS: [(&str, &str); 7] = [
    ("`git status`, 10,000 files", "git -C repo status"),
    ("`grep -r`, 10,000 files", "grep -rc absent repo/part* || test $? = 1"),
    ("a C build", "make -B -C c"),
    (
        "`git checkout`, 10,000 files",
        "GIT_INDEX_FILE=$out/index git -C repo --work-tree $out checkout -q HEAD -- .",
    ),
    (
        "`npm install`",
        "cd $out; echo {} >package.json; HOME=$out npm install --offline --no-audit --no-fund --no-update-notifier ../../packages/*",
    ),
    (
        "`pip install`",
        "python3 -m pip install -q --no-index --no-cache-dir --disable-pip-version-check --target $out wheels/*.whl",
    ),
    (
        "a cargo build",
        "cd rust/app; CARGO_HOME=$out cargo build -q --offline -j1 --target-dir $out",
    ),
];

fn shell(script: &str) -> Result<()> {
    let script = format!("cd projects; out=$(mktemp -dp $PWD/out); export TMPDIR=$out; {script}");
    succeed(Command::new("sh").args(["-ec", &script]).stdout(Stdio::null()))
}

pub fn prepare(tree: &Tree) -> Result<()> {
    tree.repository("projects/repo", 10_000)?;
    tree.shell(PROJECTS)?;
    tree.show_projects(false)
}

/// Runs each job once, since they are long, and prints its CPU time. That includes what a run's
/// listener and the daemon spend on it, which follow as figures of their own.
pub fn run(daemon: Option<u32>) -> Result<()> {
    let times = || {
        let served = daemon.map(busy).transpose()?.unwrap_or_default();
        anyhow::Ok([own_time(), cpu_time(parent_id()), served])
    };
    // Another sandbox may have had other ids written into the index.
    shell("git -C repo status")?;
    for (name, script) in JOBS {
        let before = times()?;
        shell(script)?;
        // For the last records.
        std::thread::sleep(Duration::from_secs(1));
        let after = times()?;
        let [own, listener, served] =
            [0, 1, 2].map(|it| after[it].saturating_sub(before[it]).as_nanos());
        println!("{name}\t{}", own + listener + served);
        if daemon.is_some() {
            println!("{name} listener\t{listener}\n{name} daemon\t{served}");
        }
    }
    Ok(())
}
