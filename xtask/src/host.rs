//! Running and installing programs on the developer's machine.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Cargo, at the top of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root());
    // `cargo run` describes this package in the environment. Build scripts that watch these
    // variables would rerun whenever builds alternate between xtask and a plain cargo.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// `program`, through sudo unless we are root already.
pub fn as_root(program: impl AsRef<std::ffi::OsStr>) -> Command {
    // SAFETY: geteuid has no preconditions.
    if unsafe { libc::geteuid() } == 0 {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg("--preserve-env=DEBIAN_MIRROR,http_proxy").arg(program);
    command
}

/// Runs a command and fails unless it succeeds.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("can't start {}", describe(command)))?;
    ensure!(status.success(), "{} failed ({status})", describe(command));
    Ok(())
}

/// Runs a command that must succeed, and returns its standard output without the last newline.
pub fn output(command: &mut Command) -> Result<String> {
    let output = (command.stderr(Stdio::inherit()).output())
        .with_context(|| format!("can't start {}", describe(command)))?;
    ensure!(output.status.success(), "{} failed ({})", describe(command), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}

/// Runs a talkative command, and shows what it said only if it fails.
pub fn run_quietly(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("can't start {}", describe(command)))?;
    ensure!(
        output.status.success(),
        "{} failed ({}):\n{}\n{}",
        describe(command),
        output.status,
        tail(&output.stdout),
        tail(&output.stderr)
    );
    Ok(())
}

/// The last screen of a log.
pub fn tail(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(log);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args().take(4));
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}

/// Announces a long step, and shows that it is still going.
pub fn step<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("==> {title}");
    let start = Instant::now();
    let (running, ticks) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ticks.recv_timeout(Duration::from_secs(30)) == Err(RecvTimeoutError::Timeout) {
                eprintln!("    {title}: {} s so far", start.elapsed().as_secs());
            }
        });
        let _running = running;
        work()
    })
}

pub fn has_program(name: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}

/// Installs those of the Debian `packages` that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    let installed = |package: &str| {
        let query =
            Command::new("dpkg-query").args(["-Wf", "${db:Status-Status}", package]).output();
        query.is_ok_and(|output| output.stdout == b"installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(has_program("apt-get"), "this needs a Debian or Ubuntu machine, to install: {names}");
    let _lock = crate::cache::lock("apt")?;
    step(&format!("Installing {names}"), || {
        // One unreachable third-party source fails the update, but seldom the installation.
        if let Err(error) = run_quietly(as_root("apt-get").arg("update")) {
            eprintln!("warning: {error:#}");
        }
        run_quietly(
            as_root("env")
                .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "--yes"])
                .args(["--no-install-recommends", "-oDPkg::Lock::Timeout=600"])
                .args(&missing),
        )
    })
}

/// Installs a package of conda-forge into `prefix`.
pub fn conda(package: &str, prefix: &Path, with_dependencies: bool) -> Result<()> {
    ensure!(has_program("micromamba"), "{package} comes from conda-forge: install micromamba");
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]).arg(prefix);
    run_quietly(
        micromamba.args((!with_dependencies).then_some("--no-deps")).args(package.split(' ')),
    )
}
