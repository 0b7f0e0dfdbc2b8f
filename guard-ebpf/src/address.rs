//! Judges the peer of a connect or a send.

use guard_common::maps::{Admission, AdmissionKey, Endpoint, Redirect};
use guard_common::report::{Reason, flag};
use guard_common::table::{State, Table, tag};
use guard_common::verdict::{Op, Right};

use crate::feed::Feed;
use crate::kernel::{
    Dentry, IPPROTO_MPTCP, IPPROTO_TCP, IPPROTO_UDP, Sock, Task, global, now, offset, read,
};
use crate::listeners;
use crate::maps::{ADMISSIONS, BoundTable, RESERVED_PORTS, ROUTES, lookup};
use crate::marks::is_own;
use crate::path_state::PathState;
use crate::pids;
use crate::redirect::DNS_PORT;
use crate::request::{AccessRequest, Outcome, options, right};
use crate::scope::{Membership, ScopeRef};
use crate::walk::walk;

const CONNECT: u32 = right(Right::Connect);

/// The path state of the key that is `tag` followed by the request's text.
#[inline(always)]
fn path_state_of_text(request: &AccessRequest, tag: u8) -> PathState {
    let state = BoundTable::of(request.binding).and_then(|table| {
        let start = table.step(State::ROOT, tag)?;
        Feed::bytes(request.binding, start, request.text, request.text_length.into()).run()
    });
    state.map_or(PathState::lost(Reason::Internal), PathState::at)
}

/// A connect or a send to an address. Its steps are functions of their own, since the verifier
/// allows a whole chain of calls only 512 bytes of stack.
#[repr(C)]
pub struct Connection {
    request: AccessRequest,
    sock: Sock,
    endpoint: Endpoint,
    /// Not 0 for a send, and 0 for a connect.
    is_sending: u8,
    /// Not 0 if a name has settled some layer's objection, and if the gateway must see it in any case.
    is_by_name: u8,
    is_inspected: u16,
}

/// What host name rules say about `endpoint`.
#[inline(always)]
fn admission(scope: ScopeRef, endpoint: Endpoint) -> Option<Admission> {
    let (scope, port, time) = (scope.fixed().serial, u16::from_be(endpoint.port), now());
    for bits in AdmissionKey::BITS {
        let key = AdmissionKey::new(scope, endpoint.address, port, bits);
        if let Some(entry) = lookup(&ADMISSIONS, &key) {
            return (time < entry.expires).then_some(entry);
        }
    }
    None
}

impl Connection {
    #[inline(always)]
    pub fn new(scope: ScopeRef, sock: Sock, endpoint: Endpoint, is_sending: bool) -> Self {
        let request = AccessRequest::new(scope, scope.binding(), Op::Connect, Reason::Internal);
        Self {
            request,
            sock,
            endpoint,
            is_sending: is_sending.into(),
            is_by_name: 0,
            is_inspected: 0,
        }
    }

    #[inline(always)]
    pub fn judge(&mut self) -> Outcome {
        if evaluate(self) == 0 {
            return Outcome::ALLOW;
        }
        if self.request.reason == Reason::Policy as u8 {
            settle_by_self(self);
            settle_by_name(self);
            if is_early(self) != 0 {
                self.request.options |= options::QUIET;
                return self.request.decide().as_error(Outcome::ECONNREFUSED);
            }
        }
        self.request.decide().and_then(|| match route(self) {
            0 => Outcome::ECONNREFUSED,
            _ => Outcome::ALLOW,
        })
    }

