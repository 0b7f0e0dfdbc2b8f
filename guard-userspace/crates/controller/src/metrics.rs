//! /metrics and /healthz.

use std::collections::BTreeMap;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use guard_common::maps::Tally;
use guard_common::verdict::{Op, Verdict};
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use sha2::{Digest, Sha256};

use crate::controller::Handle;
use guard_policy::text::printable;

/// Everything that a scrape reports, at one moment.
#[derive(Default)]
pub struct Figures {
    /// By agent and policy.
    pub denials: BTreeMap<(String, String), [u64; Tally::COUNTERS]>,
    pub events_lost: u64,
    pub log_errors: u64,
    pub agents: usize,
    pub enforcing: bool,
    pub reloads: u64,
    pub failed_reloads: u64,
    pub approvals_pending: usize,
    /// Hashes by name.
    pub policies: BTreeMap<String, String>,
    pub unguarded: Vec<(&'static str, u64)>,
}

struct Page(Registry);

impl Page {
    fn counter(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
    ) -> prometheus::Result<IntCounterVec> {
        let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }

    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<IntGaugeVec> {
        let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }
}

impl Figures {
    fn add_denials(&self, page: &Page) -> prometheus::Result<()> {
        let labels = ["agent", "policy", "op", "verdict", "role"];
        let denials = page.counter("denials_total", "Operations that weren't allowed.", &labels)?;
        for ((agent, policy), counts) in &self.denials {
            let policy = printable(policy);
            for (subagent, role) in [(false, "agent"), (true, "subagent")] {
                for (op, verdict) in
                    Op::ALL.iter().flat_map(|&op| Verdict::REPORTED.map(|it| (op, it)))
                {
                    let count = counts[Tally::index(subagent, op as u8, verdict as u8)];
                    if count > 0 {
                        let labels = [agent, &policy, op.name(), verdict.name(), role];
                        denials.with_label_values(&labels).inc_by(count);
                    }
                }
            }
        }
        Ok(())
    }

    fn add_policies(&self, page: &Page) -> prometheus::Result<()> {
        let each =
            page.gauge("policy_info", "The policies that root provides.", &["policy", "hash"])?;
        let mut all = Sha256::new();
        for (name, hash) in &self.policies {
            each.with_label_values(&[&printable(name), hash]).set(1);
            all.update(format!("{name} {hash}\n"));
        }
        let set = page.gauge("policy_set_info", "One hash of all those policies.", &["hash"])?;
        set.with_label_values(&[hex::encode(all.finalize())]).set(1);
        Ok(())
    }

    pub fn render(&self) -> prometheus::Result<String> {
        const NONE: &[&str] = &[];
        let page = Page(Registry::new_custom(Some("agent_guard".into()), None)?);
        self.add_denials(&page)?;
        self.add_policies(&page)?;
        for (name, help, count) in [
            ("events_lost_total", "Denials that were counted but left no event.", self.events_lost),
            ("log_errors_total", "Events that couldn't be written to the log.", self.log_errors),
        ] {
            page.counter(name, help, NONE)?.with_label_values(NONE).inc_by(count);
        }
        for (name, help, value) in [
            ("agents", "Guarded agents.", self.agents),
            ("enforcing", "1 while the guard is active and pinned.", self.enforcing.into()),
            ("approvals_pending", "Requests that wait for an answer.", self.approvals_pending),
        ] {
            page.gauge(name, help, NONE)?.with_label_values(NONE).set(value as i64);
        }
        let reloads =
            page.counter("policy_reloads_total", "Reloads of the policies.", &["result"])?;
        reloads.with_label_values(&["ok"]).inc_by(self.reloads);
        reloads.with_label_values(&["error"]).inc_by(self.failed_reloads);
        let help = "Known agent programs that run outside the guard.";
        let unguarded = page.gauge("unguarded_agents", help, &["program"])?;
        for (program, count) in &self.unguarded {
            unguarded.with_label_values(&[program]).set(*count as i64);
        }
        let build = page.gauge("build_info", "The controller's version.", &["version"])?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        TextEncoder::new().encode_to_string(&page.0.gather())
    }
}

pub fn routes(controller: Handle) -> Router {
    let metrics = async |State(controller): State<Handle>| {
        let figures = controller.lock().figures();
        match figures.render() {
            Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        }
    };
    let health = async |State(controller): State<Handle>| match controller.lock().is_enforcing() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not enforcing\n"),
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .with_state(controller)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_name_cannot_break_out_of_its_label() {
        let mut counts = [0; Tally::COUNTERS];
        counts[Tally::index(true, Op::Exec as u8, Verdict::Ask as u8)] = 3;
        let denials = [(("main".into(), "a\"} 1\n".into()), counts)].into();
        let text = Figures { denials, ..Figures::default() }.render().unwrap();
        let series: Vec<_> =
            text.lines().filter(|it| it.starts_with("agent_guard_denials")).collect();
        let labels = r#"agent="main",op="exec",policy="a\"} 1\\n",role="subagent",verdict="ask""#;
        assert_eq!(series, [format!("agent_guard_denials_total{{{labels}}} 3")]);
    }
}
