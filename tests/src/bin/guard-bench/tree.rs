//! The files that the work is done on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

const ROOT: &str = "/srv/guard-bench";
pub const WORKSPACE: &str = "/srv/guard-bench/workspace";
/// Outside the workspace, so that every sandbox refuses it.
pub const SECRET: &str = "/srv/guard-bench/secret";
pub const MANY: usize = 1000;
pub const SOURCES: usize = 8;

/// A file of the workspace that is `depth` names from the root.
pub fn file_at(depth: usize) -> PathBuf {
    let directories = (4..depth).map(|level| format!("dir{level}"));
    directories.fold(PathBuf::from(WORKSPACE), |path, name| path.join(name)).join("file.txt")
}

/// One of many files, 8 names deep, in 50 directories.
pub fn one_of_many(number: usize) -> PathBuf {
    format!("{WORKSPACE}/many/dir5/dir6/dir{}/file{number}.txt", number % 50).into()
}

pub fn succeed(command: &mut Command) -> Result<()> {
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(())
}

fn write(path: impl AsRef<Path>, text: &str) -> Result<()> {
    fs::create_dir_all(path.as_ref().with_file_name(""))?;
    Ok(fs::write(path, text)?)
}

/// Removed when dropped.
pub struct Tree {
    pub user: String,
}

impl Tree {
    pub fn make(user: &str, for_jobs: bool) -> Result<Self> {
        ensure!(!fs::exists(ROOT)?, "{ROOT} is in the way");
        let tree = Self { user: user.to_owned() };
        let files = [4, 8, 40].map(file_at).into_iter().chain((0..MANY).map(one_of_many));
        files.chain([SECRET.into()]).try_for_each(|file| write(file, "text\n"))?;
        if for_jobs {
            eprintln!("making a repository of 10,000 files");
            Self::make_projects()?;
        }
        succeed(Command::new("chown").args(["-R", user, ROOT]))?;
        Ok(tree)
    }

    fn make_projects() -> Result<()> {
        for number in 0..10_000 {
            let name = format!("part{}/module{}/file{number}.txt", number / 1000, number / 50);
            write(format!("{WORKSPACE}/repo/{name}"), &"one line of text\n".repeat(60))?;
        }
        let headers =
            ["stdio", "stdlib", "string", "unistd"].map(|it| format!("#include <{it}.h>\n"));
        for number in 0..SOURCES {
            let name = if number == 0 { "main".to_owned() } else { format!("f{number}") };
            let body =
                "char *s = strdup(\"x\"); printf(\"%s %d\", s, getpid()); free(s); return 0;";
            let source = format!("{}int {name}(void) {{ {body} }}\n", headers.concat());
            write(format!("{WORKSPACE}/c/s{number}.c"), &source)?;
        }
        let objects: Vec<_> = (0..SOURCES).map(|number| format!("s{number}.o")).collect();
        let makefile = format!("CFLAGS = -O2\napp: {}\n\t$(CC) -o $@ $^\n", objects.join(" "));
        write(format!("{WORKSPACE}/c/Makefile"), &makefile)?;
        let script = "tar -cf ../sources.tar part0 && git init -q && git add . \
            && git -c user.name=bench -c user.email=bench@example.com commit -qm files";
        succeed(Command::new("sh").args(["-c", script]).current_dir(format!("{WORKSPACE}/repo")))
    }

    /// A policy file that is `workspace` with 10,000 more rules.
    pub fn large_policy(&self) -> Result<String> {
        let rule =
            |number| format!("\"${{workspace}}/private/team{}/item{number}/**\",\n", number % 100);
        let rules: String = (0..10_000).map(rule).collect();
        let file = format!("{ROOT}/large.toml");
        write(
            &file,
            &format!("version = 1\nextends = [\"workspace\"]\n[deny]\nread = [\n{rules}]\n"),
        )?;
        Ok(file)
    }

    /// A command that runs as the tree's user, in the workspace.
    pub fn command(&self) -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--reuid", &self.user, "--regid=65534", "--clear-groups", "--"]);
        command.current_dir(WORKSPACE).env("HOME", "/nonexistent");
        command
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(ROOT);
    }
}
