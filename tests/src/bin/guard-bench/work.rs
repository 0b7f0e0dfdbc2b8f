//! The work that is timed, inside whichever sandbox started this process.

use std::ffi::CString;
use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, IntoRawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use rustix::fs::{Mode, OFlags};

use crate::neighbours;
use crate::tree::{self, MANY, file_at, one_of_many, succeed};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Calls,
    Jobs,
}

/// Prints the least mean of a few rounds, after one that warms every cache. The least is the one
/// that other work on the machine disturbed least.
pub fn time(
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

/// Prints the median of opens, before each of which the neighbours do as `wish` says.
fn time_among(name: &str, wish: u8, path: &CString) -> Result<()> {
    let mut line = fs::File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut sample = |_| {
        line.write_all(&[wish]).and_then(|()| line.read_exact(&mut [0]))?;
        let start = Instant::now();
        open(path).map(|()| start.elapsed())
    };
    let mut samples = (0..101).map(&mut sample).collect::<Result<Vec<_>>>()?;
    samples.sort();
    println!("{name}\t{}", samples[50].as_nanos());
    Ok(())
}

fn file_calls() -> Result<()> {
    for depth in [4, 8, 40] {
        let path = c_path(file_at(depth))?;
        time(&format!("open and close, {depth} deep"), 5, 1000, |_| open(&path))?;
    }
    let many = (0..MANY).map(|number| c_path(one_of_many(number))).collect::<Result<Vec<_>>>()?;
    time("the same, 8 deep, 1,000 files", 5, MANY, |number| open(&many[number % MANY]))?;
    time_among(
        "the same, while another process renames a directory",
        neighbours::RENAME,
        &c_path(file_at(8))?,
    )?;
    time_among("the same in /usr, among 16 agents", neighbours::OPEN, &c_path(tree::SHARED)?)?;

    let names = ["one", "two"].map(|name| file_at(8).with_file_name(name));
    // On ext4 the time depends on which inodes were freed lately.
    let file = "/dev/shm/guard-bench";
    time("create and unlink, on tmpfs", 5, 200, |_| {
        Ok(fs::write(file, "").and(fs::remove_file(file))?)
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

pub fn run(part: Part, daemon: Option<u32>) -> Result<()> {
    match part {
        Part::Calls => file_calls().and_then(|()| other_calls()),
        Part::Jobs => crate::jobs::run(daemon),
    }
}
