//! Where a connection goes, by the name that its client gives.

use guard_common::verdict::{Op, Verdict};
use guard_policy::{Origin, Target};
use guard_protocol::gateway::{Greeting, Mode, Passage, WEB_PORTS};

use super::{Case, equipment, names};

impl Case<'_> {
    pub(super) fn open(&mut self, greeting: Greeting) -> Result<Passage, String> {
        match greeting {
            Greeting::Host(name) => self.by_name(&name, false),
            Greeting::ServerName(name) => self.by_name(&name, true),
            other => self.by_address(&other),
        }
    }

    pub(super) fn addresses(&self, name: &str) -> Vec<std::net::IpAddr> {
        let names = self.state.names.get();
        names.map(|it| it.addresses(self.client.scope, name, &self.visit)).unwrap_or_default()
    }

    fn by_name(&mut self, name: &str, is_secure: bool) -> Result<Passage, String> {
        let (peer, actor) = (self.visit.peer, self.actor());
        let (host, text) = (
            Target::Host { name: name.into(), port: peer.port() },
            format!("{name}:{}", peer.port()),
        );
        let mut addresses = self.addresses(name);
        if let Some(objection) = self.objection(name, (Op::Connect, &host, &text), false) {
            let is_refused = objection.verdict != Verdict::WouldDeny;
            let event = names::report(self.state, actor, Op::Connect, None, objection);
            if is_refused {
                return Err(event.describe());
            }
            addresses = vec![peer.ip()];
        }
        // At another name's address, it could stand in for a host whose requests are judged.
        if addresses.is_empty() {
            return Err(self.refuse(
                None,
                format!("the client asked there for {name}, which it hasn't looked up"),
            ));
        }
        let route = self.visit.route(name, (true, is_secure), addresses);
        let mode =
            if self.visit.is_inspected(name) { self.inspect(&route.origin)? } else { Mode::Pass };
        Ok(Passage { route, mode })
    }

    fn inspect(&mut self, origin: &Origin) -> Result<Mode, String> {
        let authorities = equipment::authorities(self.state, self.client.scope);
        let authority = authorities
            .rev()
            .find(|it| it.sites.iter().any(|site| site.ports_of(&origin.host).is_some()));
        let authority = authority.filter(|_| origin.is_secure).cloned();
        if origin.is_secure && authority.is_none() {
            let why = "the agent was started before this host had rules for its requests, so its tools wouldn't trust the gateway: start it again";
            return Err(self.refuse(None, why.into()));
        }
        let secrets = equipment::secrets(self.state, self.client.scope);
        Ok(Mode::Inspect {
            authority,
            placeholders: secrets.map(|it| it.1.placeholder.clone()).collect(),
        })
    }

    /// For a client that gives no name.
    fn by_address(&mut self, greeting: &Greeting) -> Result<Passage, String> {
        let (port, names) = (self.visit.peer.port(), &self.visit.names);
        let is_web = WEB_PORTS.contains(&port);
        let is_proxy = || {
            let proxies = self.state.scopes.discovery_of(self.agent).map(|it| it.proxies.clone());
            let is_named = |peer: &str| names.iter().any(|name| peer == format!("{name}:{port}"));
            proxies.unwrap_or_default().iter().any(|(_, peer)| is_named(peer))
        };
        let mode = match greeting {
            _ if names.is_empty() => Err("its name must be looked up again"),
            _ if names.iter().any(|it| self.visit.is_inspected(it)) => {
                Err("this host's requests are judged, so it takes only HTTP, and TLS with its name")
            }
            _ if names.iter().any(|it| self.visit.is_kept(it)) => {
                Err("a private host has this address, so the client must give a name")
            }
            _ if is_proxy() => Ok(Mode::Pass),
            Greeting::ToProxy => Err(
                "a proxy would void the rules about hosts: name it in https_proxy at the launch, and in no tool's settings",
            ),
            Greeting::NoServerName { offers_http } if is_web || *offers_http => {
                Err("the client gave no TLS server name, so only a rule by address can allow it")
            }
            _ => Ok(if is_web { Mode::PassIfGreeted } else { Mode::Pass }),
        };
        match mode {
            Ok(mode) => {
                let route = self.visit.route(&names[0], (false, true), self.addresses(&names[0]));
                Ok(Passage { route, mode })
            }
            // It may yet give a name.
            Err(why) if *greeting == Greeting::Silence => Err(why.into()),
            Err(why) => Err(self.refuse(None, why.into())),
        }
    }
}
