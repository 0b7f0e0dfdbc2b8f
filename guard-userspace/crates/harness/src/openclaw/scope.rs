//! The settings that apply to one agent.

use super::config::ToolLists;
use super::config::{Agent, Sandbox, Tools};
use super::{Ask, Config, ExecHost, SandboxMode, Security, WorkspaceAccess};

/// One agent's view of the configuration: its own settings over the global ones.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'a> {
    pub(super) config: &'a Config,
    pub(super) agent: Option<&'a Agent>,
}

impl Config {
    /// The settings of an agent that has none of its own.
    pub fn global(&self) -> Scope<'_> {
        Scope { config: self, agent: None }
    }

    pub fn agents(&self) -> impl Iterator<Item = Scope<'_>> {
        self.agents.list.iter().map(|agent| Scope { config: self, agent: Some(agent) })
    }

    /// A configuration that lists no agents has one, `main`.
    pub fn agent(&self, id: &str) -> Option<Scope<'_>> {
        let implicit = self.agents.list.is_empty() && id == "main";
        let listed = self.agents().find(|scope| scope.id().eq_ignore_ascii_case(id));
        listed.or(implicit.then(|| self.global()))
    }

    /// The only agent, or the only one marked `default`.
    pub fn default_agent(&self) -> Option<Scope<'_>> {
        let explicit = self.agents.ownership.as_deref() == Some("explicit");
        let marked: Vec<_> = self.agents.list.iter().filter(|a| a.default && !explicit).collect();
        match (&self.agents.list[..], &marked[..]) {
            ([], _) => Some(self.global()),
            ([agent], _) | (_, &[agent]) => Some(Scope { config: self, agent: Some(agent) }),
            _ => None,
        }
    }
}

impl<'a> Scope<'a> {
    pub fn id(self) -> &'a str {
        self.agent.map_or("main", |agent| &agent.id)
    }

    /// The key of this scope's own tool settings.
    pub fn tools_key(self) -> String {
        self.agent.map_or("tools".into(), |agent| format!("agents.entries.{}.tools", agent.id))
    }

    pub(super) fn own_tools(self) -> &'a Tools {
        self.agent.map_or(&self.config.tools, |agent| &agent.tools)
    }

    pub(super) fn tool_setting<T>(self, get: impl Fn(&'a Tools) -> Option<T>) -> Option<T> {
        get(self.own_tools()).or_else(|| get(&self.config.tools))
    }

    fn sandbox_setting<T>(self, get: impl Fn(&Sandbox) -> Option<T>) -> Option<T> {
        let own = self.agent.and_then(|agent| get(&agent.sandbox));
        own.or_else(|| get(&self.config.agents.defaults.sandbox))
    }

    pub fn sandbox_mode(self) -> SandboxMode {
        self.sandbox_setting(|sandbox| sandbox.mode).unwrap_or(SandboxMode::Off)
    }

    pub fn workspace_access(self) -> WorkspaceAccess {
        self.sandbox_setting(|sandbox| sandbox.workspace_access).unwrap_or(WorkspaceAccess::None)
    }

    pub fn exec_host(self) -> ExecHost {
        self.tool_setting(|tools| tools.exec.host).unwrap_or(ExecHost::Auto)
    }

    /// `None` where the configuration says nothing.
    pub fn security(self) -> Option<Security> {
        self.tool_setting(|tools| tools.exec.policy().0)
    }

    pub fn ask(self) -> Option<Ask> {
        self.tool_setting(|tools| tools.exec.policy().1)
    }

    pub fn strict_inline_eval(self) -> bool {
        self.tool_setting(|tools| tools.exec.strict_inline_eval).unwrap_or(false)
    }

    pub fn safe_bins(self) -> Option<&'a [String]> {
        self.tool_setting(|tools| tools.exec.safe_bins.as_deref())
    }

    /// Dotted keys of the tool settings that this module doesn't interpret.
    pub fn other_tool_keys(self) -> Vec<String> {
        let keys = |scope: Self| {
            let Tools { other, exec, .. } = scope.own_tools();
            let inline = exec.strict_inline_eval.map(|_| "strictInlineEval");
            let exec = exec.other.keys().map(String::as_str).chain(inline);
            let keys = other.keys().cloned().chain(exec.map(|key| format!("exec.{key}")));
            keys.map(move |key| format!("{}.{key}", scope.tools_key()))
        };
        self.with_global().flat_map(keys).collect()
    }

    pub(super) fn with_global(self) -> impl Iterator<Item = Self> {
        [self.config.global()].into_iter().chain(self.agent.map(|_| self))
    }

    pub fn varies_by_provider(self) -> bool {
        self.with_global().any(|scope| !scope.own_tools().by_provider.is_empty())
    }

    pub fn restricts_subagents(self) -> bool {
        self.config.tools.subagents.tools != ToolLists::default()
    }

    /// As written: it may start with `~`.
    pub fn workspace(self) -> String {
        let given = |agent: &'a Agent| {
            agent.workspace.as_deref().map(str::trim).filter(|dir| !dir.is_empty())
        };
        if let Some(own) = self.agent.and_then(given) {
            return own.to_owned();
        }
        let id = self.id().to_lowercase();
        let is_default = self.config.default_agent().is_some_and(|agent| agent.id() == self.id());
        match (given(&self.config.agents.defaults), is_default) {
            (Some(shared), true) => shared.to_owned(),
            (Some(shared), false) => format!("{shared}/{id}"),
            (None, true) => "~/.openclaw/workspace".to_owned(),
            (None, false) => format!("~/.openclaw/workspace-{id}"),
        }
    }
}
