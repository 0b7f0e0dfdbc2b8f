//! Real programs, unchanged, against a TLS server.

use std::path::Path;

use super::*;

cases!(musl_and_python_resolve_only_allowed_names, nscd_is_no_way_round);
cases!(Needs::PLAIN.timeout(1200) =>
    curl_and_git_reach_only_allowed_names,
    node_and_go_reach_only_allowed_names,
    pip_reaches_only_allowed_names,
    systemd_resolved_is_no_way_round,
);

const ALLOW_HTTPS: &str = "[allow]\nconnect = ['*.example.test:443', 'bücher.test:443']";

/// Serves the workspace's `site` over TLS under all names, with the certificate `cert.pem`.
fn serve_site(net: &mut Net, scratch: &Scratch) {
    scratch.write("site/hello", "hello over TLS\n");
    let (cert, key, site) =
        (scratch.path("cert.pem"), scratch.path("key.pem"), scratch.path("site"));
    sh(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test \
         -addext 'subjectAltName=DNS:*.example.test,DNS:evil.test,DNS:xn--bcher-kva.test' \
         -out {cert} -keyout {key}"
    ));
    let server = format!(
        "import functools, http.server as h, socket, ssl\n\
         h.ThreadingHTTPServer.address_family = socket.AF_INET6\n\
         h.SimpleHTTPRequestHandler.log_message = lambda *_: None\n\
         s = h.ThreadingHTTPServer(('::', 443), functools.partial(h.SimpleHTTPRequestHandler, directory='{site}'))\n\
         c = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)\n\
         c.load_cert_chain('{cert}', '{key}')\n\
         s.socket = c.wrap_socket(s.socket, server_side=True)\n\
         s.serve_forever()"
    );
    net.serve(&["python3", "-c", &server]);
    wait_until("the TLS server", || TcpStream::connect((APP, 443)).is_ok());
}

/// Runs `script` with `$host` an allowed name, then with one that isn't but would work as well.
#[track_caller]
fn reaches_only_allowed(net: &Net, agent: &Agent, script: &str, success: &str, failure: &str) {
    let earlier = connects(agent).len();
    agent.sh(&format!("host=www.example.test\n{script}")).ok().says(success);
    assert_eq!(connects(agent).len(), earlier);
    agent.sh(&format!("host=evil.test\n{script}")).fails().says(failure);
    let events = connects(agent).split_off(earlier);
    assert!(!events.is_empty() && events.iter().all(|e| e == "deny evil.test:*"), "{events:?}");
    assert!(!net.was_asked("evil.test"));
}

fn curl_and_git_reach_only_allowed_names() {
    let (mut net, scratch, agent) = setup(ALLOW_HTTPS);
    serve_site(&mut net, &scratch);
    let repository = "git init -q site/repo; cd site/repo; echo cloned >file; git add file
        git -c user.name=dev -c user.email=dev@example.test commit -qm first; git update-server-info";
    shell(DEV, repository).current_dir(&scratch.workspace).ran().ok();

    let curl = "curl -sS --cacert cert.pem";
    let (fetch, unknown) = (format!("{curl} https://$host/hello"), "Could not resolve host");
    reaches_only_allowed(&net, &agent, &fetch, "hello over TLS", unknown);
    let clone = "git -c http.sslCAInfo=$PWD/cert.pem clone -q https://$host/repo/.git $host; cat $host/file";
    reaches_only_allowed(&net, &agent, clone, "cloned", unknown);

    agent.sh(&format!("{curl} https://Bücher.test/hello https://six.example.test/hello")).ok();
    let by_address = format!("{curl} --resolve evil.test:443:{EVIL} https://evil.test/hello");
    agent.sh(&by_address).exits(7);
    shell(DEV, &format!("host=evil.test; {fetch}")).current_dir(&scratch.workspace).ran().ok();
}

