//! Runs discovery for a launch, in a process of its own.
//!
//! A thread that waits for a hung FUSE server can't be killed, and would keep `run` from ending.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use guard_harness::discover::{Findings, discover};
use guard_policy::text::warn;
use guard_policy::{Context, Discovery, has_given_up};
use guard_sys::process::{fork, keep_only};
use guard_sys::users::User;
use rustix::process::{Pid, WaitOptions, waitpid};

use super::choice::{as_agent, settings};

/// A launch to look at.
#[derive(Default)]
pub struct Launch {
    pub env: Vec<(OsString, OsString)>,
    /// The program that is about to start. Its tools then need their settings without tokens.
    pub program: Option<OsString>,
}

/// What was found with its notices, and whether a thread still waits for a filesystem.
type Report = (Result<(Discovery, Vec<String>), String>, bool);

impl Launch {
    /// One that the caller could make from here.
    pub fn of_caller() -> Self {
        Self { env: std::env::vars_os().collect(), program: None }
    }

    pub fn discover(
        self,
        user: Option<&User>,
        context: &Context,
    ) -> anyhow::Result<Arc<Discovery>> {
        let (reader, writer) = io::pipe()?;
        let (context, settings) = (context.clone(), settings());
        let (pid, reader) = fork(reader, move || {
            let tell = || {
                let mut writer = keep_only(writer.into())?;
                let found = as_agent(user, &settings, move || Ok(self.look(&context)));
                let report: Report = (found.map_err(|it| format!("{it:#}")), has_given_up());
                writer.write_all((serde_json::to_string(&report)? + "\n").as_bytes())
            };
            tell().is_err().into()
        })
        .context("starting a process")?;

        let mut line = String::new();
        BufReader::new(reader).read_line(&mut line)?;
        let (found, is_stuck): Report =
            serde_json::from_str(&line).context("looking at your tools' settings")?;
        if !is_stuck {
            let _ = waitpid(Pid::from_raw(pid), WaitOptions::empty());
        }
        let (discovery, notices) = found.map_err(|error| anyhow!(error))?;
        notices.iter().for_each(|notice| warn(notice));
        Ok(discovery.into())
    }

    fn look(self, context: &Context) -> (Discovery, Vec<String>) {
        let Findings { mut discovery, copies, mut notices } =
            discover(context, self.env, self.program.as_deref());
        for copy in copies.iter().filter(|_| self.program.is_some()) {
            let Err(error) = copy.save() else { continue };
            for lost in discovery.stand_ins.extract_if(.., |it| Path::new(&it.copy) == copy.path) {
                notices.push(format!(
                    "the agent's tools go without the settings in {}: writing {}: {error}",
                    lost.original, lost.copy
                ));
            }
        }
        (discovery, notices)
    }
}
