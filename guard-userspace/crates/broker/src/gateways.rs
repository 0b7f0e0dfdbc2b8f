//! Each agent's gateway: its sockets, its process, and what the launch gave it.
//!
//! The process starts with the first connection, and after its death with the next one.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use guard_enforcer::roles::Role;
use guard_protocol::config::{Config, ProxyConfig};
use guard_protocol::gateway::{Delivery, Equipment, Hidden, Proxies, TrustFile};
use guard_protocol::paths::{GATEWAYS, TRUST};
use guard_protocol::services::{Assignment, Request};
use guard_protocol::{Encoded, rpc};
use tokio::io::Interest;
use tokio::task::JoinSet;

use crate::child::Child;
use crate::files;
use crate::names::{Sockets, assign};
use crate::readiness::Readiness;
use crate::shares::{Quota, Share, Shares};

const MAX_EQUIPMENT_BYTES: usize = 256 << 10;
const RESTART_PAUSE: Duration = Duration::from_millis(250);

pub struct Gateways {
    /// By the agent's serial: the port, and the task that serves it.
    open: BTreeMap<u32, (u16, JoinSet<()>)>,
    /// By the scope's serial.
    equipment: BTreeMap<u32, (Equipment, Quota)>,
    machine_proxies: Proxies,
    shares: Shares,
}

fn file_of(serial: u32) -> PathBuf {
    Path::new(GATEWAYS).join(format!("{serial}.json"))
}

fn proxies_of(ProxyConfig { url, no_proxy, login_file }: &ProxyConfig) -> anyhow::Result<Proxies> {
    let read =
        |file: &PathBuf| files::read_secret(file).with_context(|| file.display().to_string());
    let mut proxy = url.clone();
    proxy.authorization = login_file.as_ref().map(read).transpose()?.map(Hidden::basic);
    Ok(Proxies { https: Some(proxy.clone()), http: Some(proxy), except: no_proxy.clone() })
}

impl Gateways {
    pub fn new(config: &Config, shares: Shares) -> anyhow::Result<Self> {
        let machine_proxies =
            config.proxy.as_ref().map(proxies_of).transpose()?.unwrap_or_default();
        Ok(Self { open: BTreeMap::new(), equipment: BTreeMap::new(), machine_proxies, shares })
    }

    /// Removes the files of all scopes but those to `keep`. A later one may get the same serial.
    pub fn tidy(keep: impl Fn(u32) -> bool) {
        let all = [GATEWAYS, TRUST].into_iter().flat_map(|it| files::list(it.as_ref())).flatten();
        for path in all.map(|it| PathBuf::from(it.path)) {
            if !path.file_prefix().and_then(|it| it.to_str()?.parse().ok()).is_some_and(&keep) {
                let _ = files::remove(&path);
            }
        }
    }

    /// Takes over what an earlier broker had for a scope.
    pub fn restore(&mut self, serial: u32, uid: u32) -> anyhow::Result<()> {
        let Some(text) = files::if_found(files::read(&file_of(serial)))? else { return Ok(()) };
        let trusted = TrustFile::ALL.iter().flat_map(|it| it.path(serial).metadata());
        let bytes = text.len() + trusted.map(|it| it.len() as usize).sum::<usize>();
        // The parser's error might quote a secret.
        let equipment = serde_json::from_slice(&text).ok().context("its file is damaged")?;
        self.equipment
            .insert(serial, (equipment, self.shares.count(uid, Share::RecordBytes, bytes)));
        Ok(())
    }

    pub fn equip(
        &mut self,
        serial: u32,
        uid: u32,
        Delivery { equipment, files }: Delivery,
    ) -> anyhow::Result<()> {
        let text = serde_json::to_vec(&equipment)?;
        ensure!(
            text.len() <= MAX_EQUIPMENT_BYTES && files.len() <= TrustFile::ALL.len(),
            "the gateway takes {MAX_EQUIPMENT_BYTES} bytes of hosts and credentials"
        );
        let bytes = text.len() + files.iter().map(|it| it.1.len()).sum::<usize>();
        let quota = self.shares.take(uid, Share::RecordBytes, bytes)?;
        // From here on, `forget` removes the files.
        self.equipment.insert(serial, (equipment, quota));
        for (file, content) in files {
            files::replace(&file.path(serial), &BASE64_STANDARD.decode(content)?)?;
        }
        Ok(files::replace(&file_of(serial), &text)?)
    }

    pub fn equipment(&self, serial: u32) -> Option<&Equipment> {
        self.equipment.get(&serial).map(|it| &it.0)
    }

    /// Those of the agent's launch, or else the machine's.
    pub fn proxies(&self, agent: u32) -> &Proxies {
        let own = self.equipment(agent).map(|it| &it.proxies);
        own.filter(|it| it.https.is_some() || it.http.is_some()).unwrap_or(&self.machine_proxies)
    }

    pub fn port(&self, agent: u32) -> Option<u16> {
        self.open.get(&agent).map(|it| it.0)
    }

    /// Makes sure that an agent has its sockets: at the port `earlier`, if that isn't 0 and is free.
    pub fn open<F>(
        &mut self,
        agent: u32,
        earlier: u16,
        answer: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> io::Result<u16>
    where
        F: Future<Output = anyhow::Result<Encoded>> + Send + 'static,
    {
        if let Some(port) = self.port(agent) {
            return Ok(port);
        }
        let (sockets, mut task) = (Sockets::bind(earlier, false)?, JoinSet::new());
        let port = sockets.port;
        task.spawn(async move {
            loop {
                let Err(error) = run(agent, &sockets, &answer).await;
                tracing::error!("restarting the gateway of scope {agent}: {error:#}");
                tokio::time::sleep(RESTART_PAUSE).await;
            }
        });
        self.open.insert(agent, (port, task));
        Ok(port)
    }

    /// Called when a scope has ended. An agent's gateway ends with it.
    pub fn forget(&mut self, serial: u32) {
        self.open.remove(&serial);
        if self.equipment.remove(&serial).is_some() {
            let all = TrustFile::ALL.into_iter().map(|it| it.path(serial)).chain([file_of(serial)]);
            all.for_each(|file| drop(files::remove(&file)));
        }
    }
}

/// One life of a gateway's process.
async fn run<F>(
    agent: u32,
    sockets: &Sockets,
    answer: &impl Fn(Request) -> F,
) -> anyhow::Result<std::convert::Infallible>
where
    F: Future<Output = anyhow::Result<Encoded>> + Send + 'static,
{
    {
        let watch = |index: usize| Readiness::of(&sockets.all[index], Interest::READABLE);
        let (first, last) = (watch(0)?, watch(sockets.all.len() - 1)?);
        tokio::select! { _ = first.readable() => {}, _ = last.readable() => {} }
    }

    let ((calls, theirs), (ours, assignments)) = (UnixStream::pair()?, UnixDatagram::pair()?);
    calls.set_nonblocking(true).and(ours.set_nonblocking(true))?;
    assign(&ours.try_into()?, Assignment::Serve { scope: agent, agent }, &sockets.all).await?;
    let mut child = Child::start(Role::Gateway, (theirs.into(), Some(assignments.into())), None)?;
    rpc::serve(calls.try_into()?, answer).await?;
    anyhow::bail!("it ended with {}", child.end(true).await?)
}