fn pip_reaches_only_allowed_names() {
    let (mut net, scratch, agent) = setup(ALLOW_HTTPS);
    serve_site(&mut net, &scratch);
    scratch.write("demo.py", "");
    scratch.write("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n");
    scratch.write("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
    scratch.write("demo-1.dist-info/RECORD", "");
    scratch.mkdir("site/simple/demo");
    let pack =
        "python3 -m zipfile -c site/simple/demo/demo-1-py3-none-any.whl demo.py demo-1.dist-info";
    shell(DEV, pack).current_dir(&scratch.workspace).ran().ok();

    let install = "TMPDIR=$PWD pip install --cert cert.pem --index-url https://$host/simple \
        --target $host --retries 0 --timeout 120 --no-cache-dir --no-compile \
        --disable-pip-version-check demo";
    reaches_only_allowed(&net, &agent, install, "Successfully installed demo", "No matching");
    assert!(scratch.exists("www.example.test/demo.py"));
}

fn musl_and_python_resolve_only_allowed_names() {
    let (net, scratch, agent) = setup(ALLOW_EXAMPLE);
    scratch.write(
        "visit.c",
        "#include <netdb.h>\n#include <stdio.h>\n\
         int main(int argc, char **argv) {
             struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *to;
             int error = getaddrinfo(argv[1], argv[2], &hints, &to);
             if (error) return puts(gai_strerror(error)), 1;
             if (connect(socket(to->ai_family, SOCK_STREAM, 0), to->ai_addr, to->ai_addrlen)) return 2;
             puts(\"connected\");
         }",
    );
    shell(DEV, "musl-gcc -static -o visit visit.c").current_dir(&scratch.workspace).ran().ok();
    let rules = "[allow]\nexec = ['${workspace}/visit']\nconnect = ['*.example.test:PORT']";
    let musl = Agent::new(&scratch).rules(&net.fill(rules));
    reaches_only_allowed(&net, &musl, &net.fill("./visit $host PORT"), "connected", "not resolve");

    let python = "python3 -c \"import socket; print(socket.create_connection(('$host', PORT)))\"";
    reaches_only_allowed(&net, &agent, &net.fill(python), "198.51.100.4", "not known");
}

fn node_and_go_reach_only_allowed_names() {
    let (mut net, scratch, agent) = setup(ALLOW_HTTPS);
    serve_site(&mut net, &scratch);
    // `lookup` goes through glibc and `resolve4` through c-ares.
    scratch.write(
        "visit.js",
        "const dns = require('dns').promises, ca = require('fs').readFileSync('cert.pem');
         const visit = (host) => new Promise((done, fail) => require('https')
             .get({ host, path: '/hello', ca }, (r) => r.once('data', done)).on('error', fail));
         (async () => {
             for (const host of ['www.example.test', 'evil.test'])
                 for (const step of [visit, dns.resolve4])
                     console.log(`${await step(host).catch((error) => error.code)}`.trim());
         })();",
    );
    agent.sh("node visit.js").ok().says("hello over TLS\n198.51.100.4\nENOTFOUND\nENOTFOUND");

    let result = r#"{"status":"success","data":{"resultType":"scalar","result":[1,"4242"]}}"#;
    scratch.write("site/api/v1/query", result);
    let go = "GODEBUG=netdns=go SSL_CERT_FILE=cert.pem promtool query instant https://$host up";
    reaches_only_allowed(&net, &agent, go, "4242", "no such host");
}

/// Checks that a local resolver service, which the guard can't see into, is never used.
#[track_caller]
fn is_no_way_round(net: &Net, scratch: &Scratch, socket: &str) {
    let mut unguarded = Probe::unguarded(DEV);
    unguarded.succeeds(&Call::Connect(socket.into()));
    // The service now has both answers at hand.
    assert_eq!(resolve(&mut unguarded, "app.example.test"), APP);
    assert_eq!(resolve(&mut unguarded, "evil.test"), EVIL);
    for rules in [ALLOW_EXAMPLE, "[default]\nconnect = 'allow'\n[deny]\nconnect = ['evil.test:*']"]
    {
        let agent = Agent::new(scratch).rules(&net.fill(rules));
        let mut probe = agent.probe();
        probe.fails(&Call::Connect(socket.into()), &[Errno::ACCESS, Errno::PERM]);
        assert_eq!(resolve(&mut probe, "app.example.test"), APP);
        probe.succeeds(&net.connect(APP));
        assert_eq!(resolve(&mut probe, "evil.test"), "");
        probe.finish();
        let events: Vec<_> = agent.events().into_iter().map(|event| event.target).collect();
        assert_eq!(events, ["evil.test:*"]);
    }
}

fn nscd_is_no_way_round() {
    let (mut net, scratch, _) = setup("");
    let socket = "/run/nscd/socket";
    sh("rm -rf /run/nscd; mkdir /run/nscd");
    net.serve(&["nscd", "--foreground"]);
    wait_until("nscd", || std::os::unix::net::UnixStream::connect(socket).is_ok());
    is_no_way_round(&net, &scratch, socket);
    drop(net);
    sh("rm -rf /run/nscd /var/cache/nscd/*");
}

fn systemd_resolved_is_no_way_round() {
    let (mut net, scratch, _) = setup("");
    let (socket, config) =
        ("/run/systemd/resolve/io.systemd.Resolve", "/run/systemd/resolved.conf.d");
    sh(&format!(
        "mkdir -p {config}
         printf '[Resolve]\\nDNS={NAME_SERVER}\\nLLMNR=no\\nMulticastDNS=no\\nDNSSEC=no\\n' >{config}/test.conf
         printf 'nameserver 127.0.0.53\\noptions edns0 trust-ad timeout:30\\n' >/etc/resolv.conf"
    ));
    // It asks no server while loopback is the only interface.
    sh("ip link add idle up type dummy; ip address add 203.0.113.1/32 dev idle");
    net.serve(&["/lib/systemd/systemd-resolved"]);
    wait_until("systemd-resolved", || {
        Path::new(socket).exists() && TcpStream::connect("127.0.0.53:53").is_ok()
    });
    is_no_way_round(&net, &scratch, socket);
    drop(net);
    sh(&format!("rm -rf {config} /run/systemd/resolve; ip link delete idle"));
}
