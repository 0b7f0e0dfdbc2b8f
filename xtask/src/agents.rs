//! The real agent harnesses that guest tests run.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::payload::Payload;
use crate::{cache, host};

/// A case whose name has the first column gets that package. docs/agents.md names the versions.
const PACKAGES: [(&str, &str); 3] = [
    ("real_claude", "@anthropic-ai/claude-code-linux-x64@2.1.358"),
    ("real_codex", "@openai/codex@0.177.3"),
    ("real_openclaw", "openclaw@2026.9.6"),
];
/// OpenClaw needs a newer Node than Debian's.
const NODE: &str = "nodejs=24.16.0";

/// Adds what the named test cases need. `cases` holds every case that this guest will run.
pub fn add_to(payload: &mut Payload, cases: &[String]) -> Result<()> {
    let is_wanted = |name: &str| cases.iter().any(|case| case.contains(name));
    for (name, package) in PACKAGES.into_iter().filter(|(name, _)| is_wanted(name)) {
        let installed = cache::entry(name, &[package], |dir| {
            host::step(&format!("Downloading {package}"), || install(package, dir))
        })?;
        // Where `npm install --global` puts them, and so where the presets expect them.
        payload.copy(&installed.join("lib/node_modules"), "lib/node_modules")?;
    }
    if is_wanted("real_openclaw") {
        let node = cache::entry("node", &[NODE], |dir| {
            host::step(&format!("Downloading {NODE}"), || host::conda(NODE, &dir.join("env"), true))
        })?;
        payload.copy(&node.join("env"), "node")?;
    }
    Ok(())
}

fn install(package: &str, prefix: &Path) -> Result<()> {
    if !host::has_program("npm") {
        host::install(&["npm"])?;
    }
    let mut npm = Command::new("npm");
    // None of a package's code runs on the host.
    npm.args(["install", "--global", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix"]);
    host::run_quietly(npm.arg(prefix).arg(package))
}
