//! Rules for requests, in each layer and command.

use std::sync::Mutex;

use http_body_util::BodyExt;
use http_body_util::channel::Channel;

use super::*;

cases!(
    only_the_allowed_requests_reach_the_server,
    an_asked_request_waits_for_its_answer,
    the_ceiling_and_a_subagent_only_narrow,
    an_audit_is_learned_from_and_requests_are_recorded,
    an_attached_agent_has_rules_and_credentials,
    a_reply_is_streamed_and_an_upgrade_passes,
);

const OPEN: &str =
    "allow.request = ['GET https://a.test/open/**', '{GET,POST} http://localhost:7443/jobs/*']";

fn only_the_allowed_requests_reach_the_server() {
    let (web, scratch, agent) = setup(&format!("{OPEN}\nallow.connect = ['b.test:443']"));
    let allowed = format!(
        "{CURL} -v https://a.test/open/1?x=1; {CURL} --http1.1 https://a.test/open/@s%2fn; {CURL} -d x http://localhost:7443/jobs/1"
    );
    agent.sh(&allowed).ok().says("issuer: CN=agent-guard").says("HTTP/2 200");
    // Only the hosts of such rules are decrypted, and only the agent trusts the CA, only for those.
    let constraints = "openssl x509 -in $NODE_EXTRA_CA_CERTS -noout -ext nameConstraints";
    agent
        .sh(&format!("{CURL} -v https://b.test/; {constraints}"))
        .ok()
        .says("the tests' CA")
        .says("DNS:a.test")
        .never_says("DNS:b.test");
    assert_eq!(web.served().len(), 4);

    let refused = [
        "https://a.test/closed?token=hunter2",
        "--http1.1 -d x https://a.test/open/1",
        "-X PUT http://127.0.0.1:7443/jobs/1",
    ];
    let ran =
        agent.sh(&refused.map(|it| format!("if {CURL} {it}; then exit 1; fi")).join("\n")).ok();
    ran.says("error: 403")
        .says("agent-guard: deny request GET https://a.test/closed")
        .says("request 'GET https://a.test/closed'")
        .never_says("hunter2");
    assert_eq!(web.served(), [""; 0]);
    let targets = [
        "GET https://a.test/closed",
        "POST https://a.test/open/1",
        "PUT http://localhost:7443/jobs/1",
    ];
    assert_eq!(told(&agent), targets.map(|it| format!("deny request {it}")));
    assert_eq!(agent.events()[0].exe, "/usr/bin/curl");
    unguarded(&scratch, &refused.map(|it| format!("{CURL} {it}")).join("\n"));
    sh("curl -s 127.0.0.1:9477/metrics")
        .lines()
        .find(|it| it.contains(&agent.id) && it.contains("op=\"request\"") && it.ends_with(" 3"))
        .unwrap();

    let _daemon = Daemon::own();
    let job = Job::sh(&agent, &format!("{WAIT}; at allowed; {CURL} https://a.test/closed"));
    wait_until("the agent", || scratch.exists("allowed.reached"));
    let explain = || guard(DEV, &["explain", "--agent", &agent.id, "request", targets[0]]);
    explain().fails();
    guard(DEV, &["allow", "--agent", &agent.id, "request", targets[0]]).ok();
    explain().ok();
    scratch.write("allowed", "");
    job.finish().ok().says("served GET a.test /closed");
    // The real server is verified.
    agent
        .env("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt")
        .sh(&allowed)
        .fails()
        .says("502")
        .says("UnknownIssuer");
}

fn an_asked_request_waits_for_its_answer() {
    let (web, _scratch, agent) = setup("ask.request = ['POST https://a.test/jobs/*']");
    let _daemon = Daemon::own();
    let post = |name: &str| format!("{CURL} -d body https://a.test/jobs/{name}");
    let job = Job::sh(
        &agent,
        &format!("{0}; {0} || {1}; {1}; {2}; {3}", post("a"), post("b"), post("c"), post("d")),
    );
    let first = asked(&agent, "POST https://a.test/jobs/a");
    assert_eq!(web.served(), [""; 0]);
    first.answer("allow --once");
    asked(&agent, "POST https://a.test/jobs/a").answer("deny");
    asked(&agent, "POST https://a.test/jobs/b").answer("allow");
    let id = asked(&agent, "POST https://a.test/jobs/c").text("id").to_owned();
    guard(DEV, &["approvals", "allow", &id, "--pattern", "POST https://a.test/jobs/**"]).ok();
    job.finish().ok().says("was denied");
    let seen = web.take();
    assert_eq!(
        Vec::from_iter(seen.iter().map(|it| it.uri().path())),
        ["a", "b", "b", "c", "d"].map(|it| format!("/jobs/{it}"))
    );
    assert!(seen.iter().all(|it| it.body() == "body"));
}

