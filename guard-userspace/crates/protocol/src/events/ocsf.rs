//! An event in the Open Cybersecurity Schema Framework: <https://schema.ocsf.io>.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::Event;

const VERSION: &str = "1.8.0";

/// The `uid` of each class. Its thousands are the category.
const BASE_EVENT: u32 = 0;
const FILE_ACTIVITY: u32 = 1001;
const PROCESS_ACTIVITY: u32 = 1007;
const ENTITY_MANAGEMENT: u32 = 3004;
const NETWORK_ACTIVITY: u32 = 4001;
const HTTP_ACTIVITY: u32 = 4002;
const APPLICATION_LIFECYCLE: u32 = 6002;
/// The activities of `HTTP_ACTIVITY`, from 1.
const METHODS: [&str; 9] =
    ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];
/// In any enumeration.
const OTHER: u32 = 99;

fn file(path: &str) -> Value {
    let name = path.trim_end_matches('/').rsplit('/').next();
    json!({"path": path, "name": name, "type_id": if path.ends_with('/') { 2 } else { 0 }})
}

fn endpoint(target: &str) -> Value {
    let parts = target.rsplit_once(':').filter(|_| !target.starts_with("unix:"));
    match parts.and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?))) {
        Some((host, port)) => match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => json!({"ip": ip, "port": port}),
            Err(_) => json!({"hostname": host, "port": port}),
        },
        None => json!({"name": target}),
    }
}

/// The class, its activity, and the attributes that only this class has.
fn classify(event: &Event) -> (u32, u32, Value) {
    let Event { agent, op, target, pid, .. } = event;
    let answer = || json!({"entity": {"name": target, "type": op, "type_id": OTHER}});
    match (&*event.verdict, &**op) {
        ("started", _) => {
            (APPLICATION_LIFECYCLE, 3, json!({"app": {"name": agent, "uid": target}}))
        }
        ("ended", _) => (APPLICATION_LIFECYCLE, 4, json!({"app": {"name": agent, "uid": target}})),
        ("approved" | "approved_once", _) => (ENTITY_MANAGEMENT, 1, answer()),
        ("revoked", _) => (ENTITY_MANAGEMENT, 4, answer()),
        ("refused", _) => (ENTITY_MANAGEMENT, OTHER, answer()),
        (_, "read") => (FILE_ACTIVITY, 2, json!({"file": file(target)})),
        (_, "write") => (FILE_ACTIVITY, 3, json!({"file": file(target)})),
        (_, "delete") => (FILE_ACTIVITY, 4, json!({"file": file(target)})),
        (_, "exec") => {
            (PROCESS_ACTIVITY, 1, json!({"process": {"pid": pid, "file": file(target)}}))
        }
        (_, "command") => {
            (PROCESS_ACTIVITY, 1, json!({"process": {"pid": pid, "cmd_line": target}}))
        }
        (_, "connect") => (NETWORK_ACTIVITY, 1, json!({"dst_endpoint": endpoint(target)})),
        (_, "listen") => {
            let port = target.parse::<u16>().ok();
            (NETWORK_ACTIVITY, 7, json!({"dst_endpoint": {"hostname": event.host, "port": port}}))
        }
        (_, "request") => {
            let (method, url) = target.split_once(' ').unwrap_or_default();
            let activity = METHODS.iter().zip(1..).find(|(it, _)| **it == method).map(|it| it.1);
            let request =
                json!({"http_method": activity.map(|_| method), "url": {"url_string": url}});
            (HTTP_ACTIVITY, activity.unwrap_or(OTHER), json!({"http_request": request}))
        }
        _ => (BASE_EVENT, OTHER, json!({})),
    }
}

/// Its `action_id`, `disposition_id` and `severity_id`.
fn outcome(verdict: &str) -> [u32; 3] {
    match verdict {
        "deny" => [2, 2, 3],
        "ask" => [2, 23, 2],
        "would_deny" => [3, 15, 2],
        "approved" | "approved_once" => [1, 8, 1],
        "refused" => [2, 25, 1],
        "revoked" => [2, 24, 1],
        _ => [1, 1, 1],
    }
}

/// The schema has no null.
fn prune(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, it| !it.is_null());
        fields.values_mut().for_each(prune);
    }
}

/// `unmapped` has the whole event, so nothing is lost.
pub fn ocsf(event: &Event) -> Value {
    let ((class, activity, mut all), [action, disposition, severity]) =
        (classify(event), outcome(&event.verdict));
    let exe = (!event.exe.is_empty()).then(|| file(&event.exe));
    let common = json!({
        "class_uid": class,
        "category_uid": class / 1000,
        "activity_id": activity,
        "activity_name": (activity == OTHER).then(|| format!("{} {}", event.verdict, event.op)),
        "type_uid": class * 100 + activity,
        "time": event.unix_time().as_millis() as u64,
        "message": event.headline(),
        "count": (event.count > 0).then_some(event.count),
        "action_id": action,
        "disposition_id": disposition,
        "severity_id": severity,
        "device": {"hostname": event.host, "type_id": 0},
        "actor": {
            "app_name": (!event.agent.is_empty()).then(|| event.actor()),
            "user": {"uid": event.uid.to_string()},
            "process": (event.pid != 0).then(|| json!({"pid": event.pid, "file": exe})),
        },
        "policy": (!event.policy.is_empty()).then(|| json!({"name": event.policy, "uid": event.policy_hash})),
        "metadata": {
            "version": VERSION,
            "profiles": ["host", "security_control"],
            "product": {"name": "agent-guard", "version": env!("CARGO_PKG_VERSION")},
        },
        "unmapped": event,
    });
    common.as_object().into_iter().flatten().for_each(|(name, value)| all[name] = value.clone());
    prune(&mut all);
    all
}

/// `deploy/check` validates the same lines against the published schema.
#[cfg(test)]
#[test]
fn each_kind_of_event_is_written_as_its_valid_sample() {
    let samples = include_str!("ocsf.jsonl");
    let again = |line| {
        let mut sample: Value = serde_json::from_str(line).unwrap();
        let mut written = ocsf(&serde_json::from_value(sample["unmapped"].take()).unwrap());
        written["metadata"]["product"]["version"] = "0".into();
        format!("{written}\n")
    };
    let written = String::from_iter(samples.lines().map(again));
    assert!(written == samples, "they are now:\n{written}");
}
