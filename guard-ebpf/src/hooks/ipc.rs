//! System V IPC and keys. Those that an agent made are open to its user's agents, and the others
//! take a rule.

use aya_ebpf::helpers::bpf_get_current_uid_gid;
use guard_common::table::Facility;

use super::{Arguments, guarded, hook, in_scope};
use crate::containers::user;
use crate::kernel::{offset, read};
use crate::maps::MAKERS;
use crate::request::{AccessRequest, Outcome};
use crate::scope::{Membership, ScopeRef};

/// Every object passes here when it is made, so none inherits the entry of an earlier one.
#[inline(always)]
fn note(object: u64, may_be_own: bool) -> Outcome {
    if may_be_own && Membership::current().guarded().is_some() {
        let _ = MAKERS.insert(object, user(), 0);
    } else {
        let _ = MAKERS.remove(object);
    }
    Outcome::ALLOW
}

#[inline(always)]
fn judge(scope: ScopeRef, object: u64, facility: Facility, quiet: bool) -> Outcome {
    // SAFETY: the entry stays allocated while this program runs.
    if MAKERS.get_ptr(object).is_some_and(|uid| unsafe { *uid } == user()) {
        return Outcome::ALLOW;
    }
    AccessRequest::on_facility(scope, facility).quiet_if(quiet).decide()
}

/// The calls that give the machine's limits name no object.
#[inline(always)]
fn on_ipc(arguments: &Arguments) -> Outcome {
    guarded(
        #[inline(always)]
        |scope| {
            let object = arguments.opaque_first()?;
            Some(if object == 0 {
                Outcome::ALLOW
            } else {
                judge(scope, object, Facility::Ipc, false)
            })
        },
    )
}

hook! { fn shm_alloc_security(arguments) { note(arguments.get(0), true) } }
hook! { fn sem_alloc_security(arguments) { note(arguments.get(0), true) } }
hook! { fn msg_queue_alloc_security(arguments) { note(arguments.get(0), true) } }
hook! { fn ipc_permission(arguments) { on_ipc(&arguments) } }
hook! { fn shm_shmctl(arguments) { on_ipc(&arguments) } }
hook! { fn sem_semctl(arguments) { on_ipc(&arguments) } }
hook! { fn msg_queue_msgctl(arguments) { on_ipc(&arguments) } }

hook! {
    fn key_alloc(arguments) {
        /// The kernel makes a user's own keyrings for whichever process needs them first.
        const NOT_IN_QUOTA_OR_USERS: u64 = 0x2 | 0x10;
        note(arguments.get(0), arguments.get(2) & NOT_IN_QUOTA_OR_USERS == 0)
    }
}

hook! {
    fn key_permission(arguments) {
        const VIEW: u32 = 1;
        const SEARCH: u32 = 4;
        in_scope(|scope| {
            // The lowest bit says whether the caller possesses the key.
            let key = arguments.opaque_first()? & !1;
            // Another user's key has its own permissions, and the kernel uses root's for the agent.
            if read::<u32>(key + offset!(key_uid))? != bpf_get_current_uid_gid() as u32 {
                return Some(Outcome::ALLOW);
            }
            // Any search passes through the user's keyring, and /proc/keys tries every key.
            let is_probe = matches!(arguments.get(2) as u32, VIEW | SEARCH);
            Some(judge(scope, key, Facility::Keyring, is_probe))
        })
    }
}
