//! The work that is timed, inside whichever sandbox started this process.

use std::ffi::CString;
use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::Result;
use rustix::fs::{Mode, OFlags};

use crate::tree::{self, MANY, file_at, one_of_many, succeed};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Part {
    Calls,
    Jobs,
}

/// Prints the least mean of a few rounds, after one that warms every cache. The least is the one
/// that other work on the machine disturbed least.
fn time(
    name: &str,
    rounds: u32,
    count: usize,
    mut work: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let mut least = f64::MAX;
    for round in 0..=rounds {
        let start = Instant::now();
        (round as usize * count..).take(count).try_for_each(&mut work)?;
        if round > 0 {
            least = least.min(start.elapsed().as_nanos() as f64 / count as f64);
        }
    }
    println!("{name}\t{least}");
    Ok(())
}

fn c_path(path: impl Into<PathBuf>) -> Result<CString> {
    Ok(CString::new(path.into().into_os_string().into_vec())?)
}

fn open(path: &CString) -> Result<()> {
    let fd = rustix::fs::open(path, OFlags::RDONLY, Mode::empty())?.into_raw_fd();
    // SAFETY: the descriptor is ours. Dropping it would add a check by fcntl(2) in this profile.
    unsafe { libc::close(fd) };
    Ok(())
}

fn file_calls() -> Result<()> {
    for depth in [4, 8, 40] {
        let path = c_path(file_at(depth))?;
        time(&format!("open and close, {depth} deep"), 5, 1000, |_| open(&path))?;
    }
    let many = (0..MANY).map(|number| c_path(one_of_many(number))).collect::<Result<Vec<_>>>()?;
    time("the same, 8 deep, 1,000 files", 5, MANY, |number| open(&many[number % MANY]))?;

    let names = ["one", "two"].map(|name| file_at(8).with_file_name(name));
    time("create and unlink", 5, 200, |_| {
        Ok(fs::write(&names[0], "").and(fs::remove_file(&names[0]))?)
    })?;
    fs::write(&names[0], "")?;
    let rename = |number: usize| Ok(fs::rename(&names[number % 2], &names[1 - number % 2])?);
    time("rename", 5, 200, rename)?;
    let path = c_path(file_at(8))?;
    time("rename, then open 8 deep", 5, 200, |number| rename(number).and_then(|()| open(&path)))?;
    fs::remove_file(&names[0])?;

    // Without a sandbox it succeeds, and under bubblewrap the file isn't there.
    let secret = c_path(tree::SECRET)?;
    time("a refused open", 5, 100, |_| {
        let _ = rustix::fs::open(&secret, OFlags::RDONLY, Mode::empty());
        Ok(())
    })
}

fn other_calls() -> Result<()> {
    time("fork and exec `true`", 5, 20, |_| succeed(&mut Command::new("/usr/bin/true")))?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let connect = || anyhow::Ok((TcpStream::connect(address)?, listener.accept()?.0));
    time("connect and accept", 5, 100, |_| connect().map(drop))?;
    let (mut client, mut server) = connect()?;
    client.set_nodelay(true)?;
    time("send and receive", 5, 500, |_| {
        Ok(client.write_all(b"x").and(server.read_exact(&mut [0]))?)
    })
}

fn jobs() -> Result<()> {
    let shell =
        |script: &str| succeed(Command::new("sh").args(["-c", script]).stdout(Stdio::null()));
    // The first run refreshes the index.
    time("`git status`, 10,000 files", 3, 1, |_| {
        shell("git -C repo -c core.preloadIndex=false status")
    })?;
    time("`grep -r`, 10,000 files", 2, 1, |_| shell("grep -rc absent repo/part*; test $? = 1"))?;
    // Nothing is removed: ext4 would then search past the freed inodes, at the next contender's cost.
    let unpack = |_| shell("tar -C $(mktemp -dp .) -xf sources.tar");
    time("unpack 1,000 files", 3, 1, unpack)?;
    time("a C build", 2, 1, |_| shell("make -B -C c"))
}

pub fn run(part: Part) -> Result<()> {
    match part {
        Part::Calls => file_calls().and_then(|()| other_calls()),
        Part::Jobs => jobs(),
    }
}
