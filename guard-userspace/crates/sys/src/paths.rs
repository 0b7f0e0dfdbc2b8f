//! Where the guard keeps things.

pub const CONFIG_DIR: &str = "/etc/agent-guard";
pub const CONFIG: &str = "/etc/agent-guard/config.toml";
pub const CEILING: &str = "/etc/agent-guard/ceiling.toml";
pub const POLICY_DIR: &str = "/etc/agent-guard/policies";

pub const RUN_DIR: &str = "/run/agent-guard";
/// For people and their tools. No guarded process can reach it.
pub const CONTROL_SOCKET: &str = "/run/agent-guard/control.sock";
/// For guarded processes, which can always reach it.
pub const AGENT_SOCKET: &str = "/run/agent-guard/agent.sock";
/// Held by the one controller of the machine.
pub const LOCK: &str = "/run/agent-guard/lock";
/// A record for each scope. Like the pins, they last until the machine restarts.
pub const RECORDS: &str = "/run/agent-guard/state";
/// The names that each scope has looked up.
pub const NAMES: &str = "/run/agent-guard/names";
/// What the gateway has for each scope: keys and credentials. No agent can read it.
pub const GATEWAYS: &str = "/run/agent-guard/gateways";
/// The certificates that agents' tools trust.
pub const TRUST: &str = "/run/agent-guard/trust";

pub const STATE_DIR: &str = "/var/lib/agent-guard";
/// For each user, what their runs with a checkpoint have changed.
pub const JOURNALS: &str = "/var/lib/agent-guard/changes";
/// The files that are held for review, for the next boot.
pub const HELD_FILES: &str = "/var/lib/agent-guard/held.json";
pub const LOG_DIR: &str = "/var/log/agent-guard";
pub const LOG: &str = "/var/log/agent-guard/events.jsonl";
pub const ACTIVITY_LOG: &str = "/var/log/agent-guard/activity.jsonl";
pub const TRAIL_LOG: &str = "/var/log/agent-guard/trail.jsonl";
/// The verifier's log, if the kernel has refused a program.
pub const LOAD_LOG: &str = "/var/log/agent-guard/verifier.log";

pub const BPFFS: &str = "/sys/fs/bpf";
pub const PINS: &str = "/sys/fs/bpf/agent-guard";
