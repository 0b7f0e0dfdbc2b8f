//! Asks a real Prometheus each query of the dashboards, after deploy/test/guest/monitoring.sh
//! has made known things happen on both hosts.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::lab::{Host, deploy_dir};

/// Several rounds of scraping and of evaluating the rules.
const TIMEOUT: Duration = Duration::from_secs(300);

/// What Grafana would substitute with every filter on "All".
const VARIABLES: [(&str, &str); 5] = [
    ("$host", ".+"),
    ("$agent", ".+"),
    ("$verdict", ".+"),
    ("$__range", "1h"),
    ("$__interval", "1h"),
];

/// Each panel's series, as label values and a value. Hashes are left out.
const EXPECTED: [(&str, &str); 29] = [
    ("Enforcing", "=2"),
    ("Not enforcing", "=1"),
    ("Guarded agents", "=2"),
    ("Unguarded agents", "=1"),
    ("Approvals", "=2"),
    ("Policy sets", "=2"),
    ("Failed reloads", "=1"),
    ("Lost events", "=0"),
    ("Protected hosts", "dev-1=1 dev-2=0 off=0"),
    ("Agents by mode", "dev-1,enforce=1 dev-2,enforce=1"),
    ("Denials by verdict", "ask=2 deny=11 would_deny=2"),
    ("Guarded agents by host", "dev-1=1 dev-2=1"),
    ("Hosts", "dev-1=1 dev-2=1 off=0"),
    ("Unguarded agents by host", "dev-2,codex=1"),
    ("Policy hashes", "dev-1=1 dev-2=1"),
    ("Versions", concat!(env!("CARGO_PKG_VERSION"), "=2")),
    ("By host", "dev-1=7 dev-2=8"),
    ("By agent", "builder=13 trial=2"),
    ("By operation", "read=11 write=4"),
    ("By role", "agent=11 subagent=4"),
    ("Operations over time", "read=11 write=4"),
    ("Policies over time", "fleet=15"),
    ("Allowed by agent", "builder=2"),
    ("Allowed by role", "agent=2"),
    ("Blocked by agent", "builder=13"),
    ("Blocked by role", "agent=9 subagent=4"),
    ("Allowed", "write=2"),
    ("Blocked", "read=9 write=4"),
    ("Lost records", "=0"),
];

pub fn check(host: &Host) -> Result<()> {
    let queries = queries()?;
    let titles = queries.iter().map(|(title, _)| title.as_str());
    ensure!(titles.eq(EXPECTED.map(|(title, _)| title)), "every panel needs an expected result");

    let deadline = Instant::now() + TIMEOUT;
    loop {
        let wrong: Vec<_> = (ask(host, &queries)?.into_iter().zip(EXPECTED))
            .filter(|(answer, (_, expected))| answer != expected)
            .map(|(answer, (title, expected))| format!("{title}: {answer:?}, not {expected:?}"))
            .collect();
        if wrong.is_empty() {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "{}", wrong.join("\n"));
        thread::sleep(Duration::from_secs(5));
    }
}

/// The title and query of every Prometheus panel.
fn queries() -> Result<Vec<(String, String)>> {
    let mut queries = Vec::new();
    for name in ["fleet", "blocked", "activity"] {
        let path = deploy_dir().join(format!("grafana/dashboards/{name}.json"));
        let dashboard: Value = serde_json::from_slice(&fs::read(path)?)?;
        for panel in list(&dashboard["panels"])? {
            if panel["datasource"]["type"] != "prometheus" {
                continue;
            }
            for target in list(&panel["targets"])? {
                // With its fallback, a query for a metric that doesn't exist would pass as 0.
                let query = text(&target["expr"])?.trim_end_matches(" or vector(0)").to_owned();
                let query = VARIABLES.iter().fold(query, |q, (name, value)| q.replace(name, value));
                queries.push((text(&panel["title"])?.to_owned(), query));
            }
        }
    }
    Ok(queries)
}

fn ask(host: &Host, queries: &[(String, String)]) -> Result<Vec<String>> {
    let request = |(_, query): &(String, String)| {
        format!("-sS --data-urlencode 'query={query}' http://127.0.0.1:9090/api/v1/query")
    };
    let requests: Vec<_> = queries.iter().map(request).collect();
    let replies = host.shell(&format!("curl {}", requests.join(" --next ")))?;
    let replies = serde_json::Deserializer::from_str(&replies).into_iter::<Value>();
    let answers = replies.map(|reply| summarise(&reply?)).collect::<Result<Vec<_>>>()?;
    ensure!(answers.len() == queries.len(), "Prometheus left a query unanswered");
    Ok(answers)
}

fn summarise(reply: &Value) -> Result<String> {
    ensure!(reply["status"] == "success", "Prometheus refused a query: {reply}");
    let mut all = Vec::new();
    for series in list(&reply["data"]["result"])? {
        let labels = series["metric"].as_object().context("a series without labels")?;
        let labels = labels.iter().filter(|(name, _)| *name != "hash").map(|(_, v)| text(v));
        let labels = labels.collect::<Result<Vec<_>>>()?.join(",");
        let value: f64 = text(&series["value"][1])?.parse()?;
        // increase() stretches a short series by up to its sampling interval.
        all.push(format!("{labels}={}", value.floor()));
    }
    all.sort();
    Ok(all.join(" "))
}

fn list(value: &Value) -> Result<&Vec<Value>> {
    value.as_array().with_context(|| format!("not a list: {value}"))
}

fn text(value: &Value) -> Result<&str> {
    value.as_str().with_context(|| format!("not a string: {value}"))
}
