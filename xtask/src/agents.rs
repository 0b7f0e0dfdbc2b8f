//! The real harnesses, and the tools beyond Debian's, that guest tests run.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::payload::Payload;
use crate::{cache, host};

/// A case whose name has the first column gets that package. docs/agents.md names the versions.
const PACKAGES: [(&str, &str); 16] = [
    ("real_claude", "@anthropic-ai/claude-code-linux-x64@2.1.358"),
    ("real_codex", "@openai/codex@0.177.3"),
    ("real_openclaw", "openclaw@2026.9.6"),
    ("real_pi", "@earendil-works/pi-coding-agent@0.74.2"),
    ("real_gemini", "@google/gemini-cli@0.72.0"),
    ("real_opencode", "opencode-linux-x64@1.19.5"),
    ("real_copilot", "@github/copilot@1.0.102"),
    ("with_mcp", "@modelcontextprotocol/server-filesystem@2026.8.31"),
    ("real_pnpm", "@pnpm/exe.linux-x64@12.30.1"),
    ("pnpm_bun", "@oven/bun-linux-x64@1.5.0"),
    ("and_corepack", "corepack@0.34.7"),
    ("real_husky", "husky@9.1.7"),
    ("husky_lefthook", "lefthook-linux-x64@2.3.3"),
    ("real_vitest", "vitest@3.2.4"),
    ("real_yarn", "yarn@1.22.22"),
    ("yarn_works", "@yarnpkg/cli-dist@4.19.0"),
];
const PYTHON_TOOLS: [&str; 3] = ["uv", "poetry", "pre-commit"];
const JVM_TOOLS: &str = "maven gradle";
const OTHER_TOOLS: &str = "gdb jujutsu mise nvim ruby";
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
    for (name, packages, directory) in [
        ("real_openclaw", NODE, "node"),
        ("real_maven", JVM_TOOLS, "jvm"),
        ("real_go", "go-nocgo", "go"),
        ("real_tools", OTHER_TOOLS, "tools"),
    ] {
        if is_wanted(name) {
            let installed = cache::entry(directory, &[packages], |dir| {
                host::step(&format!("Downloading {packages}"), || {
                    host::conda(packages, &dir.join("env"), true)
                })
            })?;
            payload.copy(&installed.join("env"), directory)?;
        }
    }
    for (names, packages, directory) in [
        (&["and_pre_commit", "real_uv"][..], &PYTHON_TOOLS[..], "python"),
        (&["real_grpc"], &["grpcio", "websockets"], "grpc"),
        (&["real_testcontainers"], &["testcontainers"], "testcontainers"),
    ] {
        if names.iter().any(|name| is_wanted(name)) {
            add_wheels(payload, packages, directory)?;
        }
    }
    Ok(())
}

/// Wheels for the guests' Python, of which none runs here. They go to /usr/local/`directory`.
pub fn add_wheels(payload: &mut Payload, packages: &[&str], directory: &str) -> Result<()> {
    let installed = cache::entry(directory, packages, |dir| {
        let mut pip = Command::new("pip");
        pip.args(["install", "--only-binary=:all:", "--python-version=3.13"]);
        // It would compare that with this machine's Python.
        pip.args(["--ignore-requires-python", "--target"]);
        host::run_quietly(pip.arg(dir.join("env")).args(packages))
    })?;
    payload.copy(&installed.join("env"), directory)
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
