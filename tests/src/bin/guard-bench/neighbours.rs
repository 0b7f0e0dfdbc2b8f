//! Others on the machine, who act between one timed open and the next.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;

use anyhow::{Context, Result};

use crate::controller::start_agent;
use crate::tree::{Tree, WORKSPACE};

/// What the timed process asks for.
pub const RENAME: u8 = b'r';
pub const OPEN: u8 = b'o';
pub const AGENTS: usize = 16;

pub struct Neighbours(Vec<Child>);

impl Neighbours {
    pub fn start(tree: &Tree, agents: usize) -> Result<Self> {
        let agents = (0..agents).map(|number| start_agent(tree, &format!("neighbour{number}")));
        agents.collect::<Result<_>>().map(Self)
    }

    /// Does as it is asked, until the other end is closed. This process is unguarded.
    pub fn serve(mut self, mut line: UnixStream) -> Result<()> {
        let mut names = ["one", "two"].map(|name| format!("{WORKSPACE}/many/{name}"));
        fs::create_dir_all(&names[0])?;
        let mut wish = [0];
        while line.read(&mut wish)? == 1 {
            if wish == [RENAME] {
                fs::rename(&names[0], &names[1])?;
                names.swap(0, 1);
            }
            for agent in self.0.iter_mut().filter(|_| wish == [OPEN]) {
                agent.stdin.as_mut().context("no pipe")?.write_all(b"\n")?;
                agent.stdout.as_mut().context("no pipe")?.read_exact(&mut [0])?;
            }
            line.write_all(&wish)?;
        }
        fs::remove_dir(&names[0])?;
        self.0.into_iter().try_for_each(|mut agent| Ok(agent.wait().map(drop)?))
    }
}