    /// Tells the cgroup programs where an allowed connection goes. `None` if it can't go on.
    #[inline(always)]
    fn route(&self) -> Option<()> {
        const HTTPS: u16 = 443_u16.to_be();
        let slot = self.request.slot;
        let gateway = ScopeRef::at(slot)?.ports().gateway;
        if gateway == 0 {
            return Some(());
        }
        let (protocol, is_inspected) = (self.sock.protocol()?, self.is_inspected != 0);
        let needs_gateway = is_inspected || self.is_by_name != 0;
        if !matches!(protocol, IPPROTO_TCP | IPPROTO_MPTCP) {
            // QUIC would go round the gateway. Its clients fall back to TCP.
            let may_be_quic = is_inspected || needs_gateway && self.endpoint.port == HTTPS;
            return (!may_be_quic).then_some(());
        }
        let mut route = Redirect { server: self.endpoint, port: 0, caller: 0, pid: 0 };
        if needs_gateway {
            // Without a controller, anybody could listen at the gateway's port.
            if protocol != IPPROTO_TCP || pids::controller() == 0 {
                return None;
            }
            let own = if is_own(slot) { Redirect::OWN } else { 0 };
            (route.port, route.caller) = (gateway.to_be(), slot as u16 | own);
            route.pid = pids::current();
        }
        ROUTES.insert(Task::current().0, route, 0).ok()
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
    fn evaluate(&mut self) -> Option<bool> {
        let (protocol, port) = (self.sock.protocol()?, self.endpoint.port);
        let by_name = ScopeRef::at(self.request.slot)?.ports().dns != 0;
        if by_name && port == DNS_PORT && matches!(protocol, IPPROTO_TCP | IPPROTO_UDP) {
            // The cgroup programs send it to the controller instead.
            return Some(false);
        }
        if self.endpoint.is_unspecified() {
            self.resolve_unspecified()?;
        }
        let request = &mut self.request;
        request.text = &raw const self.endpoint as u64;
        request.text_length = Endpoint::KEY_BYTES as u8;
        request.flags = flag::ADDRESS;
        if self.endpoint.is_loopback()
            && lookup(&RESERVED_PORTS, &u16::from_be(port).into()).is_some()
        {
            (request.op, request.reason) = (Op::Floor as u8, Reason::ReservedPort as u8);
            return Some(true);
        }
        let path_state = path_state_of_text(request, tag::ADDRESS);
        if path_state.is_clear(CONNECT) && !by_name {
            return Some(false);
        }
        // Resolvers connect a UDP socket to port 0 or 65535 only to sort addresses by route.
        if protocol == IPPROTO_UDP && matches!(port, 0 | u16::MAX) {
            request.options |= options::QUIET | options::RECORDED_ELSEWHERE;
        }
        // Chromium does so to 2001:4860:4860::8888, to see whether IPv6 has a route.
        const ROUTE_PROBE: [u32; 4] =
            [0x2001_4860_u32.to_be(), 0x4860_0000_u32.to_be(), 0, 0x8888_u32.to_be()];
        let address = &self.endpoint.address;
        if protocol == IPPROTO_UDP
            && self.is_sending == 0
            && (0..4).all(|it| address[it] == ROUTE_PROBE[it])
        {
            request.options |= options::QUIET;
        }
        request.consult(path_state, CONNECT);
        // For `localhost` they use the port of the agent's own server, which listens for TCP.
        let ruling = request.ruling;
        if protocol == IPPROTO_UDP
            && self.is_sending == 0
            && self.endpoint.is_loopback()
            && u16::from_be(port) >= 1024
            && ruling.settled_by(ruling.settles).objectors() == 0
            && ruling.ask == 0
        {
            request.options |= options::QUIET;
        }
        Some(true)
    }
}

global! {
    guard_evaluate_connection as fn evaluate(connection: &mut Connection) -> u32, or 1, {
        u32::from(connection.evaluate() != Some(false))
    }
}

global! {
    guard_settle_by_self as fn settle_by_self(connection: &mut Connection) -> u32, or 0, {
        let ruling = connection.request.ruling;
        if connection.endpoint.is_loopback()
            && ruling.settles & ruling.soft != 0
            && let Some(scope) = ScopeRef::at(connection.request.slot)
            && listeners::is_own(scope, connection.sock, connection.endpoint) == Some(true)
        {
            connection.request.ruling = ruling.settled_by(ruling.settles);
        }
        0
    }
}

global! {
    guard_settle_by_name as fn settle_by_name(connection: &mut Connection) -> u32, or 0, {
        if let Some(scope) = ScopeRef::at(connection.request.slot).filter(|it| it.ports().dns != 0)
            && let Some(admission) = admission(scope, connection.endpoint)
        {
            let is_own = admission.is_private() && is_own(scope.slot);
            let by_address = connection.request.ruling;
            connection.request.ruling = admission.for_process(is_own).apply(by_address);
            let settled = by_address.objectors() & (admission.allow | admission.approved);
            connection.is_by_name = u8::from(settled != 0);
            connection.is_inspected = admission.approved & Admission::GATEWAY;
        }
        0
    }
}

global! {
    guard_route as fn route(connection: &mut Connection) -> u32, or 0, {
        u32::from(connection.route().is_some())
    }
}

global! {
    /// Whether `self` would allow the connection if the agent listened there, and nobody does.
    guard_is_early as fn is_early(connection: &mut Connection) -> u32, or 0, {
        let (ruling, sock) = (connection.request.ruling, connection.sock);
        u32::from(
            connection.endpoint.is_loopback()
                && ruling.objectors() != 0
                && ruling.settled_by(ruling.settles).objectors() == 0
                && sock.protocol() == Some(IPPROTO_TCP)
                && listeners::is_vacant(sock, connection.endpoint) == Some(true),
        )
    }
}

/// The path state of a Unix socket's name. The peer's own dentry is judged, not the path that was typed.
#[inline(always)]
fn path_state_of_peer(request: &mut AccessRequest, peer: Sock, address: u64) -> Option<PathState> {
    const NAME_START: u32 = 3; // After the family and the leading NUL.
    request.file = Dentry(read(peer.0 + offset!(unix_dentry))?);
    if request.file != Dentry::NONE {
        return Some(walk(request.binding, request.file, false));
    }
    let length = read::<u32>(address + offset!(unix_address_length))?;
    request.text = address + offset!(unix_address_name) + u64::from(NAME_START);
    request.text_length = length.saturating_sub(NAME_START) as u8;
    request.flags = flag::ABSTRACT;
    Some(path_state_of_text(request, tag::ABSTRACT))
}

global! {
    /// Sets the request's path state. On entry `text` is the peer's `struct sock`.
    guard_locate_peer as fn locate_peer(request: &mut AccessRequest) -> u32, or 0, {
        let peer = Sock(request.text);
        let path_state = read(peer.0 + offset!(unix_address))
            .and_then(|address| path_state_of_peer(request, peer, address));
        request.path_state = path_state.unwrap_or(PathState::lost(Reason::Internal));
        0
    }
}

#[inline(always)]
pub fn judge_unix(scope: ScopeRef, peer: Sock) -> Option<Outcome> {
    // A socket without a name is the other end of a pair.
    if read::<u64>(peer.0 + offset!(unix_address))? == 0 {
        return Some(Outcome::ALLOW);
    }
    let owner = Membership::of_socket(peer).guarded();
    if owner.is_some_and(|owner| scope.contains(owner)) {
        return Some(Outcome::ALLOW);
    }
    let same_agent = owner.is_some_and(|owner| scope.is_akin_to(owner));
    let mut request = AccessRequest::new(scope, scope.binding(), Op::Connect, Reason::Internal);
    request.text = peer.0;
    locate_peer(&mut request);
    request.consult(request.path_state, CONNECT);
    if same_agent {
        request.ruling = request.ruling.settled_by(request.ruling.settles);
    }
    Some(request.decide())
}
