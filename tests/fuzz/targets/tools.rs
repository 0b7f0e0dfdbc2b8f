//! A repository's configuration as an agent would replace it, and the settings that `run` reads.
#![no_main]

use std::fs;

use guard_harness::discover::discover;
use guard_harness::git_config::{Place, entries};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let place = Place { git_dir: "/none/.git".as_ref(), workspace: "/none".as_ref() };
    if place.vet(b"", bytes).is_ok() {
        let sections = ["branch", "remote", "submodule", "user"];
        assert!(entries(bytes).unwrap().iter().all(|it| sections.contains(&&*it.section)));
    }
    let home = tempfile::tempdir().unwrap();
    for file in [
        ".gitconfig",
        ".bashrc",
        ".npmrc",
        ".m2/settings.xml",
        ".claude/settings.json",
        ".ssh/config",
    ] {
        let path = home.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    discover(&guard_policy::Context::discover(home.path(), None).unwrap(), Vec::new(), None);
});