fn the_ceiling_and_a_subagent_only_narrow() {
    let (web, scratch, agent) = setup(&format!("{OPEN}\nallow.connect = ['b.test:443']"));
    let daemon = Daemon::own();
    daemon.write(
        "ceiling.toml",
        &format!("{}[deny]\nrequest = ['* https://a.test/open/admin/**']", ALLOW_EVERYTHING),
    );
    guard(ROOT, &["reload"]).ok();
    let narrow = "version = 1\ndefault = { read = 'allow', write = 'allow', exec = 'allow' }
        allow.request = ['* https://a.test/{open/sub,closed}', 'GET https://b.test/sub']";
    scratch.write("sub.toml", narrow);
    let each = "for it in a.test/{open/{1,sub,ADMIN/x},closed} b.test/{1,sub}; do curl -so /dev/null -w '%{http_code} ' https://$it; done; echo";
    scratch.write("each", each);
    let ran =
        agent.sh("bash each; agent-guard run --subagent s --policy ./sub.toml -- bash each").ok();
    assert_eq!(ran.stdout, "200 200 403 403 200 200 \n403 200 403 403 403 200 \n");
    assert_eq!(web.served().len(), 6);
    let events = agent.events();
    assert_eq!(events[0].policy, "ceiling");
    assert_eq!(events.iter().filter(|it| it.subagent.as_deref() == Some("s")).count(), 4);
}

fn an_audit_is_learned_from_and_requests_are_recorded() {
    let (web, scratch, agent) = setup(&format!("{OPEN}\nrecord.request = ['* https://a.test/**']"));
    let work = format!("{CURL} https://a.test/open/1; {CURL} -d x https://a.test/jobs");
    agent.clone().flags(&["--audit"]).sh(&work).ok();
    assert_eq!(
        (web.served().len(), told(&agent)),
        (2, vec!["would_deny request POST https://a.test/jobs".into()])
    );
    let records = Vec::from_iter(
        agent.activity().into_iter().filter(|it| it.op == "request").map(|it| it.target),
    );
    assert_eq!(records, ["GET https://a.test/open/1", "POST https://a.test/jobs"]);

    let events = scratch.write(
        "~/events.jsonl",
        guard(DEV, &["events", "--json", "--agent", &agent.id]).ok().stdout,
    );
    let learn = ["learn", "--policy", agent.policy.as_ref().unwrap(), &events];
    let proposal = command(DEV, &["agent-guard"])
        .args(learn)
        .current_dir(&scratch.workspace)
        .ran()
        .ok()
        .says("\"POST https://a.test/jobs\"");
    agent.policy(&proposal.stdout).sh(&work).ok();
}

fn an_attached_agent_has_rules_and_credentials() {
    let (web, scratch, agent) =
        setup(&format!("{OPEN}\ncredentials.KEY = {{ from = 'file:~/key', hosts = ['a.test'] }}"));
    scratch.write("~/key", "\u{feff}hunter2hunter2\r\n");
    let (cgroup, variables) = (format!("/sys/fs/cgroup/{}", agent.id), "/etc/agent.env");
    let attach = format!(
        "--agent {} --user dev --workspace {} --policy {}",
        agent.id,
        scratch.workspace,
        agent.policy.as_ref().unwrap()
    );
    // From inside, as a unit does it.
    sh(&format!(
        "mkdir {cgroup}; echo $$ >{cgroup}/cgroup.procs; SSL_CERT_FILE={AUTHORITY} exec agent-guard attach --cgroup {cgroup} {attach} --environment-file {variables}"
    ));
    let work = format!(
        "set -a; . {variables}; env; cat /home/dev/key; {CURL} -H \"x-api-key: $KEY\" https://a.test/{{open,closed}}"
    );
    let inside = format!(
        "echo $$ >{cgroup}/cgroup.procs; exec setpriv --reuid dev --regid dev --clear-groups bash -c \"$0\""
    );
    let ran = command(ROOT, &["bash", "-c", &inside, &work]).ran();
    sh(&format!("agent-guard detach {}; rmdir {cgroup}", agent.id));
    ran.says("served GET a.test /open")
        .says("deny request GET https://a.test/closed")
        .never_says("hunter2");
    assert_eq!(
        Vec::from_iter(web.take().iter().map(|it| header(it, "x-api-key"))),
        ["hunter2hunter2"]
    );
}

fn a_reply_is_streamed_and_an_upgrade_passes() {
    let open = Mutex::new(Vec::new());
    // A stream ends only once its reader has asked for that.
    let mut web = Web::start(&NAMES, move |request| {
        if request.uri().path() == "/end" {
            open.lock().unwrap().clear();
            return reply(200, "");
        }
        let (mut sender, body) = Channel::new(1);
        sender.try_send(hyper::body::Frame::data("data: first\n\n".into())).unwrap();
        open.lock().unwrap().push(sender);
        Reply::new(body.boxed())
    });
    let rules = "allow.request = ['GET https://a.test/*', 'GET http://b.test:7000/socket']\ncredentials.KEY.hosts = ['a.test']";
    let agent = trusting(Agent::new(&Scratch::new()).rules(rules)).env("KEY", "hunter2hunter2");
    let stream = format!(
        "{CURL} -N $version -H \"x-api-key: $KEY\" https://a.test/events | {{ read -r line; echo $line; {CURL} https://a.test/end; cat; }}"
    );
    let ran = agent
        .sh(&format!("set -o pipefail; for version in --http1.1 --http2; do {stream}; done"))
        .ok();
    assert_eq!(ran.stdout.matches("data: first").count(), 2);

    let server = r#"use IO::Socket; $c = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7000", Listen => 1, ReuseAddr => 1)->accept;
        1 while <$c> =~ /\S/; print $c "HTTP/1.1 101 Yes\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n"; print $c uc <$c>"#;
    web.serve(&format!("exec perl -e '{server}'"), 7000);
    let client = r"exec 3<>/dev/tcp/b.test/7000; printf 'GET /socket HTTP/1.1\r\nHost: b.test\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n' >&3
        read -r status <&3; echo both ways >&3; cat <&3";
    agent.sh(client).ok().says("BOTH WAYS");
}
