//! The guest, the tunnel to its page, and the browser. deploy/test/guest/page.sh has the agents.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Child;

use anyhow::{Context, Result};
use serde_json::Value;

use super::browser::{Browser, eventually};
use crate::host;
use crate::lab::Host;

const PAGE_PORT: u16 = 9478;

pub struct Scene {
    pub guest: Host,
    pub browser: Browser,
    pub pictures: PathBuf,
    tunnel: Child,
    port: u16,
}

impl Scene {
    pub fn new(mut guest: Host) -> Result<Self> {
        guest.wait_for_boot()?;
        guest.check("prepare_page")?;
        let (port, browser) =
            (TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(), Browser::start()?);
        let (tunnel, pictures) = (guest.tunnel(port, PAGE_PORT)?, host::root().join("target/page"));
        let scene = Self { guest, browser, pictures, tunnel, port };
        eventually("the tunnel", || Ok(TcpStream::connect(("127.0.0.1", port)).ok()))?;
        Ok(scene)
    }

    /// Ends what an earlier check left, and signs in as `dev`.
    pub fn reset(&mut self) -> Result<()> {
        self.signal_tunnel(libc::SIGCONT);
        self.browser.open("about:blank")?;
        self.guest.check("clear_page")?;
        self.browser.set_screen(1100, 760, "light")?;
        self.sign_in("as_dev")
    }

    /// A new link, through the tunnel. `how` is `as_dev`, or `env` for root.
    pub fn link(&self, how: &str) -> Result<String> {
        let link = self
            .guest
            .shell(&format!("/usr/local/share/checks/check {how} agent-guard approvals web"))?;
        Ok(link.trim().replace(&format!(":{PAGE_PORT}/"), &format!(":{}/", self.port)))
    }

    pub fn sign_in(&mut self, how: &str) -> Result<()> {
        let link = self.link(how)?;
        self.browser.open("about:blank")?;
        self.browser.open(&link)?;
        self.browser.see("#health", "Enforcing")
    }

    /// Starts an agent of `dev` in ~/app, in the background. The script has no single quote.
    pub fn agent(&self, id: &str, script: &str) -> Result<()> {
        self.guest.check(&format!("page_agent {id} '{script}'"))
    }

    /// Waits for a shell condition in ~/app.
    pub fn until(&self, condition: &str) -> Result<()> {
        eventually(condition, || {
            Ok(self.guest.shell(&format!("cd /home/dev/app; {condition}")).ok().map(drop))
        })
    }

    /// The lines of the log of answers.
    pub fn answers(&self) -> Result<Vec<Value>> {
        let log = self.guest.shell("cat /var/lib/agent-guard/answers.jsonl")?;
        log.lines().map(|line| serde_json::from_str(line).context("a damaged answer")).collect()
    }

    pub fn signal_tunnel(&self, signal: i32) {
        // SAFETY: the call touches no memory.
        unsafe { libc::kill(self.tunnel.id() as i32, signal) };
    }

    pub fn picture(&mut self, name: &str) -> Result<()> {
        self.browser.screenshot(&self.pictures.join(format!("{name}.png")))
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        let _ = self.tunnel.kill();
        let _ = self.tunnel.wait();
    }
}
