//! The harnesses' settings, as the importers and `audit` read them, and their hook events.
#![no_main]

use guard_harness::hook::{Harness, respond};
use guard_harness::import;
use guard_harness::openclaw::{Approvals, Config, audit};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("settings");
    std::fs::write(&file, bytes).unwrap();
    let _ = import::claude(&file, Some("/home/dev".as_ref()));
    let _ = import::codex(&file);
    let approvals = Approvals::load(&file).unwrap_or_default();
    if let Ok(config) = Config::load(&file) {
        audit::findings(&config, &approvals);
        import::openclaw(&config, &approvals, config.global());
    }
    let _ = respond(Harness::Claude, directory.path(), &String::from_utf8_lossy(bytes));
});
