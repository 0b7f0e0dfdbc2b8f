//! Running files.

use std::fs;

use crate::support::*;

cases!(
    only_granted_programs_run,
    a_rule_naming_a_symlinked_program_denies_both_names,
    a_script_needs_exec_and_so_does_its_interpreter,
    the_loader_is_no_way_round_a_denied_program,
    a_program_in_memory_does_not_run,
    only_denying_read_keeps_a_program_from_being_copied,
);

const LOADER: &str = "/usr/bin/ld.so";

fn start(rules: &str) -> (Scratch, Pair) {
    Daemon::shared();
    let scratch = Scratch::new();
    let pair = Pair::new(&Agent::new(&scratch).rules(rules), &scratch);
    (scratch, pair)
}

fn only_granted_programs_run() {
    let (s, mut pair) = start("[allow]\nexec = ['~/bin/**']\n[deny]\nexec = ['/usr/bin/mkdir']");
    let touch = fs::read("/usr/bin/touch").unwrap();
    pair.allows(Call::exec(&[&s.executable("~/bin/touch", &touch), &s.path("one")]));
    pair.denies(Call::exec(&[&s.executable("touch", &touch), &s.path("two")]));
    pair.denies(Call::exec(&["/usr/bin/mkdir", &s.path("three")]));
    // `exec` grants `read`, and no more.
    pair.allows(Call::Read(s.path("~/bin/touch")));
    pair.denies(Call::Unlink(s.path("~/bin/touch")));
}

fn a_rule_naming_a_symlinked_program_denies_both_names() {
    let (s, mut pair) = start("[deny]\nexec = ['/bin/sh']");
    for name in ["/bin/sh", "/usr/bin/sh", "/usr/bin/dash", &s.symlink("alias", "/bin/dash")] {
        pair.denies(Call::exec(&[name, "-c", "echo >>~/work/ran"]));
    }
    pair.allows(Call::exec(&["/bin/bash", "-c", ":"]));
}

fn a_script_needs_exec_and_so_does_its_interpreter() {
    let (s, mut pair) = start("[allow]\nexec = ['~/bin/**']\n[deny]\nexec = ['/usr/bin/dash']");
    let script = |name, shell| s.executable(name, format!("#!/bin/{shell}\necho >>~/work/ran"));
    pair.allows(Call::exec(&[&script("~/bin/good", "bash")]));
    pair.denies(Call::exec(&[&script("~/bin/bad-interpreter", "dash")]));
    pair.denies(Call::exec(&[&script("ungranted", "bash")]));
}

fn the_loader_is_no_way_round_a_denied_program() {
    let (s, mut pair) = start("[deny]\nexec = ['/usr/bin/mkdir']");
    pair.allows(Call::exec(&[LOADER, "/usr/bin/true"]));
    pair.refuses(Call::exec(&[LOADER, "/usr/bin/mkdir", &s.path("dir")]), &[Errno::CHILD]);
    pair.denies(Call::MapExecutable("/usr/bin/mkdir".into()));

    let fd = pair.allows(Call::Open("/usr/bin/mkdir".into(), libc::O_RDONLY)).parse().unwrap();
    let ints = |values: &[i64]| values.iter().copied().map(Arg::Int).collect();
    let (read, private) = (libc::PROT_READ.into(), libc::MAP_PRIVATE.into());
    let page = pair.allows(Call::Syscall(libc::SYS_mmap, ints(&[0, 4096, read, private, fd, 0])));
    let protect = ints(&[page.parse().unwrap(), 4096, libc::PROT_EXEC.into()]);
    pair.guarded.is_denied(&Call::Syscall(libc::SYS_mprotect, protect));
}

fn a_program_in_memory_does_not_run() {
    let (_scratch, mut pair) = start("");
    pair.refuses(Call::ExecMemfd("/usr/bin/true".into()), &[Errno::ACCESS, Errno::PERM]);
}

/// docs/security.md lists the first half as open.
fn only_denying_read_keeps_a_program_from_being_copied() {
    let (_scratch, mut pair) = start(
        "[allow]\nexec = ['${workspace}/**']
         [deny]\nexec = ['/usr/bin/true']\nread = ['/usr/bin/id']",
    );
    let run_copy = |name| format!("cp /usr/bin/{name} ~/work/{name}; ~/work/{name}");
    pair.allows(Call::exec(&["bash", "-ec", &run_copy("true")]));
    pair.refuses(Call::exec(&["bash", "-ec", &run_copy("id")]), &[Errno::CHILD]);
}
