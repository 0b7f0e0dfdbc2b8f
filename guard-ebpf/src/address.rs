//! Judges the peer of a connect or a send.

use guard_common::maps::{Admission, AdmissionKey, Endpoint};
use guard_common::report::{Reason, flag};
use guard_common::table::{State, Table, tag};
use guard_common::verdict::{Op, Right};

use crate::case::{Case, Outcome, manner, right};
use crate::dns;
use crate::feed::Feed;
use crate::kernel::{Dentry, IPPROTO_TCP, IPPROTO_UDP, Sock, global, now, offset, read};
use crate::listeners;
use crate::maps::{ADMISSIONS, BoundTable, RESERVED_PORTS, lookup};
use crate::place::Place;
use crate::scope::{Standing, Subject};
use crate::walk::walk;

const CONNECT: u32 = right(Right::Connect);

/// The place of the key that is `tag` followed by the case's text.
#[inline(always)]
fn place_of_text(case: &Case, tag: u8) -> Place {
    let state = BoundTable::of(case.binding).and_then(|table| {
        let start = table.step(State::ROOT, tag)?;
        Feed::bytes(case.binding, start, case.text, case.text_length.into()).run()
    });
    state.map_or(Place::lost(Reason::Internal), Place::at)
}

/// A connect or a send to an address. Its steps are functions of their own, since the verifier
/// allows a whole chain of calls only 512 bytes of stack.
#[repr(C)]
pub struct Dial {
    case: Case,
    sock: Sock,
    endpoint: Endpoint,
    zero: u32,
}

/// What host name rules say about `endpoint`.
#[inline(always)]
fn admission(subject: Subject, endpoint: Endpoint) -> Option<Admission> {
    let (scope, port, time) = (subject.fixed().serial, u16::from_be(endpoint.port), now());
    for bits in AdmissionKey::BITS {
        let key = AdmissionKey::new(scope, endpoint.address, port, bits);
        if let Some(entry) = lookup(&ADMISSIONS, &key) {
            return (time < entry.expires).then_some(entry);
        }
    }
    None
}

impl Dial {
    #[inline(always)]
    pub fn new(subject: Subject, sock: Sock, endpoint: Endpoint) -> Self {
        let case = Case::new(subject, subject.binding(), Op::Connect, Reason::Internal);
        Self { case, sock, endpoint, zero: 0 }
    }

    #[inline(always)]
    pub fn judge(&mut self) -> Outcome {
        if weigh(self) == 0 {
            return Outcome::ALLOW;
        }
        if self.case.reason == Reason::Policy as u8 {
            settle_by_self(self);
            settle_by_name(self);
        }
        self.case.decide()
    }

    /// The kernel takes an address of zeros for the socket's own, or else for loopback.
    #[inline(always)]
    fn resolve_unspecified(&mut self) -> Option<()> {
        let local = self.sock.local()?;
        let own = self.endpoint.is_v4() && local.is_v4() && !local.is_unspecified();
        if local.is_v4() {
            self.endpoint = Endpoint::v4(0, self.endpoint.port);
        }
        self.endpoint.address[3] =
            if own { local.address[3] } else { self.endpoint.loopback_word() };
        Some(())
    }

    /// Takes the ruling from the table. Returns whether anything may object.
    #[inline(always)]
    fn weigh(&mut self) -> Option<bool> {
        let (protocol, port) = (self.sock.protocol()?, self.endpoint.port);
        let by_name = Subject::at(self.case.slot)?.dns_port() != 0;
        if by_name && port == dns::PORT && matches!(protocol, IPPROTO_TCP | IPPROTO_UDP) {
            // The cgroup programs send it to the controller instead.
            return Some(false);
        }
        if self.endpoint.is_unspecified() {
            self.resolve_unspecified()?;
        }
        let case = &mut self.case;
        case.text = &raw const self.endpoint as u64;
        case.text_length = Endpoint::KEY_BYTES as u8;
        case.flags = flag::ADDRESS;
        if self.endpoint.is_loopback()
            && lookup(&RESERVED_PORTS, &u16::from_be(port).into()).is_some()
        {
            (case.op, case.reason) = (Op::Floor as u8, Reason::ReservedPort as u8);
            return Some(true);
        }
        let place = place_of_text(case, tag::ADDRESS);
        if place.is_clear(CONNECT) && !by_name {
            return Some(false);
        }
        // Resolvers connect a UDP socket to port 0 or 65535 only to sort addresses by route.
        if protocol == IPPROTO_UDP && matches!(port, 0 | u16::MAX) {
            case.manner |= manner::QUIET;
        }
        case.consult(place, CONNECT);
        Some(true)
    }
}

