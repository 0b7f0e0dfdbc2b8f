//! Finds the nearest guarded cgroup of a task or a socket.

use aya_ebpf::helpers::generated::bpf_get_current_cgroup_id;
use guard_common::limits::MAX_SUBAGENT_DEPTH;
use guard_common::maps::{Binding, Bucket, Ports, Scope};

use crate::kernel::{Sock, Task, fence, follow, global, offset, opaque, read, repeat};
use crate::maps::{CONTROL, INDEX, SCOPES, Word, word};

/// What a search gives if it couldn't read the hierarchy. No slot has this number.
const UNREADABLE: u32 = u32::MAX;

/// Which scope a task or a socket belongs to, if any.
pub enum Membership {
    Unguarded,
    Guarded(ScopeRef),
    /// The hierarchy couldn't be read. Callers refuse.
    Unknown,
}

/// A slot of `SCOPES`.
#[derive(Clone, Copy)]
pub struct ScopeRef {
    pub slot: u32,
    scope: *mut Scope,
}

impl Membership {
    /// That of the current task. This runs for every hook on the machine, so it has two short
    /// cuts: the cgroup is a scope's own, or it is known to lie below none.
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        let id = unsafe { bpf_get_current_cgroup_id() };
        let Some(bucket) = INDEX.get_ptr_mut(Bucket::of(id)) else { return Self::Unknown };
        let slot = Bucket::slot(word!(bucket, slots).get(), 0);
        if slot != 0
            && let Some(scope) = ScopeRef::at(slot)
            && scope.cgroup_id() == id
        {
            return Self::Guarded(scope);
        }
        let Some(control) = CONTROL.get_ptr_mut(0) else { return Self::Unknown };
        if word!(bucket, unguarded).get() == id ^ word!(control, epoch).get() {
            return Self::Unguarded;
        }
        Self::of_task(Task::current())
    }

    #[inline(always)]
    pub fn of_task(task: Task) -> Self {
        task.cgroup().map_or(Self::Unknown, Self::of_cgroup)
    }

    /// That of the cgroup in which the socket was made.
    #[inline(always)]
    pub fn of_socket(sock: Sock) -> Self {
        sock.cgroup().map_or(Self::Unknown, Self::of_cgroup)
    }

    #[inline(always)]
    fn of_cgroup(cgroup: u64) -> Self {
        match search(&mut Search { cgroup, slot: UNREADABLE.into() }) {
            0 => Self::Unguarded,
            slot => ScopeRef::at(slot).map_or(Self::Unknown, Self::Guarded),
        }
    }

    #[inline(always)]
    pub fn guarded(self) -> Option<ScopeRef> {
        match self {
            Self::Guarded(scope) => Some(scope),
            Self::Unguarded | Self::Unknown => None,
        }
    }
}

impl ScopeRef {
    #[inline(always)]
    pub fn at(slot: u32) -> Option<Self> {
        SCOPES.get_ptr_mut(slot).map(|scope| Self { slot, scope })
    }

    /// The fields that don't change while the scope lives.
    #[inline(always)]
    pub fn fixed(&self) -> &Scope {
        // SAFETY: entries of an array are never freed.
        unsafe { &*self.scope }
    }

    #[inline(always)]
    fn cgroup_id(self) -> u64 {
        word!(self.scope, cgroup_id).get()
    }

    /// Read this once for each operation: a reload may change it at any time.
    #[inline(always)]
    pub fn binding(self) -> Binding {
        Binding(word!(self.scope, binding).get())
    }

    #[inline(always)]
    pub fn holds(self) -> Word {
        word!(self.scope, holds)
    }

    #[inline(always)]
    pub fn has_containers(self) -> bool {
        word!(self.scope, ports).get() & Scope::CONTAINERS != 0
    }

    #[inline(always)]
    pub fn ports(self) -> Ports {
        Ports::from_word(word!(self.scope, ports).get())
    }

    #[inline(always)]
    pub fn override_until(self) -> Option<u64> {
        Some(word!(Self::at(self.fixed().agent_slot)?.scope, override_until).get())
    }

    /// The serial of the agent that this is, or is below.
    #[inline(always)]
    pub fn agent(self) -> u32 {
        self.fixed().lineage[0]
    }

    /// Whether this slot still holds the agent with that serial.
    #[inline(always)]
    pub fn is_agent(self, serial: u32) -> bool {
        self.cgroup_id() != 0 && self.fixed().serial == serial
    }

    /// As [`Scope::family`] has it for the agent.
    #[inline(always)]
    pub fn family(self) -> u32 {
        Self::at(self.fixed().agent_slot).map_or(0, |agent| agent.fixed().family)
    }

    /// Whether `other` holds what an ended run of the same agent left behind in this workspace.
    #[inline(always)]
    pub fn succeeds(self, other: Self) -> bool {
        self.family() != 0 && other.family() == self.family() | Scope::LEFT
    }

    /// Whether `other` is of the same agent, or was left by its earlier run.
    #[inline(always)]
    pub fn is_akin_to(self, other: Self) -> bool {
        other.agent() == self.agent() || self.succeeds(other)
    }

    /// Whether `task` is in this scope or one below it.
    #[inline(always)]
    pub fn reaches(self, task: Task) -> bool {
        Membership::of_task(task).guarded().is_some_and(|other| self.contains(other))
    }

    /// Whether `other` is this scope or lies below it.
    #[inline(always)]
    pub fn contains(self, other: Self) -> bool {
        let depth = opaque(self.fixed().depth.into()) as usize;
        depth <= MAX_SUBAGENT_DEPTH && other.fixed().lineage[depth] == self.fixed().serial
    }
}

#[repr(C)]
struct Search {
    cgroup: u64,
    slot: u64,
}

#[inline(always)]
fn id_of(cgroup: u64) -> Option<u64> {
    read(follow(cgroup + offset!(cgroup_node))? + offset!(kernfs_id))
}

/// Looks at one cgroup and moves to its parent. Returns whether to go on.
#[inline(always)]
fn climb(search: &mut Search) -> Option<bool> {
    let id = id_of(search.cgroup)?;
    let slots = word!(INDEX.get_ptr_mut(Bucket::of(id))?, slots).get();
    for way in 0..Bucket::WAYS {
        let slot = Bucket::slot(slots, way);
        if slot != 0 && ScopeRef::at(slot)?.cgroup_id() == id {
            search.slot = slot.into();
            return Some(false);
        }
    }
    let parent = read::<u64>(search.cgroup + offset!(cgroup_parent))?;
    if parent == 0 {
        search.slot = 0;
        return Some(false);
    }
    search.cgroup = parent - offset!(cgroup_self);
    Some(true)
}

global! {
    /// The slot of the nearest guarded cgroup at or above the given one, or 0.
    guard_search as fn search(search: &mut Search) -> u32, or UNREADABLE, {
        let (Some(control), Some(id)) = (CONTROL.get_ptr_mut(0), id_of(search.cgroup)) else {
            return UNREADABLE;
        };
        // Read before the search, so that an attach during it voids the note made below.
        let epoch = word!(control, epoch).get();
        fence();
        repeat(1 << 20, || climb(search) == Some(true));
        if search.slot == 0 && let Some(bucket) = INDEX.get_ptr_mut(Bucket::of(id)) {
            word!(bucket, unguarded).set(id ^ epoch);
        }
        search.slot as u32
    }
}
