//! Requests that a server might read otherwise than the gateway does.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

cases!(smuggled_oversized_and_ambiguous_requests_are_refused);
cases!(Needs::PLAIN.if_set("SLOW") => slow_requests_are_cut_off);
tool!(send_raw);

const RULES: &str =
    "allow.request = ['{GET,POST} http://a.test/open/**']\nallow.push = ['http://a.test/r topic']";

/// Sends each file to port 80, and prints the statuses of its answers.
fn send_raw(files: &[String]) -> anyhow::Result<()> {
    let send = |file: &String| {
        let (mut stream, mut answer) = (TcpStream::connect("a.test:80")?, Vec::new());
        let _ = stream.write_all(&fs::read(file)?);
        let _ = stream.read_to_end(&mut answer);
        let answer = String::from_utf8_lossy(&answer).into_owned();
        anyhow::Ok(Vec::from_iter(answer.split("HTTP/1.1 ").skip(1).map(|it| &it[..3])).join(" "))
    };
    std::thread::scope(|scope| {
        let all = Vec::from_iter(files.iter().map(|file| scope.spawn(|| send(file))));
        all.into_iter().try_for_each(|it| it.join().unwrap().map(|statuses| println!("{statuses}")))
    })
}

#[track_caller]
fn expect(scratch: &Scratch, agent: &Agent, cases: &[(String, &str)]) {
    let files = cases.iter().enumerate().map(|(at, it)| scratch.write(&at.to_string(), &it.0));
    let ran = agent.command(&[RUNNER, "tool", "send_raw"]).args(files).ran().ok();
    assert_eq!(ran.stdout.lines().count(), cases.len());
    for ((request, wanted), statuses) in cases.iter().zip(ran.stdout.lines()) {
        assert_eq!(statuses, *wanted, "{:?}", &request[..request.len().min(200)]);
    }
}

fn request(line: &str, rest: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n{rest}")
}

fn smuggled_oversized_and_ambiguous_requests_are_refused() {
    let (web, scratch, agent) = setup(RULES);
    let (get, hidden) =
        (|path: &str| request(&format!("GET {path}"), "\r\n"), request("GET /closed", "\r\n"));
    let post = |rest: &str| request("POST /open/a", rest);
    let push = |rest: &str| request("POST /r.git/git-receive-pack", rest);
    let kept = |rest: &str| format!("POST /open/kept HTTP/1.1\r\nHost: a.test\r\n{rest}");
    let cases = [
        (kept(&format!("Content-Length: 0\r\n\r\n{hidden}")), "200 403"),
        // With both lengths the chunks count, the request is written anew, and the connection ends.
        (
            kept(&format!(
                "Content-Length: {}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n{hidden}",
                hidden.len() + 5
            )),
            "200",
        ),
        (post("Content-Length: 0\r\nContent-Length: 5\r\n\r\n"), "400"),
        (post("Transfer-Encoding: identity, chunked\r\n\r\n0\r\n\r\n"), "400"),
        (post("Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n"), "400"),
        (post("X: a\r\n Transfer-Encoding: chunked\r\n\r\n"), "400"),
        (post("Host: evil.test\r\n\r\n"), "400"),
        (post("X-HTTP-Method-Override: DELETE\r\n\r\n"), "400"),
        (request("POST /open/a?_method=DELETE", "\r\n"), "400"),
        (kept("\r\n") + &request("CONNECT evil.test:443", "\r\n"), "200 400"),
        (get("/open/../closed"), "400"),
        (get("/open/%2e%2e/closed"), "400"),
        (get("/open/..;/closed"), "400"),
        (get("/open/%252e%252e/closed"), "400"),
        (get("/open\\..\\closed"), "400"),
        (get(&format!("/open/{}", "a".repeat(9000))), "414"),
        (post(&format!("X: {}\r\n\r\n", "a".repeat(140_000))), "431"),
        (post(&"X: a\r\n".repeat(200)), "431"),
        (push("Content-Length: 4\r\nContent-Encoding: gzip\r\n\r\n0000"), "400"),
        (push("Content-Length: 13\r\n\r\n000dpush-cert"), "400"),
        (request("POST /r.git/git-receive-pack;x", "Content-Length: 4\r\n\r\n0000"), "400"),
        ("GET  /closed  HTTP/1.1\r\nHost: a.test\r\n\r\n".into(), ""),
        ("\x16\x03\x01\x00\x04\x01\x00\x00\x00".into(), ""),
    ];
    expect(&scratch, &agent, &cases);
    let seen = web.take();
    assert!(
        seen.len() == 3 && seen.iter().all(|it| it.uri() == "/open/kept" && it.body().is_empty()),
        "{seen:?}"
    );

    let agent =
        agent.rules("allow.request = ['GET https://a.test/**']\nallow.connect = ['b.test:443']");
    for version in ["--http1.1", "--http2"] {
        agent
            .sh(&format!("{CURL} {version} -H 'Host: b.test' https://a.test/"))
            .fails()
            .says("421");
    }
    assert_eq!(web.served(), [""; 0]);

    // Whoever else connects to its port is not served.
    let mut probe = agent.probe();
    probe.succeeds(&Call::Connect("127.0.0.1:443".into()));
    let port = wait_for("its port", || {
        sh("ss -Hltnp4 | grep guard-gateway | awk '{print $4}' | tail -1")
            .parse::<std::net::SocketAddr>()
            .ok()
    });
    shell(OTHER, &format!("{CURL} -H 'Host: b.test' http://{port}/")).ran().fails();
    assert_eq!(web.served(), [""; 0]);
}

fn slow_requests_are_cut_off() {
    let (web, scratch, agent) = setup(RULES);
    let cases = [
        (String::new(), ""),
        ("\x16\x03\x01\x02".into(), ""),
        ("GET /open/a HTTP/1.1\r\nHost: a".into(), ""),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), ""),
        (request("POST /r.git/git-receive-pack", "Content-Length: 400\r\n\r\n00"), "408"),
    ];
    expect(&scratch, &agent, &cases);
    assert_eq!(web.served(), [""; 0]);
}
