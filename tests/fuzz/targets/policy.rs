//! A policy file, from its text to its table, and the daemon's configuration.
#![no_main]

use guard_controller::library::typical_context;
use guard_policy::{Resolved, Stack, compile, load_text};
use guard_protocol::config::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Config::parse(bytes, "/none/config.toml".as_ref());
    let Ok(parsed) = load_text("fuzz", &String::from_utf8_lossy(bytes), "/none".as_ref()) else {
        return;
    };
    let context = typical_context();
    let _ = parsed.admits(&context);
    let Ok(policy) = parsed.resolve(&context) else { return };
    policy.warnings(&context);
    let sent: Resolved = serde_json::from_slice(&serde_json::to_vec(&policy).unwrap()).unwrap();
    assert_eq!(sent, policy);
    // Presets are slow to compile, and the unit tests cover them.
    if policy.rule_count() < 8 {
        let _ = compile(&Stack::of(policy), &[]);
    }
});
