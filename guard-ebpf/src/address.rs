//! Judges the peer of a connect or a send.

use guard_common::maps::{Admission, AdmissionKey, Endpoint};
use guard_common::report::{Reason, flag};
use guard_common::table::{State, Table, tag};
use guard_common::verdict::{Op, Right};

use crate::case::{Case, Outcome, right};
use crate::dns;
use crate::feed::Feed;
use crate::kernel::{Dentry, global, now, offset, read};
use crate::listeners::{self, IPPROTO_TCP, IPPROTO_UDP, Sock};
use crate::maps::{ADMISSIONS, BoundTable, RESERVED_PORTS, lookup};
use crate::scope::Subject;
use crate::walk::{Landmark, Place, Walk};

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

#[repr(C)]
pub struct Dial {
    pub sock: Sock,
    pub endpoint: Endpoint,
    pub slot: u32,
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

#[inline(always)]
fn dial(dial: &mut Dial) -> Option<Outcome> {
    let subject = Subject::at(dial.slot)?;
    let protocol = dial.sock.protocol()?;
    let by_name = subject.dns_port() != 0;
    if by_name && dial.endpoint.port == dns::PORT && matches!(protocol, IPPROTO_TCP | IPPROTO_UDP) {
        // The cgroup programs send it to the controller instead.
        return Some(Outcome::ALLOW);
    }
    let mut case = Case::new(subject, subject.binding(), Op::Connect, Reason::ReservedPort);
    if dial.endpoint.is_unspecified() {
        // The kernel takes this for the socket's own address, or else for loopback.
        let local = dial.sock.local()?;
        let own = dial.endpoint.is_v4() && local.is_v4() && !local.is_unspecified();
        if !dial.endpoint.is_v4() && local.is_v4() {
            dial.endpoint = Endpoint::v4(0, dial.endpoint.port);
        }
        dial.endpoint.address[3] =
            if own { local.address[3] } else { dial.endpoint.loopback_word() };
    }
    case.text = &raw const dial.endpoint as u64;
    case.text_length = Endpoint::KEY_BYTES as u8;
    case.flags = flag::ADDRESS;

    let loopback = dial.endpoint.is_loopback();
    if loopback && lookup(&RESERVED_PORTS, &u16::from_be(dial.endpoint.port).into()).is_some() {
        case.op = Op::Floor as u8;
        return Some(case.decide());
    }
    let place = place_of_text(&case, tag::ADDRESS);
    if place.is_clear(CONNECT) && !by_name {
        return Some(Outcome::ALLOW);
    }
    case.consult(place, CONNECT);
    if loopback
        && case.ruling.settles & case.ruling.soft != 0
        && listeners::is_own(subject, dial.sock, dial.endpoint) == Some(true)
    {
        case.ruling = case.ruling.settled_by(case.ruling.settles);
    }
    if by_name && let Some(admission) = admission(subject, dial.endpoint) {
        case.ruling = case.ruling.settled_by(admission.allow);
        case.ruling.ask = case.ruling.ask & !admission.approved | admission.ask;
        case.ruling.deny |= admission.deny;
    }
    // Resolvers connect a UDP socket to port 0 or 65535 only to sort addresses by route.
    let sorting = protocol == IPPROTO_UDP && matches!(dial.endpoint.port, 0 | u16::MAX);
    Some(case.quiet_if(sorting).decide())
}

global! {
    /// Returns an [`Outcome`].
    guard_dial as pub fn judge_dial(state: &mut Dial) -> i64, or Outcome::EACCES.0, {
        dial(state).unwrap_or(Outcome::EACCES).0
    }
}

/// The place of a Unix socket's name. The peer's own dentry is judged, not the path that was typed.
#[inline(always)]
fn place_of_peer(case: &mut Case, peer: Sock, address: u64) -> Option<Place> {
    const NAME_START: u32 = 3; // After the family and the leading NUL.
    case.file = Dentry(read(peer.0 + offset!(unix_dentry))?);
    if case.file != Dentry::NONE {
        return Some(Walk::new(case.binding, Landmark::NONE).to(case.file, false));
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
    let owner = peer.scope();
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
