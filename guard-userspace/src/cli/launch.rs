//! Runs discovery for a launch, in a process of its own.
//!
//! A thread that waits for a hung FUSE server can't be killed, and would keep `run` from ending.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use guard_harness::discover::{Findings, discover};
use guard_policy::text::warn;
use guard_policy::{Context, Discovery};
use guard_sys::process::keep_only;
use guard_sys::users::User;

use super::apart::apart;
use super::choice::{as_agent, settings};

/// A launch to look at.
#[derive(Default)]
pub struct Launch {
    pub env: Vec<(OsString, OsString)>,
    /// The program that is about to start. Its tools then need their settings without tokens.
    pub program: Option<OsString>,
}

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
        let (context, settings) = (context.clone(), settings());
        let look = move || as_agent(user, &settings, move || Ok(self.look(&context)));
        let (discovery, notices) = apart(keep_only, look)?;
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
