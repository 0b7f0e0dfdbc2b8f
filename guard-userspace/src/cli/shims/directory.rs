//! A directory of shims, and the shell profile that puts it first.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// How the path of every shim directory ends.
pub const SUFFIX: &str = "agent-guard/shims";

const SYSTEM_BASE: &str = "/usr/local/lib";
const SYSTEM_PROFILE: &str = "/etc/profile.d/agent-guard-shims.sh";
const BANNER: &str = "# Written by `agent-guard shims install`. Changes are overwritten.";

pub struct ShimDir {
    path: PathBuf,
    profile: PathBuf,
}

impl ShimDir {
    /// Everyone's for root, else the caller's own.
    pub fn of_caller() -> anyhow::Result<Self> {
        if rustix::process::geteuid().is_root() {
            let path = Path::new(SYSTEM_BASE).join(SUFFIX);
            return Ok(Self { path, profile: SYSTEM_PROFILE.into() });
        }
        let home = std::env::home_dir().context("can't find the home directory")?;
        Ok(Self::under(&home.join(".local/share")))
    }

    fn under(base: &Path) -> Self {
        let path = base.join(SUFFIX);
        Self { profile: path.with_extension("sh"), path }
    }

    pub fn is_system_wide(&self) -> bool {
        self.profile == Path::new(SYSTEM_PROFILE)
    }

    pub fn profile(&self) -> &Path {
        &self.profile
    }

    pub fn shim(&self, program: &str) -> PathBuf {
        self.path.join(program)
    }

    pub fn programs(&self) -> anyhow::Result<Vec<String>> {
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.with_context(|| format!("can't list {}", self.path.display()))?,
        };
        let mut programs = Vec::new();
        for entry in entries {
            programs.extend(super::program(&entry?.file_name().to_string_lossy()));
        }
        programs.sort();
        Ok(programs)
    }

    /// Writes the shim that starts `program` through `binary`. Returns whether anything changed.
    pub fn install(
        &self,
        program: &str,
        binary: &Path,
        options: &[String],
    ) -> anyhow::Result<bool> {
        let mut command = format!("{} shims exec", quote(binary)?);
        for option in options {
            command += &format!(" {}", shlex::try_quote(option)?);
        }
        let script = format!("#!/bin/sh\n{BANNER}\nexec {command} -- {program} \"$@\"\n");
        self.create().with_context(|| format!("can't create {}", self.path.display()))?;
        Ok(replace(&self.shim(program), &script, 0o755)? | self.write_profile()?)
    }

    /// Returns whether there was a shim. The last one takes the profile and the directory with it.
    pub fn remove(&self, program: &str) -> anyhow::Result<bool> {
        let existed = remove_if_present(&self.shim(program))?;
        if self.programs()?.is_empty() {
            remove_if_present(&self.profile)?;
            for dir in self.own_directories() {
                // Fails, as it should, if someone keeps other files there.
                let _ = fs::remove_dir(dir);
            }
        } else {
            self.write_profile()?;
        }
        Ok(existed)
    }

    fn own_directories(&self) -> impl Iterator<Item = &Path> {
        self.path.ancestors().take(Path::new(SUFFIX).components().count())
    }

    /// Under a strict umask, users' shells would pass over root's shims without a word.
    fn create(&self) -> std::io::Result<()> {
        fs::create_dir_all(&self.path)?;
        self.own_directories()
            .try_for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(0o755)))
    }

    fn write_profile(&self) -> anyhow::Result<bool> {
        let dir = quote(&self.path)?;
        let mut text = format!(
            "{BANNER}\nexport PATH={dir}:\"$PATH\"\n\
             # For when a later start-up file puts ~/.local/bin or nvm's directory in front.\n"
        );
        for program in self.programs()? {
            let alias = format!("PATH={dir}:\"$PATH\" {program}");
            text += &format!("alias {program}={}\n", shlex::try_quote(&alias)?);
        }
        replace(&self.profile, &text, 0o644)
    }
}

/// `path` as one shell word.
pub fn quote(path: &Path) -> anyhow::Result<String> {
    let text = path.to_str().with_context(|| format!("{} isn't UTF-8", path.display()))?;
    Ok(shlex::try_quote(text)?.into_owned())
}

/// Gives `path` this content in one step, since a shell may be reading it. Returns whether it differed.
fn replace(path: &Path, text: &str, mode: u32) -> anyhow::Result<bool> {
    let has_mode = fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o777 == mode);
    if has_mode && fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(false);
    }
    let write = || -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("can't write {}", path.display()))?;
    Ok(true)
}

fn remove_if_present(path: &Path) -> anyhow::Result<bool> {
    match fs::remove_file(path) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error).with_context(|| format!("can't remove {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_typed_name_reaches_the_shim_whatever_is_put_on_the_path_later() {
        let home = tempfile::Builder::new().prefix("o'brien $HOME é").tempdir().unwrap();
        let dir = ShimDir::under(home.path());
        dir.install("claude", Path::new("/bin/echo"), &["--policy=/a b.toml".into()]).unwrap();
        replace(&home.path().join("claude"), "#!/bin/sh\necho unguarded\n", 0o755).unwrap();
        let script = ". \"$1\"\nPATH=$2:$PATH\neval 'claude -p \"x  y\"'";
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", script, "sh"]).arg(dir.profile()).arg(home.path()).output();
        let stdout = String::from_utf8(output.unwrap().stdout).unwrap();
        assert_eq!(stdout, "shims exec --policy=/a b.toml -- claude -p x  y\n");
    }

    #[test]
    fn installing_twice_changes_nothing_and_removing_leaves_nothing() {
        let home = tempfile::tempdir().unwrap();
        let dir = ShimDir::under(home.path());
        let install = |program| dir.install(program, Path::new("/bin/true"), &[]).unwrap();
        assert!(install("codex") && install("claude") && !install("codex"));
        assert_eq!(dir.programs().unwrap(), ["claude", "codex"]);
        assert!(dir.remove("codex").unwrap());
        assert!(!fs::read_to_string(dir.profile()).unwrap().contains("codex"));
        assert!(dir.remove("claude").unwrap() && !dir.remove("claude").unwrap());
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
    }
}
