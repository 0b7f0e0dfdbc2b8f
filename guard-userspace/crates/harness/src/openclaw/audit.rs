//! The exec checks of `openclaw security audit`, one finding for each scope.

use serde::Serialize;
use serde_json::Value;

use super::{
    Approvals, Config, ExecHost, SandboxMode, Scope, Security, Session, Toolset, WorkspaceAccess,
    interpreters,
};

/// OpenClaw's own ids, so that both tools' reports can be matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    FsToolsDisabledButExecEnabled,
    SecurityFullConfigured,
    AutoAllowSkillsEnabled,
    AllowlistInterpreter,
    SafeBinsInterpreter,
    HostSandboxDefaults,
    HostSandboxAgents,
}

impl Check {
    pub fn id(self) -> &'static str {
        match self {
            Self::FsToolsDisabledButExecEnabled => "tools.exec.fs_tools_disabled_but_exec_enabled",
            Self::SecurityFullConfigured => "tools.exec.security_full_configured",
            Self::AutoAllowSkillsEnabled => "tools.exec.auto_allow_skills_enabled",
            Self::AllowlistInterpreter => {
                "tools.exec.allowlist_interpreter_without_strict_inline_eval"
            }
            Self::SafeBinsInterpreter => "tools.exec.safe_bins_interpreter_unprofiled",
            Self::HostSandboxDefaults => "tools.exec.host_sandbox_no_sandbox_defaults",
            Self::HostSandboxAgents => "tools.exec.host_sandbox_no_sandbox_agents",
        }
    }

    /// What the scope's imported policy does about the finding.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::FsToolsDisabledButExecEnabled => {
                "The shell keeps working, and the kernel refuses its writes."
            }
            Self::SecurityFullConfigured => {
                "Any command may run, but reaches only the workspace and the listed hosts."
            }
            Self::AutoAllowSkillsEnabled => {
                "A skill's programs get no grant of their own, and obey the file and network rules."
            }
            Self::AllowlistInterpreter | Self::SafeBinsInterpreter => {
                "Inline code obeys the same file, exec and network rules as any other program."
            }
            Self::HostSandboxDefaults | Self::HostSandboxAgents => {
                "Set exec.host to \"gateway\": the policy confines commands there, with no container."
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Warn,
    Critical,
}

#[derive(Debug)]
pub struct Finding<'a> {
    pub check: Check,
    pub severity: Severity,
    /// The key that the finding is about, in the configuration or the approvals.
    pub key: String,
    pub detail: String,
    scope: Scope<'a>,
}

impl<'a> Finding<'a> {
    /// Whose imported policy closes the finding. For a global setting, that is the first agent
    /// that inherits the trouble, or else the default one.
    pub fn affected_agent(&self, config: &'a Config) -> Scope<'a> {
        let inherits = |scope: &Scope| {
            self.check == Check::FsToolsDisabledButExecEnabled
                && shell_still_writes(*scope).is_some()
        };
        (self.scope.agent.map(|_| self.scope))
            .or_else(|| config.agents().find(inherits))
            .or_else(|| config.default_agent())
            .or_else(|| config.agents().next())
            .unwrap_or(self.scope)
    }
}

pub fn findings<'a>(config: &'a Config, approvals: &Approvals) -> Vec<Finding<'a>> {
    let mut found = Vec::new();
    for scope in [config.global()].into_iter().chain(config.agents()) {
        found.extend(shell_still_writes(scope));
        found.extend(full_trust(scope));
        found.extend(missing_sandbox(scope));
        found.extend(interpreter_safe_bins(scope));
    }
    let skills = "Every program that a skill names is allowed without review.";
    if approvals.defaults.auto_allow_skills == Some(true) {
        found.push(warn(Check::AutoAllowSkillsEnabled, config.global(), "defaults", skills));
    }
    for (id, settings) in &approvals.agents {
        let scope = config.agent(id).unwrap_or(config.global());
        let key = format!("agents.{id}");
        if settings.auto_allow_skills == Some(true) {
            found.push(warn(Check::AutoAllowSkillsEnabled, scope, &key, skills));
        }
        let patterns = settings.allowlist.iter().map(|entry| entry.pattern());
        let risky: Vec<_> = patterns.filter(|p| interpreters::in_allowlist(p)).collect();
        if !risky.is_empty() && !scope.strict_inline_eval() {
            let detail = format!("The allowlist lets {} run inline code.", risky.join(", "));
            found.push(warn(Check::AllowlistInterpreter, scope, &key, &detail));
        }
    }
    found
}

fn warn<'a>(check: Check, scope: Scope<'a>, key: &str, detail: &str) -> Finding<'a> {
    Finding { check, severity: Severity::Warn, key: key.into(), detail: detail.into(), scope }
}

fn shell_still_writes(scope: Scope) -> Option<Finding> {
    let sandboxed = scope.sandbox_mode() == SandboxMode::All;
    let confined = sandboxed
        && matches!(scope.exec_host(), ExecHost::Auto | ExecHost::Sandbox)
        && scope.workspace_access() != WorkspaceAccess::Rw;
    let tools = Toolset::of(scope, Session { sandboxed, ..Session::default() });
    (!confined && tools.has("exec") && !tools.can_write()).then(|| {
        let detail = "write, edit and apply_patch are off, but exec is on: the shell still writes.";
        warn(Check::FsToolsDisabledButExecEnabled, scope, &scope.tools_key(), detail)
    })
}

fn full_trust(scope: Scope) -> Option<Finding> {
    // The global settings stand for the default agent, whose own entry is judged instead.
    let superseded =
        scope.agent.is_none() && scope.config.default_agent().is_some_and(|a| a.agent.is_some());
    if superseded || scope.security() != Some(Security::Full) {
        return None;
    }
    let detail = "Any command runs without an allowlist.";
    let mut finding = warn(Check::SecurityFullConfigured, scope, &scope.tools_key(), detail);
    if scope.config.channels.values().any(is_open) {
        finding.severity = Severity::Critical;
        finding.detail += " A channel is open to anyone.";
    }
    Some(finding)
}

fn is_open(channel: &Value) -> bool {
    channel.as_object().into_iter().flatten().any(|(key, value)| {
        matches!(&**key, "dmPolicy" | "groupPolicy") && value == "open" || is_open(value)
    })
}

fn missing_sandbox(scope: Scope) -> Option<Finding> {
    let wanted = scope.own_tools().exec.host == Some(ExecHost::Sandbox);
    (wanted && scope.sandbox_mode() == SandboxMode::Off).then(|| {
        let check = scope.agent.map_or(Check::HostSandboxDefaults, |_| Check::HostSandboxAgents);
        let detail = "exec.host is \"sandbox\", but the sandbox is off: every command fails.";
        warn(check, scope, &scope.tools_key(), detail)
    })
}

fn interpreter_safe_bins(scope: Scope) -> Option<Finding> {
    let own = &scope.own_tools().exec;
    let profiles = own.safe_bin_profiles.keys();
    let profiles = profiles.chain(scope.config.tools.exec.safe_bin_profiles.keys());
    let risky: Vec<&str> = (own.safe_bins.iter().flatten().map(|program| program.trim()))
        .filter(|program| interpreters::in_safe_bins(program))
        .filter(|program| !profiles.clone().any(|name| name.trim().eq_ignore_ascii_case(program)))
        .collect();
    (!risky.is_empty()).then(|| {
        let detail = format!("safeBins has interpreters with no profile: {}.", risky.join(", "));
        warn(Check::SafeBinsInterpreter, scope, &scope.tools_key(), &detail)
    })
}
