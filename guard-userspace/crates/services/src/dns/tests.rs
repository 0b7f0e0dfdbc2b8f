use hickory_proto::op::{Message, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::resolv_conf::ResolvConf;
use super::upstream::Upstream;
use crate::dns::wire::{Answer, Question, Request, host_name};
use guard_protocol::dns_limits::MAX_TTL;

pub fn name(text: &str) -> Name {
    Name::from_ascii(format!("{text}.")).unwrap()
}

pub fn query(text: &str, kind: RecordType) -> Message {
    let mut query = Message::query();
    query.add_query(Query::query(name(text), kind));
    query
}

/// An A or AAAA record, or a CNAME if `data` is no address.
pub fn record(owner: &str, data: &str) -> Record {
    let data = match data.parse() {
        Ok(std::net::IpAddr::V4(address)) => RData::A(address.into()),
        Ok(std::net::IpAddr::V6(address)) => RData::AAAA(address.into()),
        Err(_) => RData::CNAME(CNAME(name(data))),
    };
    Record::from_rdata(name(owner), 86_400, data)
}

fn answer(records: &[(&str, &str)]) -> Answer {
    let mut response = Message::response(1, OpCode::Query);
    response.add_answers(records.iter().map(|(owner, data)| record(owner, data)));
    Answer::from_response(&Question { name: name("a.test"), kind: RecordType::A }, &response)
}

#[test]
fn only_addresses_at_the_end_of_the_chain_count() {
    let answer = answer(&[
        ("c.test", "192.0.2.3"),
        ("c.test", "0.0.0.0"),
        ("stray.test", "192.0.2.9"),
        ("B.test", "c.test"),
        ("a.test", "b.test"),
    ]);
    assert_eq!(Vec::from_iter(answer.addresses()), [(ip("192.0.2.3"), MAX_TTL)]);
    assert_eq!(Vec::from_iter(answer.aliases()), ["b.test", "c.test"]);
}

#[test]
fn a_loop_of_aliases_fails() {
    assert_eq!(answer(&[("a.test", "b.test"), ("b.test", "a.test")]), Answer::FAILURE);
}

#[test]
fn a_label_with_a_dot_is_no_host_name() {
    let disguised = Name::from_labels([&b"secret.example"[..], b"com"]).unwrap();
    assert_eq!(host_name(&disguised), None);
    assert_eq!(host_name(&name("_Srv.Example.COM")).unwrap(), "_srv.example.com");
}

#[test]
fn what_is_not_a_plain_query_gets_an_error_or_nothing() {
    let code = |change: fn(&mut Message)| {
        let mut message = query("a.test", RecordType::A);
        change(&mut message);
        Some(Request::parse(&message.to_vec().unwrap())?.question().unwrap_err().code)
    };
    assert_eq!(code(|m| m.queries.clear()), Some(ResponseCode::FormErr));
    assert_eq!(code(|m| m.queries.push(m.queries[0].clone())), Some(ResponseCode::FormErr));
    assert_eq!(code(|m| m.queries[0].query_class = DNSClass::CH), Some(ResponseCode::Refused));
    assert_eq!(code(|m| m.metadata.op_code = OpCode::Notify), Some(ResponseCode::NotImp));
    assert_eq!(code(|m| *m = m.clone().into_response()), None);
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 5000, ..Config::default()
    })]

    #[test]
    fn a_damaged_query_gets_a_well_formed_reply_or_none(
        edits in prop::collection::vec((0..64_usize, any::<u8>()), 1..4),
        length in 0..64_usize,
    ) {
        let mut message = query("www.example.test", RecordType::A);
        message.set_edns(crate::dns::wire::edns());
        let mut bytes = message.to_vec().unwrap();
        for (at, byte) in edits {
            let at = at % bytes.len();
            bytes[at] = byte;
        }
        bytes.truncate(length);
        if let Some(request) = Request::parse(&bytes) {
            let answer = request.question().map_or_else(|error| error, |q| Answer::loopback(&q));
            let reply = Message::from_vec(&request.reply(answer, 512).unwrap()).unwrap();
            prop_assert_eq!(&reply.id.to_be_bytes()[..], &bytes[..2]);
        }
    }
}

fn ip(text: &str) -> std::net::IpAddr {
    text.parse().unwrap()
}

#[test]
fn a_sloppy_resolv_conf_still_gives_servers() {
    let text = b"nonsense\nnameserver 192.0.2.1 # a\r\nnameserver fe80::1%lo\nsearch A.Test.\noptions timeout:0";
    let conf = ResolvConf::parse(text, 53);
    assert_eq!(conf.servers, ["192.0.2.1:53".parse().unwrap(), "[fe80::1%1]:53".parse().unwrap()]);
    assert_eq!((conf.search, conf.timeout.as_secs()), (vec!["a.test".to_owned()], 1));
    assert!(ResolvConf::parse(b"", 53).servers[0].ip().is_loopback());
}

#[test]
fn only_a_fresh_question_goes_upstream_and_only_its_own_response_counts() {
    let server = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    server.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
    let text = b"nameserver 127.0.0.1\noptions timeout:30";
    let conf = ResolvConf::parse(text, server.local_addr().unwrap().port());
    let script = std::thread::spawn(move || {
        let mut buffer = [0; 512];
        let (length, client) = server.recv_from(&mut buffer).unwrap();
        let asked = Message::from_vec(&buffer[..length]).unwrap();
        let respond = |id: u16, name: &str, address: &str| {
            let mut response = query(name, RecordType::A).into_response();
            response.metadata.id = id;
            response.add_answer(record("a.test", address));
            server.send_to(&response.to_vec().unwrap(), client).unwrap();
        };
        server.send_to(b"garbage", client).unwrap();
        respond(!asked.id, "a.test", "192.0.2.6");
        respond(asked.id, "b.test", "192.0.2.6");
        respond(asked.id, "a.test", "192.0.2.1");
        asked
    });
    let mut padded = query("A.tEst", RecordType::A);
    padded.add_additional(record("secret.test", "192.0.2.7"));
    let request = Request::parse(&padded.to_vec().unwrap()).unwrap();
    let (upstream, question) = (Upstream::default(), request.question().unwrap());
    let answer = tokio::runtime::Runtime::new().unwrap().block_on(upstream.ask(&conf, &question));
    assert_eq!(Vec::from_iter(answer.addresses()), [(ip("192.0.2.1"), MAX_TTL)]);
    let asked = script.join().unwrap();
    assert_eq!((&*asked.queries[0].name.to_ascii(), asked.additionals.len()), ("a.test.", 0));
}
