//! The `[require]` table of config.toml: programs that may start only under an enforced policy.

use guard_common::verdict::Op;
use guard_policy::tools::Tool;
use guard_policy::{Key, Lift, Target, Tier};
use serde::Deserialize;

/// Without these, nobody could mend the configuration.
const VITAL: [&str; 7] = ["agent-guard", "bash", "dash", "env", "sh", "sudo", "systemctl"];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Require {
    programs: Vec<Program>,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Audit,
}

/// The patterns that one entry stands for.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Program(Vec<String>);

impl TryFrom<String> for Program {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Some(tool) = Tool::harnesses().find(|it| it.name == text) {
            return Ok(Self(tool.binaries.iter().map(|it| format!("{it}/!")).collect()));
        }
        if !text.starts_with('/') && !text.starts_with("**/") {
            let names = Vec::from_iter(Tool::harnesses().map(|it| it.name)).join(", ");
            return Err(format!("expected a path that starts with / or **/, or one of {names}"));
        }
        let pattern =
            Lift::new(Key::Exec, &text, Tier::Deny).map_err(|it| it.message().to_owned())?;
        // A pattern that matches a directory takes in all below it.
        let is_matched = |path: &str, directory| {
            pattern.covers(Op::Exec, &Target::Path { names: vec![path.into()], directory })
        };
        let mut vital =
            VITAL.iter().flat_map(|it| [format!("/bin/{it}"), format!("/usr/bin/{it}")]);
        let directory =
            ["/", "/bin", "/usr", "/usr/bin"].into_iter().find(|it| is_matched(it, true));
        match vital.find(|it| is_matched(it, false)).as_deref().or(directory) {
            Some(path) => {
                Err(format!("`{text}` matches {path}, which the machine can't do without"))
            }
            None => Ok(Self(vec![text])),
        }
    }
}

impl Require {
    /// The text of a policy that denies running the programs, and nothing else. `None` if there are none.
    pub fn policy(&self) -> Option<String> {
        let patterns = Vec::from_iter(self.programs.iter().flat_map(|it| it.0.clone()));
        let defaults = "{ read = 'allow', write = 'allow', delete = 'allow', exec = 'allow' }";
        let text = |list| format!("version = 1\ndefault = {defaults}\ndeny.exec = {list}");
        (!patterns.is_empty()).then(|| text(serde_json::Value::from(patterns)))
    }
}

#[cfg(test)]
mod tests {
    use guard_common::verdict::Verdict;
    use guard_policy::{Context, EmptySystem, Stack, compile, load_text};

    use super::*;
    use crate::config::Config;

    fn parse(programs: &str) -> anyhow::Result<Config> {
        Config::parse(format!("[require]\nprograms = [{programs}]").as_bytes(), "/c.toml".as_ref())
    }

    #[test]
    fn a_harness_is_known_where_it_is_installed_and_its_shims_are_not() {
        assert!(Tool::harnesses().all(|it| !it.binaries.is_empty()));
        let all = String::from_iter(Tool::harnesses().map(|it| format!("'{}',", it.name)));
        let text = parse(&all).unwrap().require.policy().unwrap();
        let context = Context { home: "/root".into(), ..Context::default() };
        let policy = load_text("require", &text).unwrap().resolve(&context, &EmptySystem).unwrap();
        let is_denied = |path: &&str| {
            policy.decide(Op::Exec, &Target::file(path)).verdict == Some(Verdict::Deny)
        };
        let required = "/home/a/.local/share/claude/versions/2.1.0 \
            /home/a/.npm/_npx/1f/node_modules/@anthropic-ai/claude-code-linux-x64/claude \
            /usr/lib/node_modules/@openai/codex/node_modules/@openai/codex-linux-x64/vendor/x/bin/codex \
            /usr/lib/node_modules/@google/gemini-cli/bundle/gemini.js /home/a/.opencode/bin/opencode";
        let free = "/usr/local/lib/agent-guard/shims/claude /home/a/bin/claude /usr/bin/pi \
            /home/claude/versions/app/run /usr/bin/node";
        assert_eq!(required.split(' ').find(|it| !is_denied(it)), None);
        assert_eq!(free.split(' ').find(is_denied), None);
        compile(&Stack::of(policy), &[]).unwrap();
    }

    #[test]
    fn an_entry_that_is_unknown_or_would_stop_the_machine_is_refused() {
        for entry in
            ["cluade", "~/bin/x", "/opt/{a", "/**", "/usr", "/usr/bin/*", "**/bin", "**/sh"]
        {
            let error = parse(&format!("'{entry}'")).err().expect(entry).to_string();
            assert!(error.starts_with("/c.toml:2: "), "{error}");
        }
        assert!(parse("'/opt/*/bin/agent', '**/aider'").is_ok());
    }
}
