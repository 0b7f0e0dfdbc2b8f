//! DNS messages: a client's query, and what it is told.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};

use guard_protocol::dns_limits::{MAX_ALIASES, MAX_TTL, RECORDS_PER_ANSWER};

/// The size of datagram that is offered, which no path fragments.
pub const EDNS_BYTES: u16 = 1232;
const HEADER_BYTES: usize = 12;

/// All that is kept of a client's query, and so all that can leave the machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    /// In lower case, since a client could hide data in the case of letters.
    pub name: Name,
    pub kind: RecordType,
}

/// `name` as rules have it. `None` if a label has a byte that no host name has: with a dot in
/// it, say, a name would read as one that it isn't.
pub fn host_name(name: &Name) -> Option<String> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    let labels = Vec::from_iter(name.iter());
    let plain = !labels.is_empty() && labels.iter().all(|label| label.iter().all(is_plain));
    plain.then(|| String::from_utf8_lossy(&labels.join(&b'.')).to_ascii_lowercase())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub code: ResponseCode,
    /// The CNAME records that lead from the question, then the records at their end.
    pub records: Vec<Record>,
}

impl Answer {
    pub const NO_SUCH_NAME: Self = Self::empty(ResponseCode::NXDomain);
    pub const NO_RECORDS: Self = Self::empty(ResponseCode::NoError);
    pub const FAILURE: Self = Self::empty(ResponseCode::ServFail);

    const fn empty(code: ResponseCode) -> Self {
        Self { code, records: Vec::new() }
    }

    /// The answer for `localhost` and the names below it (RFC 6761).
    pub fn loopback(question: &Question) -> Self {
        let data = match question.kind {
            RecordType::A => RData::A(Ipv4Addr::LOCALHOST.into()),
            RecordType::AAAA => RData::AAAA(Ipv6Addr::LOCALHOST.into()),
            _ => return Self::NO_RECORDS,
        };
        let records = vec![Record::from_rdata(question.name.clone(), MAX_TTL, data)];
        Self { code: ResponseCode::NoError, records }
    }

    /// The answer for a name that has this address and no other.
    pub fn only(question: &Question, address: Ipv4Addr) -> Self {
        const TTL: u32 = 60;
        let record = Record::from_rdata(question.name.clone(), TTL, RData::A(address.into()));
        let records = Vec::from_iter((question.kind == RecordType::A).then_some(record));
        Self { code: ResponseCode::NoError, records }
    }

    /// What a name server's response says about `question`. Records about other names are dropped.
    pub fn from_response(question: &Question, response: &Message) -> Self {
        let about = |name: &Name, kind| {
            let name = name.clone();
            response.answers.iter().filter(move |record| {
                record.dns_class == DNSClass::IN
                    && record.record_type() == kind
                    && record.name == name
            })
        };
        let (mut records, mut name) = (Vec::new(), &question.name);
        while question.kind != RecordType::CNAME
            && let Some(record) = about(name, RecordType::CNAME).next()
            && let RData::CNAME(target) = &record.data
        {
            if records.len() == MAX_ALIASES {
                return Self::FAILURE;
            }
            records.push(record.clone());
            name = &target.0;
        }
        records.extend(about(name, question.kind).take(RECORDS_PER_ANSWER).cloned());
        records.iter_mut().for_each(|record| record.ttl = record.ttl.min(MAX_TTL));
        Self { code: response.response_code, records }
    }

    /// Each address with its TTL. `0.0.0.0`, by which filters say "blocked", is none.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, u32)> {
        let addresses = self.records.iter().filter_map(|record| match &record.data {
            RData::A(address) => Some((IpAddr::V4(address.0), record.ttl)),
            RData::AAAA(address) => Some((address.0.to_canonical(), record.ttl)),
            _ => None,
        });
        addresses.filter(|(address, _)| !address.is_unspecified())
    }

    /// The other names on the way to the addresses.
    pub fn aliases(&self) -> impl Iterator<Item = String> {
        self.records.iter().filter_map(|record| match &record.data {
            RData::CNAME(target) => host_name(&target.0),
            _ => None,
        })
    }
}

/// A client's query that deserves a reply.
pub struct Request {
    id: u16,
    op_code: OpCode,
    recursion_desired: bool,
    /// The size of datagram that the client offered, if it speaks EDNS.
    offer: Option<u16>,
    /// As the client spelled it, or the error that it gets.
    query: Result<Query, ResponseCode>,
}

impl Request {
    /// `None` for a response or a fragment, to which a reply could start a loop.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        if bytes.len() < HEADER_BYTES || bytes[2] & 0x80 != 0 {
            return None;
        }
        let mut request = Self {
            id: u16::from_be_bytes([bytes[0], bytes[1]]),
            op_code: OpCode::Query,
            recursion_desired: bytes[2] & 1 != 0,
            offer: None,
            query: Err(ResponseCode::FormErr),
        };
        let Ok(message) = Message::from_vec(bytes) else { return Some(request) };
        request.op_code = message.op_code;
        request.offer = message.edns.as_ref().map(Edns::max_payload);
        request.query = match &message.queries[..] {
            _ if message.op_code != OpCode::Query => Err(ResponseCode::NotImp),
            [query] if query.query_class == DNSClass::IN => Ok(query.clone()),
            [_] => Err(ResponseCode::Refused),
            _ => Err(ResponseCode::FormErr),
        };
        Some(request)
    }

    pub fn question(&self) -> Result<Question, Answer> {
        let query = self.query.as_ref().map_err(|&code| Answer::empty(code))?;
        Ok(Question { name: query.name.to_lowercase(), kind: query.query_type })
    }

    /// The largest reply that the client takes over UDP.
    pub fn datagram_bytes(&self) -> usize {
        self.offer.unwrap_or(0).max(512).into()
    }

    /// The reply, marked as truncated if it would be longer than `limit`.
    pub fn reply(&self, answer: Answer, limit: usize) -> Option<Vec<u8>> {
        let mut message = Message::new(self.id, MessageType::Response, self.op_code);
        message.metadata.recursion_desired = self.recursion_desired;
        message.metadata.recursion_available = true;
        message.metadata.response_code = answer.code;
        message.answers = answer.records;
        if let Ok(query) = &self.query {
            for record in message.answers.iter_mut().filter(|record| record.name == query.name) {
                record.name = query.name.clone();
            }
            message.add_query(query.clone());
        }
        if self.offer.is_some() {
            message.set_edns(edns());
        }
        // Whole records that fit stay in, since musl before 1.2.4 never tries again over TCP.
        loop {
            match message.to_vec() {
                Ok(bytes) if bytes.len() <= limit => return Some(bytes),
                _ => message.answers.pop()?,
            };
            message.metadata.truncation = true;
        }
    }
}

pub fn edns() -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(EDNS_BYTES);
    edns
}