global! {
    guard_weigh_dial as fn weigh(dial: &mut Dial) -> u32, or 1, {
        u32::from(dial.weigh() != Some(false))
    }
}

global! {
    guard_settle_by_self as fn settle_by_self(dial: &mut Dial) -> u32, or 0, {
        let ruling = dial.case.ruling;
        if dial.endpoint.is_loopback()
            && ruling.settles & ruling.soft != 0
            && let Some(subject) = Subject::at(dial.case.slot)
            && listeners::is_own(subject, dial.sock, dial.endpoint) == Some(true)
        {
            dial.case.ruling = ruling.settled_by(ruling.settles);
        }
        0
    }
}

global! {
    guard_settle_by_name as fn settle_by_name(dial: &mut Dial) -> u32, or 0, {
        if let Some(subject) = Subject::at(dial.case.slot).filter(|it| it.dns_port() != 0)
            && let Some(admission) = admission(subject, dial.endpoint)
        {
            let ruling = &mut dial.case.ruling;
            *ruling = ruling.settled_by(admission.allow);
            ruling.ask = ruling.ask & !admission.approved | admission.ask;
            ruling.deny |= admission.deny;
        }
        0
    }
}

/// The place of a Unix socket's name. The peer's own dentry is judged, not the path that was typed.
#[inline(always)]
fn place_of_peer(case: &mut Case, peer: Sock, address: u64) -> Option<Place> {
    const NAME_START: u32 = 3; // After the family and the leading NUL.
    case.file = Dentry(read(peer.0 + offset!(unix_dentry))?);
    if case.file != Dentry::NONE {
        return Some(walk(case.binding, case.file, false));
    }
    let length = read::<u32>(address + offset!(unix_address_length))?;
    case.text = address + offset!(unix_address_name) + u64::from(NAME_START);
    case.text_length = length.saturating_sub(NAME_START) as u8;
    case.flags = flag::ABSTRACT;
    Some(place_of_text(case, tag::ABSTRACT))
}

global! {
    /// Sets the case's place. On entry `text` is the peer's `struct sock`.
    guard_locate_peer as fn locate_peer(case: &mut Case) -> u32, or 0, {
        let peer = Sock(case.text);
        let place = read(peer.0 + offset!(unix_address))
            .and_then(|address| place_of_peer(case, peer, address));
        case.place = place.unwrap_or(Place::lost(Reason::Internal));
        0
    }
}

#[inline(always)]
pub fn judge_unix(subject: Subject, peer: Sock) -> Option<Outcome> {
    // A socket without a name is the other end of a pair.
    if read::<u64>(peer.0 + offset!(unix_address))? == 0 {
        return Some(Outcome::ALLOW);
    }
    let owner = Standing::of_socket(peer).guarded();
    if owner.is_some_and(|owner| subject.contains(owner)) {
        return Some(Outcome::ALLOW);
    }
    let same_agent = owner.is_some_and(|owner| owner.agent() == subject.agent());
    let mut case = Case::new(subject, subject.binding(), Op::Connect, Reason::Internal);
    case.text = peer.0;
    locate_peer(&mut case);
    case.consult(case.place, CONNECT);
    if same_agent {
        case.ruling = case.ruling.settled_by(case.ruling.settles);
    }
    Some(case.decide())
}
