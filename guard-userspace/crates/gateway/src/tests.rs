//! What the gateway parses by itself. Its work with real clients is tested in guests.

use std::sync::Arc;

use guard_protocol::gateway::{Credentials, Greeting, Hidden};
use proptest::prelude::*;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::greeting::{Start, classify};
use crate::secrets::{self, Scrubber};
use crate::{authority, fuzz, git, graphql, verify};

const ID: &str = "0123456789012345678901234567890123456789";

fn hello(name: &'static str) -> Vec<u8> {
    let builder = ClientConfig::builder_with_provider(verify::provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    (config.alpn_protocols, config.max_fragment_size) = (vec![b"x".into(), b"h2".into()], Some(64));
    let (mut client, mut bytes) =
        (ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap(), Vec::new());
    while client.wants_write() {
        client.write_tls(&mut bytes).unwrap();
    }
    bytes
}

fn push(lines: &[&str]) -> Vec<u8> {
    let packets = lines.iter().map(|it| format!("{:04x}{it}", it.len() + 4));
    (String::from_iter(packets) + "0000PACK").into()
}

fn two_refs() -> Vec<u8> {
    push(&[
        &format!("shallow {ID}"),
        &format!("{ID} {ID} refs/heads/a\0 report-status"),
        &format!("{ID} {ID} refs/tags/b\n"),
    ])
}

#[test]
fn a_server_name_is_found_however_the_hello_is_cut() {
    let (named, h2) = (hello("App.example.test"), vec![b"h2".to_vec()]);
    assert_eq!(
        classify(&named),
        Start::Greeting(Greeting::ServerName("app.example.test".into()), h2.clone())
    );
    assert!((1..named.len()).all(|end| classify(&named[..end]) == Start::Partial { is_tls: true }));
    assert_eq!(
        classify(&hello("192.0.2.1")),
        Start::Greeting(Greeting::NoServerName { offers_http: true }, h2)
    );
    assert_eq!(classify(b"\x16\x03\x01\x00\x04\x01\x00\x00\x00"), Start::Malformed);
}

#[test]
fn a_clients_first_key_share_is_taken() {
    let (authority, _) = authority::create(Vec::new()).unwrap();
    let config = authority::Certificates::default().config(&authority, "a.test").unwrap();
    let mut server = rustls::ServerConnection::new(config.into()).unwrap();
    server.read_tls(&mut &hello("a.test")[..]).unwrap();
    server.process_new_packets().unwrap();
    assert_eq!(server.handshake_kind(), Some(rustls::HandshakeKind::Full));
}

#[test]
fn http_is_told_from_other_protocols() {
    for http in ["GET / HTTP/1.1\r\nHost: a\r\n", "\r\nx /a HTTP/1.0\n", "PRI * HTTP/2.0\r\n"] {
        assert_eq!(classify(http.as_bytes()), Start::Http, "{http}");
    }
    for (text, greeting) in [
        ("CONNECT a:443 HTTP/1.1\r\n", Greeting::ToProxy),
        ("GET http://a/ HTTP/1.1\r\n", Greeting::ToProxy),
        ("SSH-2.0-OpenSSH_10.0 Debian-7\r\n", Greeting::Other),
        ("*1\r\n$4\r\nPING\r\n", Greeting::Other),
        ("\0\0\0\x08\x04\x16/", Greeting::Other),
    ] {
        assert_eq!(classify(text.as_bytes()), Start::Greeting(greeting, Vec::new()), "{text}");
    }
    assert_eq!(classify(b"GET /a"), Start::Partial { is_tls: false });
}

#[test]
fn every_ref_of_a_push_is_found_or_the_push_is_refused() {
    let whole = two_refs();
    assert_eq!(git::commands(&whole).unwrap().unwrap().refs, ["refs/heads/a", "refs/tags/b"]);
    assert!((0..whole.len() - 4).all(|end| git::commands(&whole[..end]) == Ok(None)));
    for name in
        ["HEAD", "refs/heads/../tags/a", "refs//heads/main", "refs/heads/a b", "refs/heads/main\r"]
    {
        assert!(git::commands(&push(&[&format!("{ID} {ID} {name}")])).is_err(), "{name}");
    }
    for odd in [&push(&["push-cert\0 report-status"])[..], b"0001", b"+004", b"\x1f\x8b\x08\x00"] {
        assert!(git::commands(odd).is_err());
    }
}

#[test]
fn only_a_document_without_a_mutation_is_a_query() {
    let of = |query: &str| {
        graphql::mutations(
            serde_json::json!({"query": query, "variables": {}}).to_string().as_bytes(),
        )
    };
    assert_eq!(of("{ viewer { login } }").unwrap(), [""; 0]);
    assert_eq!(of("query { search(query: \"mutation\") { id } }").unwrap(), [""; 0]);
    assert_eq!(
        of("query A { a } mutation B { x: deleteRef { id } star }").unwrap(),
        ["deleteRef", "star"]
    );
    for unclear in [
        "mutation { ...f }",
        "#\rmutation { a }",
        "mutation {",
        &format!("mutation {}", "{a".repeat(999)),
    ] {
        assert_eq!(of(unclear), None, "{unclear}");
    }
    for body in [
        r#"{"query":"{a}","query":"mutation{a}"}"#,
        r#"{"query":"{a}","Query":"mutation{a}"}"#,
        r#"["{a}",null,null]"#,
    ] {
        assert_eq!(graphql::mutations(body.as_bytes()), None, "{body}");
    }
    assert_eq!(graphql::mutations(br#"{"query":"\u006dutation{a}"}"#).unwrap(), ["a"]);
}

#[test]
fn a_placeholder_is_found_inside_basic_and_hides_no_other_credential() {
    let find = |uri: &str, name: &str, value: &str| {
        let head = http::Request::get(uri).header(name, value).body(()).unwrap().into_parts().0;
        let (found, has_other) = secrets::find(&head, &["holder".into()]);
        (!found.is_empty(), has_other)
    };
    assert_eq!(find("/", "authorization", "Bearer holder"), (true, false));
    assert_eq!(find("/", "authorization", &Hidden::basic("me:holder").0), (true, false));
    assert_eq!(find("/?page_token=1", "accept", "*/*"), (false, false));
    assert_eq!(find("/", "x-api-key", "mine"), (false, true));
    assert_eq!(find("/", "authorization", "Bearer mine holder"), (true, true));
    assert_eq!(find("/?a=1&access%5Ftoken=mine", "x-note", "holder"), (true, true));

    let mut headers = http::HeaderMap::new();
    headers.insert("authorization", Hidden::basic("me:holder").0.parse().unwrap());
    headers.insert("x-other", "withheld".parse().unwrap());
    let swaps = vec![("holder".into(), Some(Hidden("hunter22".into()))), ("withheld".into(), None)];
    secrets::apply(&mut headers, Credentials { swaps, ..Credentials::default() }).unwrap();
    assert_eq!(headers["authorization"], Hidden::basic("me:hunter22").0);
    assert!(!headers.contains_key("x-other"));
}

proptest! {
    #![proptest_config(fuzz::config())]

    #[test]
    fn fuzz_a_damaged_hello_names_a_valid_host_or_none(bytes in fuzz::damaged(hello("app.example.test"))) {
        if let Start::Greeting(Greeting::ServerName(name), _) = classify(&bytes) {
            prop_assert_eq!(guard_policy::url_host(&name), Some(name));
        }
    }

    #[test]
    fn fuzz_a_damaged_push_is_refused_or_has_only_plain_refs(bytes in fuzz::damaged(two_refs())) {
        for name in git::commands(&bytes).into_iter().flatten().flat_map(|it| it.refs) {
            prop_assert!(name.starts_with("refs/") && !name.contains([' ', '\0', '\n']));
        }
    }

    #[test]
    fn fuzz_a_reply_keeps_its_length_and_loses_the_secret_however_it_is_cut(
        parts in prop::collection::vec(prop::sample::select(&["sksk-secret", "sk", "s", "k-sec", " "][..]), 0..9),
        size in 1..20_usize,
    ) {
        let (text, mut scrubber) = (parts.concat(), Scrubber::default());
        scrubber.add("sksk-secret", "___________");
        let mut passed = Vec::from_iter(text.as_bytes().chunks(size).flat_map(|it| scrubber.pass(it, false)));
        passed.extend(scrubber.pass(&[], true));
        let (passed, whole) = (String::from_utf8(passed)?, text.replace("sksk-secret", "___________"));
        prop_assert!(!passed.contains("ret") && passed.len() == text.len(), "{passed}");
        prop_assert!(passed.bytes().zip(whole.bytes()).all(|(a, b)| a == b || b == b'_'));
    }
}
