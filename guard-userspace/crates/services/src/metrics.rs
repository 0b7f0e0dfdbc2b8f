//! /metrics and /healthz.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use guard_common::maps::Tally;
use guard_common::verdict::{Op, Verdict};
use guard_policy::text::printable;
use guard_protocol::Call;
use guard_protocol::rpc::Channel;
use guard_protocol::services::{Figures, MetricsRequest};
use guard_protocol::services::{GetFaults, GetFigures};
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

/// Within a connection's life, so that the client hears why.
const TIMEOUT: Duration = Duration::from_secs(25);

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

    fn add_denials(&self, figures: &Figures) -> prometheus::Result<()> {
        let labels = ["agent", "policy", "op", "verdict", "role"];
        let denials = self.counter("denials_total", "Operations that weren't allowed.", &labels)?;
        for ((agent, policy), counts) in &figures.denials {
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

    fn add_records(&self, figures: &Figures) -> prometheus::Result<()> {
        let help = "Allowed operations that a policy records.";
        let recorded = self.counter("recorded_total", help, &["agent", "policy", "op", "role"])?;
        for (labels, count) in &figures.recorded {
            recorded.with_label_values(&labels.each_ref().map(|it| printable(it))).inc_by(*count);
        }
        Ok(())
    }

    fn add_policies(&self, figures: &Figures) -> prometheus::Result<()> {
        let each =
            self.gauge("policy_info", "The policies that root provides.", &["policy", "hash"])?;
        let mut all = Sha256::new();
        for (name, hash) in &figures.policies {
            each.with_label_values(&[&printable(name), hash]).set(1);
            all.update(format!("{name} {hash}\n"));
        }
        let set = self.gauge("policy_set_info", "One hash of all those policies.", &["hash"])?;
        set.with_label_values(&[hex::encode(all.finalize())]).set(1);
        Ok(())
    }

    fn add_health(&self, figures: &Figures) -> prometheus::Result<()> {
        let up =
            self.gauge("service_up", "1 while a service that is needed runs.", &["service"])?;
        let restarts =
            self.counter("service_restarts_total", "Restarts of a service.", &["service"])?;
        for &(service, is_up, count) in &figures.services {
            up.with_label_values(&[service.name()]).set(is_up.into());
            restarts.with_label_values(&[service.name()]).inc_by(count);
        }
        let help = "1 if a user's share refused something in the last 5 minutes.";
        let exhausted = self.gauge("share_exhausted", help, &["uid", "share"])?;
        for (uid, share) in &figures.exhausted_shares {
            exhausted.with_label_values(&[&uid.to_string(), share]).set(1);
        }
        Ok(())
    }

    fn render(figures: &Figures) -> prometheus::Result<String> {
        const NONE: &[&str] = &[];
        let page = Page(Registry::new_custom(Some("agent_guard".into()), None)?);
        page.add_denials(figures)?;
        page.add_records(figures)?;
        page.add_policies(figures)?;
        page.add_health(figures)?;
        for (name, help, count) in [
            (
                "events_lost_total",
                "Denials that were counted but left no event.",
                figures.events_lost,
            ),
            ("records_lost_total", "Allowed operations that left no record.", figures.records_lost),
            ("log_errors_total", "Events that couldn't be written to the log.", figures.log_errors),
            (
                "tables_compiled_total",
                "Tables that workers have compiled.",
                figures.tables_compiled,
            ),
        ] {
            page.counter(name, help, NONE)?.with_label_values(NONE).inc_by(count);
        }
        for (name, help, value) in [
            ("agents", "Guarded agents.", figures.agents),
            (
                "frozen_agents",
                "Agents that are stopped until their tables build.",
                figures.frozen_agents,
            ),
            ("enforcing", "1 while the guard is active and pinned.", figures.enforcing.into()),
            ("approvals_pending", "Requests that wait for an answer.", figures.approvals_pending),
        ] {
            page.gauge(name, help, NONE)?.with_label_values(NONE).set(value as i64);
        }
        let modes = page.gauge("agents_by_mode", "Guarded agents in each mode.", &["mode"])?;
        for mode in ["enforce", "audit", "override"] {
            modes.with_label_values(&[mode]).set(figures.modes.get(mode).copied().unwrap_or(0));
        }
        let reloads =
            page.counter("policy_reloads_total", "Reloads of the policies.", &["result"])?;
        reloads.with_label_values(&["ok"]).inc_by(figures.reloads);
        reloads.with_label_values(&["error"]).inc_by(figures.failed_reloads);
        let help = "Known agent programs that run outside the guard.";
        let unguarded = page.gauge("unguarded_agents", help, &["program"])?;
        for (program, count) in &figures.unguarded {
            unguarded.with_label_values(&[program]).set(*count as i64);
        }
        let build = page.gauge("build_info", "The controller's version.", &["version"])?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        TextEncoder::new().encode_to_string(&page.0.gather())
    }
}

/// The lock keeps a flood of clients to one call at a time.
async fn ask<C: Call<Request = MetricsRequest>>(
    controller: &Mutex<Channel>,
    request: C,
) -> Result<C::Reply, (StatusCode, String)> {
    let call = async { controller.lock().await.call(request).await };
    match tokio::time::timeout(TIMEOUT, call).await {
        Ok(answer) => answer.map_err(|error| format!("{error:#}\n")),
        Err(_) => Err("the controller doesn't answer\n".to_owned()),
    }
    .map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why))
}

pub async fn run(controller: Channel, listener: TcpListener) -> anyhow::Result<()> {
    let metrics = async |State(controller): State<Arc<Mutex<Channel>>>| match Page::render(
        &ask(&controller, GetFigures {}).await?,
    ) {
        Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    let health =
        async |State(controller): State<Arc<Mutex<Channel>>>| match &ask(&controller, GetFaults {})
            .await?[..]
        {
            [] => Ok("ok\n"),
            faults => Err((StatusCode::SERVICE_UNAVAILABLE, faults.join("\n") + "\n")),
        };
    crate::announce(&controller).await?;
    let router = Router::new().route("/metrics", get(metrics)).route("/healthz", get(health));
    Ok(crate::listener::serve(listener, router.with_state(Arc::new(Mutex::new(controller))))
        .await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_name_cannot_break_out_of_its_label() {
        let mut counts = [0; Tally::COUNTERS];
        counts[Tally::index(true, Op::Exec as u8, Verdict::Ask as u8)] = 3;
        let denials = [(("main".into(), "a\"} 1\n".into()), counts.into())].into();
        let text = Page::render(&Figures { denials, ..Figures::default() }).unwrap();
        let series: Vec<_> =
            text.lines().filter(|it| it.starts_with("agent_guard_denials")).collect();
        let labels = r#"agent="main",op="exec",policy="a\"} 1\\n",role="subagent",verdict="ask""#;
        assert_eq!(series, [format!("agent_guard_denials_total{{{labels}}} 3")]);
    }
}
