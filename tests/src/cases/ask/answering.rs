//! Who can answer, and through what.

use super::*;

cases!(
    the_page_answers_with_its_token,
    only_the_owner_and_root_answer,
    a_guarded_process_can_answer_nothing,
    secrets_in_arguments_reach_no_log,
    the_floor_follows_the_configured_port_and_token,
);

const PAGE: &str = "127.0.0.1:9478";
const ALLOW_ALL: &str =
    "[allow]\nwrite = ['/**']\nconnect = ['127.0.0.0/8:*', '[::1]:*', 'unix:/**']";

/// A script that calls the page's API with `key`.
fn curl(path: &str, key: &str, body: Option<&str>) -> String {
    let body = body.map(|body| format!("--json '{body}'")).unwrap_or_default();
    let headers = format!("-H 'Origin: http://{PAGE}' -H 'Authorization: Bearer {key}'");
    format!("curl -sSf {headers} {body} http://{PAGE}/api/{path}")
}

fn sign_in() -> String {
    let link = guard(DEV, &["approvals", "web"]).ok().stdout;
    let ticket = link.trim().strip_prefix(&format!("http://{PAGE}/#")).unwrap();
    let session = shell(DEV, &curl("session", ticket, Some("{}"))).ran().ok().json();
    session["token"].as_str().unwrap().into()
}

fn click_once(token: &str, request: &Request) -> String {
    curl("answer", token, Some(&format!(r#"{{"id":"{}","answer":"once"}}"#, request.text("id"))))
}

fn the_page_answers_with_its_token() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let mut job = Job::sh(&agent, "touch made");
    let (request, token) = (job.request(), sign_in());
    let state = shell(DEV, &curl("state", &token, None)).ran().ok().json();
    let has = |list: &Value, field: &str, value: &str| {
        list.as_array().unwrap().iter().any(|entry| entry[field] == value)
    };
    assert!(has(&state["status"]["agents"], "id", &agent.id), "{state}");
    shell(DEV, &click_once(&token, &request)).ran().ok();
    job.finish().ok();
    assert!(scratch.exists("made"));
}

fn only_the_owner_and_root_answer() {
    let (_scratch, agent) = setup(ASK_TOUCH);
    let mut job = Job::sh(&agent, "touch made");
    let request = job.request();
    assert!(listed(OTHER, "pending", &agent).is_empty());
    for answer in ["allow", "deny"] {
        request.answer_as(OTHER, answer).fails().says("no request");
    }
    request.answer_as(ROOT, "allow").ok();
    job.finish().ok();
    request.answer_as(OTHER, "revoke").fails();
}

fn a_guarded_process_can_answer_nothing() {
    let (scratch, agent) = setup(ASK_TOUCH);
    let mut job = Job::sh(&agent, "touch made");
    let (request, token) = (job.request(), sign_in());
    let id = request.text("id");

    // Each has the person's uid, every grant, and even the page's token.
    let granted = Agent::new(&scratch).rules(ALLOW_ALL);
    for helper in [&granted, &Agent::new(&scratch).flags(&["--audit"])] {
        for call in [format!("allow {id}"), "web".into(), "list".into()] {
            helper.sh(&format!("agent-guard approvals {call}")).fails();
        }
    }
    granted.sh(&click_once(&token, &request)).fails();
    let mut pair = Pair::new(&granted, &scratch);
    for address in [PAGE, "0.0.0.0:9478", "[::ffff:127.0.0.1]:9478", daemon::CONTROL_SOCKET] {
        pair.refuses(Call::Connect(address.into()), &[Errno::ACCESS, Errno::PERM]);
    }

    assert_eq!(pending(&agent)[0].text("id"), id);
    request.answer("deny");
    job.finish().exits(KILLED);
}

fn secrets_in_arguments_reach_no_log() {
    let (_scratch, agent) = setup("[ask]\ncommand = ['true *']\n[deny]\ncommand = ['false *']");
    let mut job = Job::sh(&agent, "env true --password hunter2; env false API_TOKEN=hunter2");
    let request = job.request();
    guard(DEV, &["approvals", "list"]).says("--password [redacted]").never_says("hunter2");
    guard(DEV, &["approvals", "list", "--reveal"]).says("--password hunter2");
    request.answer("allow");
    job.finish().exits(KILLED).never_says("hunter2");
    wait_until("both events", || agent.logged().len() == 2);
    assert!(agent.logged().iter().all(|event| event.target.ends_with("[redacted]")));
    let logs = format!("/var/log/agent-guard /var/lib/agent-guard {STATE_DIR}");
    shell(ROOT, &format!("grep -r hunter2 {logs}")).ran().exits(1);
}

fn the_floor_follows_the_configured_port_and_token() {
    let scratch = Scratch::new();
    let token = format!("{STATE_DIR}/bot.token");
    sh(&format!("umask 077; echo 1:guest-bot-token > {token}"));
    let telegram = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let _daemon = Daemon::with_config(&format!(
        "[approvals]\nweb = '[::1]:9500'\n[approvals.telegram]\ntoken_file = '{token}'
         chat = 1\nusers = [1]\napi_url = 'http://{}'",
        telegram.local_addr().unwrap()
    ));
    // File modes don't stop an agent that is root; the floor must.
    let root = Agent::new(&scratch).rules(ALLOW_ALL).called_by(ROOT).flags(&["--allow-root"]);
    let mut pair = Pair::new(&root, &scratch);
    for call in [
        Call::Read(token),
        Call::Connect("[::1]:9500".into()),
        Call::Create("/var/lib/agent-guard/approvals.json.new".into()),
    ] {
        pair.refuses(call, &[Errno::ACCESS, Errno::PERM]);
    }

    // A failing Telegram is reported without the token, and the terminal still answers.
    let mut job = Job::sh(&Agent::new(&scratch).rules(ASK_TOUCH), "touch made");
    let request = job.request();
    drop(telegram.accept().unwrap());
    drop(telegram);
    wait_until("the report", || daemon::stderr().contains("requests don't reach Telegram"));
    assert!(!daemon::stderr().contains("guest-bot-token"));
    request.answer("allow --once");
    job.finish().ok();
}
