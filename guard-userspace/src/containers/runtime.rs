//! `agent-guard internal runtime STORE ARGUMENT…`: what the engine takes for runc.
//!
//! It names a container in events, and gives it the run's CA. Nothing here limits anything: a
//! container that went round it would be under the agent's policy all the same.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use guard_protocol::paths::TRUST;
use guard_protocol::requests::{NewSubagent, check_id};
use guard_protocol::{Client, calls};
use serde_json::{Value, json};

fn edit(file: &Path, change: impl FnOnce(&mut Value) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let mut value = serde_json::from_slice(&fs::read(file)?)?;
    change(&mut value)?;
    Ok(fs::write(file, value.to_string())?)
}

fn items<'a>(value: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

/// What the container sets itself stays.
fn add_trust(process: &mut Value) -> anyhow::Result<()> {
    let mut all: Vec<String> = serde_json::from_value(process["env"].take()).unwrap_or_default();
    for (name, value) in std::env::vars().filter(|it| it.1.contains(TRUST)) {
        let start = format!("{name}=");
        all.extend((!all.iter().any(|it| it.starts_with(&start))).then(|| start + &value));
    }
    process["env"] = all.into();
    Ok(())
}

/// A subagent can't look into other processes, so what the container takes from one gets a path of its own.
fn prepare(config: &mut Value, id: &str) -> anyhow::Result<()> {
    fn in_proc(it: &Value) -> Option<&str> {
        it["path"].as_str().filter(|path| path.starts_with("/proc/"))
    }
    for kind in ["/hooks/prestart", "/hooks/createRuntime"] {
        for hook in items(config, kind) {
            if let Some(path) = in_proc(hook) {
                hook["path"] = json!(fs::read_link(path)?);
            }
        }
    }
    for (number, namespace) in items(config, "/linux/namespaces").enumerate() {
        if let Some(path) = in_proc(namespace) {
            let pinned = format!("/run/namespaces/{id}-{number}");
            fs::File::options().append(true).create(true).open(&pinned)?;
            rustix::mount::mount_bind(path, &pinned)?;
            namespace["path"] = pinned.into();
        }
    }
    if let Some(mounts) = config["mounts"].as_array_mut().filter(|_| Path::new(TRUST).is_dir()) {
        mounts.push(
            json!({"destination": TRUST, "source": TRUST, "type": "bind", "options": ["rbind"]}),
        );
    }
    add_trust(&mut config["process"])
}

/// Docker's name for it. A step of a build has none.
fn name(store: &str, id: &str) -> String {
    let read = || {
        let config: Value = serde_json::from_slice(
            &fs::read(format!("{store}/data/containers/{id}/config.v2.json")).ok()?,
        )
        .ok()?;
        Some(config["Name"].as_str()?.trim_start_matches('/').to_owned())
            .filter(|it| check_id(it).is_ok())
    };
    read().unwrap_or("build".into())
}

pub fn run(store: &str, arguments: &[String]) -> anyhow::Result<()> {
    let value_of =
        |option: &str| arguments.windows(2).find(|it| it[0] == option).map(|it| Path::new(&it[1]));
    let id = arguments.last().context("runc needs a command")?;
    let edited = match (value_of("--bundle"), value_of("--process")) {
        (Some(bundle), _) => Some(edit(&bundle.join("config.json"), |it| prepare(it, id))),
        (_, Some(process)) => Some(edit(process, add_trust)),
        _ => None,
    };
    if edited.transpose()?.is_some() {
        let subagent = NewSubagent {
            id: name(store, id),
            kind: Some("container".into()),
            policy: None,
            audit: false,
        };
        Client::connect_as_agent()?.call(calls::Subagent { subagent })?;
    }
    Err(Command::new(super::find("runc").context("runc isn't installed")?)
        .args(arguments)
        .exec()
        .into())
}
