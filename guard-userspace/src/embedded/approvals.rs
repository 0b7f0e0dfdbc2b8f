//! The ask tier.

use std::ops::Deref;
use std::path::Path;

use guard_controller::approvals as controller;
pub use guard_controller::approvals::{
    ActiveApproval, ActiveApproval as Standing, CommandSubject, Held, Owner, Subject, Views,
    command_line, inspect, redact,
};
pub use guard_protocol::approvals::{
    Answer, Approved, Call, Config, Listing, Outcome, Pending, Summary, limits,
};
use guard_protocol::services::Request;
use guard_services::{page, telegram};
use serde_json::Value;

/// A handle to the queue and the remembered approvals.
#[derive(Clone)]
pub struct Approvals(controller::Approvals);

impl Deref for Approvals {
    type Target = controller::Approvals;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Approvals {
    /// Loads the approvals kept in `state_dir`.
    pub fn open(state_dir: &Path, config: Config) -> anyhow::Result<Self> {
        controller::Approvals::open(state_dir, config).map(Self)
    }

    /// Starts the web page, Telegram and the clock, on the current tokio runtime.
    pub fn serve(&self, views: Views) {
        let approvals = self.0.clone();
        let answer = move |request| {
            let (approvals, views) = (approvals.clone(), views.clone());
            async move {
                match request {
                    Request::Page(request) => approvals.answer_page(request, &views).await,
                    Request::Telegram(request) => approvals.answer_telegram(request).await,
                    _ => Ok(Value::Null),
                }
            }
        };
        if let Some(listener) = self.bind_page() {
            tokio::spawn(super::run(answer.clone(), |channel| page::run(channel, listener)));
        }
        if self.uses_telegram() {
            tokio::spawn(super::run(answer, telegram::run));
        }
        tokio::spawn(self.0.clone().expire_forever());
    }

    /// The same as [`controller::Approvals::active`].
    pub fn standing(&self, owner: &Owner) -> Vec<Standing> {
        self.active(owner)
    }
}
