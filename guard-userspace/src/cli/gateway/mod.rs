//! Gives a new agent's gateway what only the person has, and works out the variables that the agent gets instead.

pub mod github;
mod logins;
mod secrets;

use std::collections::BTreeMap;
use std::env;

use guard_gateway::{authority, trust};
use guard_policy::text::{printable, warn};
use guard_policy::{Context, Discovery, Site};
use guard_protocol::gateway::{Delivery, Equipment, Needs, Proxies, Proxy, Secret};
use guard_protocol::{Client, ask, calls};
use guard_sys::users::User;

/// Those without a value are taken away.
pub type Variables = BTreeMap<String, Option<String>>;

const PROXIES: [&str; 3] = ["https_proxy", "http_proxy", "all_proxy"];

/// A variable that tools read in either case.
fn spellings(name: &str) -> [String; 2] {
    [name.to_owned(), name.to_uppercase()]
}

fn value_of(name: &str) -> Option<String> {
    spellings(name).into_iter().flat_map(env::var).find(|it| !it.trim().is_empty())
}

/// Those that the environment names. The agent goes without their variables.
fn proxies(variables: &mut Variables) -> Proxies {
    let mut parse = |name: &str| {
        let url = value_of(name)?;
        variables.extend(spellings(name).map(|it| (it, None)));
        Proxy::parse(&url)
            .inspect_err(|error| warn(&format!("the agent goes without {name}: {error}")))
            .ok()
    };
    let [https, http, all] = PROXIES.map(&mut parse);
    let except = value_of("no_proxy").unwrap_or_default();
    let except = except.split([',', ' ']).filter(|it| !it.is_empty()).map(Into::into).collect();
    Proxies { https: https.or(all.clone()), http: http.or(all), except }
}

/// Has git send the placeholder where the gateway has the secret, and use HTTPS there if SSH is closed.
fn git_settings(needs: &Needs, secrets: &[Secret]) -> Option<String> {
    let mut settings = Vec::from_iter(env::var("GIT_CONFIG_PARAMETERS"));
    let count = settings.len();
    for Secret { variable, placeholder, .. } in secrets {
        let credentials =
            needs.credentials.iter().filter(|it| it.variable == *variable && !it.is_private);
        for site in credentials.flat_map(|it| &it.sites) {
            let (url, host) = (site.url(), site.name());
            let helper =
                format!("!f() {{ echo username=x-access-token; echo password={placeholder}; }}; f");
            settings.extend(["", &helper].map(|it| format!("'credential.{url}.helper={it}'")));
            if !site.is_wildcard() && !needs.reached.contains(&format!("{host}:22")) {
                settings.extend(
                    [format!("git@{host}:"), format!("ssh://git@{host}/")]
                        .map(|it| format!("'url.{url}/.insteadOf={it}'")),
                );
            }
        }
    }
    (settings.len() > count).then(|| settings.join(" "))
}

/// Adds a CA for these sites, if there are any.
fn delivery(
    serial: u32,
    mut sites: Vec<Site>,
    mut equipment: Equipment,
) -> anyhow::Result<Delivery> {
    sites.sort_by_cached_key(ToString::to_string);
    sites.dedup();
    let mut files = Vec::new();
    if !sites.is_empty() {
        let (authority, certificate) = authority::create(sites)?;
        (equipment.authority, files) = (Some(authority), trust::files(serial, certificate));
    }
    Ok(Delivery { equipment, files })
}

fn trusting(serial: u32) -> impl Iterator<Item = (String, Option<String>)> {
    trust::variables(serial).into_iter().map(|(name, value)| (name, Some(value)))
}

/// A launch that may need the gateway.
pub struct Outfitter<'a> {
    pub user: Option<&'a User>,
    pub context: &'a Context,
    pub discovery: &'a Discovery,
    /// Whether the agent will get the variables. If not, it keeps what it has, and only its rules need a CA.
    pub starts: bool,
}

impl Outfitter<'_> {
    /// For the agent `serial`, whose command hasn't started.
    pub fn equip(&self, serial: u32) -> anyhow::Result<Variables> {
        let (variables, delivery) = self.gather(|peers| ask(calls::GetNeeds { serial, peers }))?;
        delivery.map(|delivery| ask(calls::Equip { serial, delivery })).transpose()?;
        Ok(variables)
    }

    /// What the agent and its gateway are to get. `needs` is given the peers whose verdicts matter.
    pub fn gather(
        &self,
        needs: impl FnOnce(Vec<String>) -> anyhow::Result<Needs>,
    ) -> anyhow::Result<(Variables, Option<Delivery>)> {
        let mut logins = if self.starts { logins::find(self)? } else { Vec::new() };
        let peers = self.discovery.proxies.iter().map(|it| it.1.clone());
        let peers = peers.chain(logins.iter().map(|it| it.0.clone())).collect();
        let (mut needs, mut variables) = (needs(peers)?, Variables::new());
        // A policy that allows the proxy itself has the agent go round the gateway. One that allows any host loses nothing by it.
        let is_direct = self.discovery.proxies.iter().any(|it| needs.reached.contains(&it.1))
            && !(needs.has_gateway && needs.is_open);
        let is_served = self.starts && !is_direct;
        needs.credentials.retain(|it| is_served || !it.is_private);
        logins.retain(|(peer, _)| needs.has_gateway && needs.reached.contains(peer));
        let equipment = Equipment {
            proxies: if is_served { proxies(&mut variables) } else { Proxies::default() },
            logins: logins.into_iter().map(|it| it.1).collect(),
            secrets: secrets::fetch(self, &needs.credentials, &mut variables),
            authority: None,
        };
        variables.extend(
            git_settings(&needs, &equipment.secrets)
                .map(|it| ("GIT_CONFIG_PARAMETERS".into(), Some(it))),
        );
        let has_value =
            |variable: &String| equipment.secrets.iter().any(|it| it.variable == *variable);
        let with_secrets = needs
            .credentials
            .into_iter()
            .filter(|it| has_value(&it.variable))
            .flat_map(|it| it.sites);
        let with_logins = equipment.logins.iter().map(|it| it.site.clone());
        let sites = needs.sites.into_iter().chain(with_secrets).chain(with_logins).collect();
        let delivery = delivery(needs.serial, sites, equipment)?;
        if delivery.equipment.authority.is_some() {
            variables.extend(trusting(needs.serial));
        }
        Ok((variables, Some(delivery).filter(|it| it.equipment != Equipment::default())))
    }
}

/// For the subagent that the caller has entered, if its rules are about hosts that its parent's aren't.
pub fn equip_subagent(client: &mut Client) -> anyhow::Result<Variables> {
    let Needs { serial, sites, is_equipped, .. } = client.call(calls::GetOwnNeeds {})?;
    if !is_equipped {
        if sites.is_empty() {
            return Ok(Variables::new());
        }
        client
            .call(calls::EquipOwn { delivery: delivery(serial, sites, Equipment::default())? })?;
    }
    Ok(trusting(serial).collect())
}

fn tell(text: &str) {
    warn(&printable(text));
}
