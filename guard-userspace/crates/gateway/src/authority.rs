//! A run's CA. It can vouch only for the hosts that the run decrypts.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use guard_policy::{Site, fixed_addresses};
use guard_protocol::gateway::{Authority, Hidden};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints, SanType,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Hosts' certificates that are kept.
const MAX_KEPT: usize = 256;

/// rcgen would choose P-384, which makes a handshake many times slower.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn params(name: &str, days: u32) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), std::time::SystemTime::now());
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + days * DAY).into());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

/// A kind of name that has no permitted subtree would be free, so each gets one that means nothing.
fn constraints(sites: &[Site]) -> NameConstraints {
    let addresses = sites.iter().flat_map(|it| fixed_addresses(it.name()));
    let addresses = addresses.chain([Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]);
    let subnet = |it: std::net::IpAddr| {
        CidrSubnet::from_addr_prefix(it, if it.is_ipv4() { 32 } else { 128 })
    };
    let names = sites.iter().map(Site::name).filter(|it| fixed_addresses(it).len() != 1);
    let names = std::collections::BTreeSet::from_iter(names.chain(["invalid"]));
    let names = names.into_iter().map(|it| GeneralSubtree::DnsName(it.into()));
    let permitted_subtrees =
        names.chain(addresses.map(subnet).map(GeneralSubtree::IpAddress)).collect();
    NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() }
}

/// Makes a CA, and its certificate.
pub fn create(sites: Vec<Site>) -> anyhow::Result<(Authority, CertificateDer<'static>)> {
    let key = new_key()?;
    // Tools find an issuer by its name, so a subagent's must differ from its parent's.
    let name =
        format!("agent-guard {}", hex::encode(&guard_policy::digest(&key.public_key_raw())[..8]));
    let mut params = params(&name, 3650);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.name_constraints = Some(constraints(&sites));
    let certificate = params.self_signed(&key)?.into();
    Ok((
        Authority { sites, name, key: Hidden(BASE64_STANDARD.encode(key.serialize_der())) },
        certificate,
    ))
}

fn issue(authority: &Authority, host: &str) -> anyhow::Result<ServerConfig> {
    let issuers_key = KeyPair::try_from(BASE64_STANDARD.decode(&authority.key.0)?)?;
    let (issuer, key) = (Issuer::new(params(&authority.name, 0), issuers_key), new_key()?);
    // OpenSSL would hold a common name that looks like a host's against the constraints.
    let (mut params, addresses) = (params("agent-guard gateway", 390), fixed_addresses(host));
    if addresses.len() != 1 {
        params.subject_alt_names.push(SanType::DnsName(host.try_into()?));
    }
    params.subject_alt_names.extend(addresses.into_iter().map(SanType::IpAddress));
    (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let chain = vec![params.signed_by(&key, &issuer)?.into()];
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let mut provider = crate::verify::provider();
    // As a server, rustls has every client that knows P-384 start again with that.
    provider.kx_groups.retain(|it| it.name() != rustls::NamedGroup::secp384r1);
    Ok(ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key.into())?)
}

/// By the CA's name and the host.
#[derive(Default)]
pub(crate) struct Certificates(Mutex<HashMap<(String, String), ServerConfig>>);

impl Certificates {
    pub fn config(&self, authority: &Authority, host: &str) -> anyhow::Result<ServerConfig> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.len() >= MAX_KEPT {
            kept.clear();
        }
        let key = (authority.name.clone(), host.to_owned());
        let config = kept.get(&key).cloned().map_or_else(|| issue(authority, host), Ok)?;
        kept.entry(key).or_insert_with(|| config.clone());
        Ok(config)
    }
}
