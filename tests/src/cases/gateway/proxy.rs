//! A company's proxy, on a machine where outside names don't resolve.

use super::*;

cases!(host_rules_hold_through_a_proxy_whose_password_the_agent_never_sees);

const PROXY: &str = "http://me:hunter2@127.0.0.1:3128";
const LOG: &str = "/run/guard-tests/tinyproxy.log";

fn host_rules_hold_through_a_proxy_whose_password_the_agent_never_sees() {
    let rules = "allow.connect = ['a.test:{80,443}']\nallow.request = ['GET https://b.test/open']";
    let (mut web, scratch, agent) = setup(rules);
    let config = format!(
        "Port 3128\nListen 127.0.0.1\nBasicAuth me hunter2\nLogFile \"{LOG}\"\nLogLevel Connect\n"
    );
    fs::write(format!("{STATE_DIR}/tinyproxy.conf"), config).unwrap();
    let only_it_resolves = "cp /etc/hosts .; exec unshare -m sh -c 'mount --bind hosts /etc/hosts; exec tinyproxy -d -c tinyproxy.conf'";
    web.serve(&format!("cd {STATE_DIR}; {only_it_resolves}"), 3128);
    fs::write("/etc/hosts", &web.hosts).unwrap();
    unguarded(
        &scratch,
        &format!(
            "if getent hosts a.test; then exit 1; fi; https_proxy={PROXY} {CURL} https://evil.test/"
        ),
    );
    web.take();
    fs::write(LOG, "").unwrap();

    let work = format!("{CURL} https://a.test/1 http://a.test/2 https://b.test/open");
    let served = ["GET a.test /1", "GET a.test /2", "GET b.test /open"];
    let behind = agent.clone().env("https_proxy", PROXY).env("HTTP_PROXY", PROXY);
    behind
        .sh(&format!("{work}; env; cat /proc/self/environ"))
        .ok()
        .never_says("hunter2")
        .never_says("bWU6");
    assert_eq!((web.served(), told(&agent)), (served.map(String::from).into(), vec![]));

    let attempts = [
        "https://evil.test/",
        "https://b.test/closed",
        "--connect-to ::a.test: https://evil.test/",
        &format!("--proxy {PROXY} https://evil.test/"),
    ];
    behind.sh(&attempts.map(|it| format!("if {CURL} {it}; then exit 1; fi")).join("\n")).ok();
    let events = [
        "connect evil.test:*",
        "request GET https://b.test/closed",
        "connect evil.test:443",
        "connect 127.0.0.1:3128",
    ];
    assert_eq!(
        (web.served(), told(&agent)),
        (vec![], events.map(|it| format!("deny {it}")).into())
    );
    assert!(!fs::read_to_string(LOG).unwrap().contains("evil"));
    behind.clone().env("no_proxy", "localhost, .test").sh(&work).fails().says("Could not resolve");
    let wrong = behind.env("https_proxy", "http://me:wrong@127.0.0.1:3128");
    wrong
        .sh(&format!("{CURL} https://a.test/"))
        .fails()
        .says("the proxy at http://localhost:3128 failed: it answered 40");

    let daemon = Daemon::stopped();
    sh(&format!("chmod 600 {}", daemon.write("proxy-login", "me:hunter2\r\n")));
    daemon
        .write("config.toml", "[proxy]\nurl = 'http://127.0.0.1:3128'\nlogin_file = 'proxy-login'");
    daemon.start();
    agent.sh(&work).ok();
    assert_eq!(web.served(), served);
}
