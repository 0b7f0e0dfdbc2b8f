//! `agent-guard doctor`.

use std::process::ExitCode;

use serde_json::json;

use super::options::print;
use crate::control::Client;
use crate::control::protocol::{Request, Status};
use crate::daemon::transient::connect_or_start;
use crate::kernel::support::{self, Check, Remedy, Unfit};
use crate::text::printable;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn provoke_denial() -> anyhow::Result<String> {
    let (mut client, controller) = connect_or_start()?;
    let proved = client.call::<()>(&Request::Prove);
    let status = Client::connect().and_then(|mut it| it.call::<Status>(&Request::Status));
    if let Some(controller) = controller {
        controller.release(status.as_ref().is_ok_and(|status| status.agents.is_empty()));
    }
    proved?;
    anyhow::ensure!(
        status?.enforcing,
        "the guard's pins are gone; `sudo agent-guard reload` repairs them"
    );
    Ok("the kernel denied a forbidden read".to_owned())
}

fn denial() -> Check {
    provoke_denial().map_err(|error| {
        // A controller in another process can only pass on its words.
        let known = [support::loads_refused(), support::lsm_inactive(None), support::not_root()];
        let detail = format!("{error:#}");
        known.into_iter().find(|unfit| detail.contains(&unfit.detail)).unwrap_or(Unfit {
            remedy: Remedy::Failed,
            detail,
            fix: "see the daemon's log (`journalctl -u agent-guard`)".to_owned(),
        })
    })
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut checks = Vec::from(support::checks());
    if checks.iter().all(|(_, check)| check.is_ok()) {
        checks.push(("denial", denial()));
    }
    let worst = checks.iter().filter_map(|(_, check)| Some(check.as_ref().err()?.remedy)).min();
    if args.json {
        let entry = |(name, check): &(&str, Check)| match check {
            Ok(detail) => json!({"name": name, "ok": true, "detail": detail, "fix": null}),
            Err(it) => json!({"name": name, "ok": false, "detail": it.detail, "fix": it.fix}),
        };
        let status = worst.map_or(json!("ok"), |remedy| json!(remedy));
        print(json!({"status": status, "checks": checks.iter().map(entry).collect::<Vec<_>>()}))?;
    } else {
        for (name, check) in &checks {
            match check {
                Ok(detail) => print(format_args!("ok    {name:8} {}", printable(detail)))?,
                Err(Unfit { detail, fix, .. }) => {
                    print(format_args!(
                        "FAIL  {name:8} {}\n      fix:     {fix}",
                        printable(detail)
                    ))?;
                }
            }
        }
    }
    Ok(if worst.is_none() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
