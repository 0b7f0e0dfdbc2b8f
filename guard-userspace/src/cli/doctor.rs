//! `agent-guard doctor`.

use std::process::ExitCode;

use serde_json::json;

use super::bootloader;
use super::options::print;
use crate::cli::transient::connect_or_start;
use guard_enforcer::support::{self, Check, Remedy, Unfit};
use guard_policy::text::printable;
use guard_protocol::calls;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Turn the BPF security module on from the next boot, after showing the change and asking
    #[arg(long, conflicts_with = "json")]
    fix: bool,
    /// Don't ask
    #[arg(long, requires = "fix")]
    yes: bool,
}

/// Returns what the controller says about its speed.
fn provoke_denial() -> anyhow::Result<String> {
    let (mut client, controller) = connect_or_start()?;
    let speed = client.call(calls::Prove {});
    let status = guard_protocol::ask(calls::GetStatus {});
    if let Some(controller) = controller {
        controller.release(status.as_ref().is_ok_and(|status| status.agents.is_empty()));
    }
    let speed = speed?;
    anyhow::ensure!(
        status?.enforcing,
        "the guard's pins are gone; `sudo agent-guard reload` repairs them"
    );
    Ok(speed)
}

fn live_checks() -> Vec<(&'static str, Check)> {
    match provoke_denial() {
        Ok(speed) => {
            let denial = ("denial", Ok("the kernel denied a forbidden read".to_owned()));
            vec![denial, ("speed", Ok(speed))]
        }
        Err(error) => {
            let detail = format!("{error:#}");
            let fix = "see the daemon's log (`journalctl -u agent-guard`)".to_owned();
            let unfit = error.downcast().ok();
            vec![("denial", Err(unfit.unwrap_or(Unfit { remedy: Remedy::Failed, detail, fix })))]
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut checks = Vec::from(support::checks());
    if checks.iter().all(|(_, check)| check.is_ok()) {
        checks.extend(live_checks());
    }
    // Nothing else needs them, so lacking them is no failure.
    let containers = match crate::containers::lacking(super::options::sudo_user()?.as_ref())? {
        Some(steps) => format!("`--with containers` needs this first: {steps}"),
        None => "`--with containers` has all that it needs".into(),
    };
    checks.push(("docker", Ok(containers)));
    let lacks_lsm = |(name, check): &(&str, Check)| {
        ["lsm", "denial"].contains(name)
            && check.as_ref().is_err_and(|it| it.remedy == Remedy::NeedsReboot)
    };
    if args.fix && checks.iter().any(lacks_lsm) {
        return bootloader::enable_bpf_lsm(args.yes);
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
