//! `agent-guard clean`.

use std::process::ExitCode;

use anyhow::ensure;
use guard_harness::stores;

use super::changes::become_owner;
use super::choice::as_agent;
use super::launch::patient_settings;
use super::options::{counted, home_of, is_guarded, print, sudo_user};
use crate::containers;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(Args {}: Args) -> anyhow::Result<ExitCode> {
    ensure!(!is_guarded(), "other agents use these caches too: run it outside the guard");
    let user = sudo_user()?;
    let (home, settings) = (home_of(user.as_ref())?, patient_settings());
    let caches = home.clone();
    let bytes = as_agent(user.as_ref(), &settings, move || Ok(stores::clean(&caches)?))?;
    print(format_args!("Emptied the agents' caches, which took {} MiB.", bytes.div_ceil(1 << 20)))?;
    become_owner(user.as_ref(), &home)?;
    if let busy @ 1.. = containers::clean(&home)? {
        print(format_args!("The images of {} stay.", counted(busy, "running agent")))?;
    }
    Ok(ExitCode::SUCCESS)
}
