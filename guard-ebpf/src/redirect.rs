//! Sends a scope's DNS to the resolver, and the connections that need it to the gateway. It hides
//! that from the client, which drops an answer unless it comes from the server that it asked.

use aya_ebpf::bindings::bpf_sock_addr;
use aya_ebpf::helpers::generated::bpf_get_socket_cookie;
use aya_ebpf::macros::cgroup_sock_addr;
use aya_ebpf::programs::SockAddrContext;
use guard_common::maps::{Endpoint, Redirect};

use crate::containers::is_own_network;
use crate::kernel::{Sock, Task, read};
use crate::maps::{REDIRECTS, ROUTES};
use crate::pids;
use crate::scope::Membership;

/// In network order.
pub const DNS_PORT: u16 = 53_u16.to_be();
const SOCK_STREAM: u32 = 1;

const REFUSE: i32 = 0;
const PROCEED: i32 = 1;

/// The address in a program's context. Each field must be read and written on its own.
#[derive(Clone, Copy)]
struct Peer<const V6: bool>(*mut bpf_sock_addr);

impl<const V6: bool> Peer<V6> {
    #[inline(always)]
    fn get(self) -> Endpoint {
        // SAFETY: the context is valid, and the fields are those of the program's family.
        unsafe {
            let port = (&raw const (*self.0).user_port).read_volatile() as u16;
            if !V6 {
                return Endpoint::v4((&raw const (*self.0).user_ip4).read_volatile(), port);
            }
            let word = |index: usize| (&raw const (*self.0).user_ip6[index]).read_volatile();
            Endpoint::v6([word(0), word(1), word(2), word(3)], port)
        }
    }

    #[inline(always)]
    fn set(self, endpoint: Endpoint) {
        // SAFETY: as in `get`.
        unsafe {
            (&raw mut (*self.0).user_port).write_volatile(endpoint.port.into());
            if !V6 {
                return (&raw mut (*self.0).user_ip4).write_volatile(endpoint.address[3]);
            }
            for index in 0..4 {
                (&raw mut (*self.0).user_ip6[index]).write_volatile(endpoint.address[index]);
            }
        }
    }

    #[inline(always)]
    fn cookie(self) -> u64 {
        // SAFETY: the helper takes this kind of context.
        unsafe { bpf_get_socket_cookie(self.0.cast()) }
    }

    #[inline(always)]
    fn sock(self) -> Option<Sock> {
        // SAFETY: the context is valid.
        let sock = unsafe { (&raw const (*self.0).__bindgen_anon_1.sk).read_volatile() };
        // The verifier allows no arithmetic on the pointer itself, but on a copy that a helper has made.
        read(&raw const sock as u64).map(Sock)
    }

    #[inline(always)]
    fn redirect(self) -> i32 {
        let server = self.get();
        // SAFETY: the context is valid.
        let is_stream = unsafe { (&raw const (*self.0).type_).read_volatile() } == SOCK_STREAM;
        if server.port != DNS_PORT && !is_stream {
            return PROCEED;
        }
        let ports = match Membership::current() {
            Membership::Guarded(scope) if is_own_network(scope, || self.sock()?.network()) => {
                return PROCEED;
            }
            Membership::Guarded(scope) => scope.ports(),
            Membership::Unguarded => return PROCEED,
            Membership::Unknown => return REFUSE,
        };
        let note = if server.port == DNS_PORT {
            Redirect { server, port: ports.dns.to_be(), caller: 0, pid: pids::of(Task::current()) }
        } else if ports.gateway == 0 {
            return PROCEED;
        } else {
            // The hook that allowed this call has chosen. To look at the admissions again here would
            // let a connection go round the gateway whose admission has been withdrawn in between.
            let Some(route) = ROUTES.get_ptr(Task::current().0) else { return REFUSE };
            // SAFETY: the entry stays allocated while this program runs.
            unsafe { *route }
        };
        if note.port != 0 {
            // Without the note the client isn't served, but nothing leaves.
            let _ = REDIRECTS.insert(self.cookie(), note, 0);
            let family = if server.is_v4() { server.address[2] } else { 0 };
            self.set(Endpoint::v6([0, 0, family, server.loopback_word()], note.port));
        }
        PROCEED
    }

    #[inline(always)]
    fn restore(self) -> i32 {
        let peer = self.get();
        if peer.is_loopback()
            && let Some(entry) = REDIRECTS.get_ptr(self.cookie())
        {
            // SAFETY: the entry stays allocated while this program runs.
            let redirect = unsafe { *entry };
            if redirect.port == peer.port {
                self.set(redirect.server);
            }
        }
        PROCEED
    }
}

macro_rules! programs {
    ($($name:ident: $hook:ident, $v6:literal, $action:ident;)*) => {$(
        #[cgroup_sock_addr($hook)]
        pub fn $name(context: SockAddrContext) -> i32 {
            Peer::<$v6>(context.sock_addr).$action()
        }
    )*};
}

programs! {
    redirect_connect4: connect4, false, redirect;
    redirect_connect6: connect6, true, redirect;
    redirect_sendmsg4: sendmsg4, false, redirect;
    redirect_sendmsg6: sendmsg6, true, redirect;
    redirect_recvmsg4: recvmsg4, false, restore;
    redirect_recvmsg6: recvmsg6, true, restore;
    redirect_peer4: getpeername4, false, restore;
    redirect_peer6: getpeername6, true, restore;
}
