//! The guests and the test support: a fault here would let other cases pass for no reason.

use std::fs;

use crate::support::*;

cases!(a_snapshot_notices_every_kind_of_change, the_plain_guest_is_preemptible_and_has_bpf_lsm);

fn a_snapshot_notices_every_kind_of_change() {
    let scratch = Scratch::new();
    let file = scratch.write("file", "text");
    let mut probe = Probe::unguarded(DEV);
    for change in [
        Call::Append(file.clone()),
        Call::Chmod(file.clone()),
        Call::SetTimes(file.clone()),
        Call::SetXattr(file.clone()),
        Call::RemoveXattr(file.clone()),
        Call::SetAcl(file.clone()),
        Call::Mkdir(scratch.path("dir")).through_uring(),
        Call::Unlink(file),
    ] {
        let before = Snapshot::of(&scratch.home);
        probe.succeeds(&change);
        assert!(Snapshot::of(&scratch.home) != before, "{change:?} went unnoticed");
    }
}

fn the_plain_guest_is_preemptible_and_has_bpf_lsm() {
    assert!(fs::read_to_string("/sys/kernel/security/lsm").unwrap().contains("bpf"));
    sh("dmesg | grep -q 'Dynamic Preempt: full'");
}
