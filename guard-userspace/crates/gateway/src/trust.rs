//! The files and the variables by which an agent's tools trust its CA, beside all that they trusted before.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use guard_protocol::gateway::TrustFile;
use rustls::pki_types::CertificateDer;
use rustls_native_certs::{load_certs_from_paths, load_native_certs};

/// Each takes the place of its tool's own list.
const BUNDLES: [&str; 11] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NIX_SSL_CERT_FILE",
    "CONDA_SSL_VERIFY",
    "HEX_CACERTS_PATH",
];
/// Each adds to it, and its tool reads all of the file at every start.
const EXTRAS: [&str; 3] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT", "CODEX_CA_CERTIFICATE"];
const JAVA: &str = "JAVA_TOOL_OPTIONS";
/// With GnuTLS, wget has no variable for certificates.
const WGET: &str = "SYSTEM_WGETRC";

type Certificates = BTreeSet<Vec<u8>>;

fn named_by(variables: &[&str]) -> Certificates {
    let files = BTreeSet::from_iter(variables.iter().filter_map(env::var_os));
    let files = files.iter().map(Path::new).filter(|it| it.is_file());
    files
        .flat_map(|file| load_certs_from_paths(Some(file), None).certs)
        .map(|it| it.to_vec())
        .collect()
}

fn pem(all: &Certificates) -> Vec<u8> {
    let mut text = Vec::new();
    for certificate in all {
        text.extend(b"-----BEGIN CERTIFICATE-----\n");
        BASE64_STANDARD
            .encode(certificate)
            .as_bytes()
            .chunks(64)
            .for_each(|it| text.extend([it, b"\n"].concat()));
        text.extend(b"-----END CERTIFICATE-----\n");
    }
    text
}

/// A JKS of trusted certificates. Java reads its checksum only if it is given a password.
fn java_store(all: &Certificates) -> Vec<u8> {
    let text = |it: &str| [&(it.len() as u16).to_be_bytes(), it.as_bytes()].concat();
    let mut store = [0xfeed_feed, 2, all.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in all.iter().enumerate() {
        let (kind, time, length) =
            (2_u32.to_be_bytes(), [0; 8], (certificate.len() as u32).to_be_bytes());
        store.extend(
            [&kind[..], &text(&number.to_string()), &time, &text("X.509"), &length, certificate]
                .concat(),
        );
    }
    store
}

/// The files for the scope `serial`, in base64, from what this process's environment trusts.
pub fn files(serial: u32, own: CertificateDer<'_>) -> Vec<(TrustFile, String)> {
    let mut extra = named_by(&EXTRAS);
    extra.insert(own.to_vec());
    let mut all = Certificates::from_iter(load_native_certs().certs.iter().map(|it| it.to_vec()));
    all.extend(named_by(&BUNDLES[1..]).into_iter().chain(extra.clone()));
    let mut wget =
        std::fs::read(env::var_os(WGET).unwrap_or("/etc/wgetrc".into())).unwrap_or_default();
    wget.extend(
        format!("\nca_certificate = {}\n", TrustFile::Bundle.path(serial).display()).bytes(),
    );
    let contents = [pem(&all), pem(&extra), java_store(&all), wget];
    TrustFile::ALL.into_iter().zip(contents.map(|it| BASE64_STANDARD.encode(it))).collect()
}

pub fn variables(serial: u32) -> Vec<(String, String)> {
    let path = |file: TrustFile| file.path(serial).display().to_string();
    let java = format!(
        "{} -Djavax.net.ssl.trustStore={} -Djavax.net.ssl.trustStoreType=JKS -Djavax.net.ssl.trustStorePassword=",
        env::var(JAVA).unwrap_or_default(),
        path(TrustFile::Java)
    );
    let bundles = BUNDLES.map(|it| (it, path(TrustFile::Bundle)));
    let extras = EXTRAS.map(|it| (it, path(TrustFile::Extra)));
    let others = [(JAVA, java.trim().to_owned()), (WGET, path(TrustFile::Wget))];
    bundles
        .into_iter()
        .chain(extras)
        .chain(others)
        .map(|(name, value)| (name.into(), value))
        .collect()
}
