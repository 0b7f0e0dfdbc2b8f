//! What a shim does: finds the real program and becomes `agent-guard run` for it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use rustix::fs::{Access, access};

use super::directory::SUFFIX;
use crate::cli::options::is_guarded;
use guard_policy::text::printable;

/// The statuses of env(1), which `run` uses too.
const CANNOT_GUARD: u8 = 125;
const NOT_FOUND: u8 = 127;

/// Returns only if `command` couldn't be started.
pub fn exec(options: &[String], command: &[OsString]) -> ExitCode {
    let (name, arguments) = command.split_first().expect("clap requires a command");
    let shown = printable(&name.to_string_lossy());
    let dirs = without_shims(&env::var_os("PATH").unwrap_or_default());
    let Some(program) = find(name, &dirs) else {
        eprintln!("agent-guard: {shown} has a shim, but the program itself isn't on PATH");
        return ExitCode::from(NOT_FOUND);
    };
    let start = || -> anyhow::Result<std::convert::Infallible> {
        // One agent that starts another passes its own guard on; `run` would be refused there.
        let mut launch = if is_guarded() {
            Command::new(&program)
        } else {
            let mut run = Command::new(env::current_exe()?);
            run.arg("run").args(options).arg("--").arg(&program);
            run
        };
        Err(launch.args(arguments).env("PATH", env::join_paths(&dirs)?).exec().into())
    };
    let Err(error) = start();
    eprintln!("agent-guard: can't start {shown}: {error}");
    ExitCode::from(CANNOT_GUARD)
}

fn without_shims(path: &OsStr) -> Vec<PathBuf> {
    env::split_paths(path).filter(|dir| !dir.ends_with(SUFFIX)).collect()
}

fn find(name: &OsStr, dirs: &[PathBuf]) -> Option<PathBuf> {
    let mut candidates = dirs.iter().filter_map(|dir| std::path::absolute(dir.join(name)).ok());
    candidates.find(|file| {
        // A link to a shim would start this search again, for ever.
        let is_real = file.canonicalize().is_ok_and(|target| {
            target.is_file() && !target.parent().is_some_and(|dir| dir.ends_with(SUFFIX))
        });
        is_real && access(file, Access::EXEC_OK).is_ok()
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_search_passes_over_shims_links_to_them_and_what_cannot_run() {
        let root = tempfile::tempdir().unwrap();
        let dirs = [SUFFIX, "link", "text", "directory", "real"].map(|dir| root.path().join(dir));
        dirs.iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
        let [shim, link, text, directory, real] = dirs.clone().map(|dir| dir.join("codex"));
        fs::copy("/bin/true", &shim).unwrap();
        symlink(&shim, link).unwrap();
        fs::write(text, "").unwrap();
        fs::create_dir(directory).unwrap();

        let searched = without_shims(&env::join_paths(&dirs).unwrap());
        assert_eq!(searched, dirs[1..]);
        assert_eq!(find("codex".as_ref(), &searched), None);
        symlink("/bin/true", &real).unwrap();
        assert_eq!(find("codex".as_ref(), &searched), Some(real));
    }
}
