//! What a scope with containers may do unjudged, inside the user namespaces that it makes.
//!
//! None of it leads outside by itself. A FUSE filesystem's files come from its server, and a network's
//! packets leave through a program such as pasta. Both run in the scope, and their own calls are judged.

use aya_ebpf::helpers::bpf_get_current_uid_gid;
use guard_common::report::Reason;

use crate::filesystem::magic;
use crate::kernel::{Dentry, Task, UserNamespace, follow, offset, read};
use crate::request::AccessRequest;
use crate::scope::ScopeRef;

/// The kernel nests user namespaces no deeper.
const MAX_DEPTH: u32 = 33;
/// Subordinate ids lie above those of the machine's own users.
const FIRST_SUBORDINATE: u32 = 1 << 16;

/// Whether this `struct net` is one that the scope may use freely.
#[inline(always)]
pub fn is_own_network(scope: ScopeRef, network: impl FnOnce() -> Option<u64>) -> bool {
    let is_initial = || UserNamespace(follow(network()? + offset!(net_owner))?).is_initial();
    scope.has_containers() && is_initial() == Some(false)
}

#[inline(always)]
fn is_own_fuse(file: Dentry) -> Option<bool> {
    let filesystem = file.super_block()?;
    Some(filesystem.magic()? == magic::FUSE && !filesystem.owner()?.is_initial()?)
}

/// Whether a request is allowed although its file has no path.
#[inline(always)]
pub fn is_own_file(request: &AccessRequest) -> bool {
    ScopeRef::at(request.slot).is_some_and(ScopeRef::has_containers)
        && (request.reason == Reason::Anonymous as u8
            || request.reason == Reason::UnknownFilesystem as u8
                && is_own_fuse(request.file) == Some(true))
}

/// The user that the current process counts as, for events, quotas and what is an agent's own. For a
/// subordinate id that is whoever made its outermost user namespace, unless root did.
#[unsafe(export_name = "guard_user")]
#[inline(never)]
pub extern "C" fn user() -> u32 {
    let uid = bpf_get_current_uid_gid() as u32;
    if uid < FIRST_SUBORDINATE {
        uid
    } else {
        outermost_owner().filter(|&it| it != 0).unwrap_or(uid)
    }
}

#[inline(always)]
fn outermost_owner() -> Option<u32> {
    let mut namespace = Task::current().cred()?.namespace()?.0;
    for _ in 0..MAX_DEPTH {
        if read::<u32>(namespace + offset!(user_namespace_level))? <= 1 {
            break;
        }
        namespace = follow(namespace + offset!(user_namespace_parent))?;
    }
    read(namespace + offset!(user_namespace_owner))
}
