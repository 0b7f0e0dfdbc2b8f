//! `agent-guard import`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use guard_harness::import;
use guard_harness::openclaw::{Approvals, Config};
use guard_policy::text::printable;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    source: Source,
}

#[derive(Debug, clap::Subcommand)]
enum Source {
    /// Print the policy for one agent of an openclaw.json
    Openclaw {
        #[command(flatten)]
        files: OpenclawFiles,
        /// The agent to import [default: the configuration's default agent]
        #[arg(long, value_name = "ID")]
        agent: Option<String>,
    },
    /// Print the policy for a Claude Code settings.json
    Claude { file: PathBuf },
    /// Print the policy for a Codex config.toml
    Codex { file: PathBuf },
}

#[derive(Debug, clap::Args)]
pub struct OpenclawFiles {
    /// The configuration, usually ~/.openclaw/openclaw.json
    pub file: PathBuf,
    /// The output of `openclaw approvals get --json` [default: exec-approvals.json beside FILE]
    #[arg(long, value_name = "FILE")]
    pub approvals: Option<PathBuf>,
}

impl OpenclawFiles {
    pub fn load(&self) -> anyhow::Result<(Config, Approvals)> {
        let config = Config::load(&self.file)?;
        let beside = Some(self.file.with_file_name("exec-approvals.json")).filter(|f| f.exists());
        let approvals = self.approvals.clone().or(beside);
        if approvals.is_none() && self.file.with_file_name("state/openclaw.sqlite").exists() {
            eprintln!(
                "agent-guard: OpenClaw keeps exec approvals in its database, which wasn't read; \
                 add --approvals <(openclaw approvals get --json)"
            );
        }
        Ok((config, approvals.as_deref().map(Approvals::load).transpose()?.unwrap_or_default()))
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let draft = match args.source {
        Source::Claude { file } => import::claude(&file, std::env::home_dir().as_deref())?,
        Source::Codex { file } => import::codex(&file)?,
        Source::Openclaw { files, agent } => {
            let (config, approvals) = files.load()?;
            let scope = agent.as_ref().map_or(config.default_agent(), |id| config.agent(id));
            let scope = scope.with_context(|| {
                let ids: Vec<_> = config.agents().map(|scope| scope.id()).collect();
                let ids = if ids.is_empty() { "main".into() } else { ids.join(", ") };
                let problem =
                    agent.map_or("no default agent".into(), |id| format!("no agent {id}"));
                let file = files.file.display();
                printable(&format!("{file} has {problem}; give --agent with one of: {ids}"))
            })?;
            import::openclaw(&config, &approvals, scope)
        }
    };
    write!(io::stdout(), "{draft}")?;
    // On a terminal, the policy's own comments have just said this.
    if !io::IsTerminal::is_terminal(&io::stdout()) {
        draft.notes().for_each(|note| eprintln!("not enforced as written: {note}"));
    }
    Ok(ExitCode::SUCCESS)
}
