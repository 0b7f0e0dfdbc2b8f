//! Real clients, with no settings, on hosts that are decrypted. xtask/src/agents.rs installs those that Debian lacks.

use std::io::{Read, Write};

use serde_json::json;

use super::*;
use crate::cases::harness::model::{MAIN_TASK, Model};
use crate::cases::harness::real::{CLAUDE, CODEX};

const LONG: Needs = Needs::PLAIN.timeout(1500);
cases!(LONG => wget_and_git_with_lfs_work);
cases!(LONG.since(6, 12).if_set("SLOW") =>
    node_npm_and_real_pnpm_install_but_cannot_publish,
    pip_and_real_uv_install,
    cargo_and_real_go_fetch,
    real_maven_fetches,
    real_grpc_and_websockets_work_with_a_self_signed_server,
    real_claude_pushes_and_opens_a_pull_request,
    real_codex_streams_with_a_placeholder,
);

const REGISTRIES: [&str; 7] = [
    "registry.npmjs.org",
    "pypi.org",
    "files.pythonhosted.org",
    "index.crates.io",
    "static.crates.io",
    "proxy.golang.org",
    "repo.maven.apache.org",
];

/// Serves ~/web/HOST/PATH.
fn files(request: &Seen) -> Reply {
    let path = format!(
        "{}/web/{}{}",
        DEV.home,
        host(request),
        request.uri().path().replace("%2f", "/").replace("%2F", "/")
    );
    let mut reply = match fs::read(&path).or_else(|_| fs::read(format!("{path}/index"))) {
        Ok(content) => reply(200, content),
        _ if request.method() == "POST" => reply(200, "{}"),
        _ => reply(404, ""),
    };
    reply.headers_mut().extend(
        path.ends_with('/').then(|| (http::header::CONTENT_TYPE, "text/html".parse().unwrap())),
    );
    reply
}

fn with_packages() -> (Web, Scratch, Agent) {
    let (web, scratch) = (Web::start(&REGISTRIES, files), Scratch::new());
    let more = scratch.write(
        "~/more.toml",
        "version = 1\nallow.request = ['GET https://{proxy.golang.org,repo.maven.apache.org}/**']",
    );
    let agent = trusting(Agent::new(&scratch)).flags(&["--with", &format!("packages,{more}")]);
    (web, scratch, agent)
}

#[track_caller]
fn works(agent: &Agent, script: &str) -> Ran {
    let ran = agent.sh(script).ok();
    assert_eq!(told(agent), [""; 0]);
    ran
}

fn wget_and_git_with_lfs_work() {
    let (_web, scratch) = (Web::start(&github::NAMES, github::serve), github::developer());
    unguarded(
        &scratch,
        "git lfs install; git lfs track '*.bin'; echo large >a.bin; git add .; git commit -qm large",
    );
    let agent = trusting(Agent::new(&scratch)).flags(&["--with", "gh"]);
    let script = "wget -qO- --header \"Authorization: token $GH_TOKEN\" https://api.github.com/repos/acme/app
        git push -q origin HEAD:large; git clone -qb large https://github.com/acme/app.git $TMPDIR/clone; cat $TMPDIR/clone/a.bin; rm -rf $TMPDIR/clone";
    works(&agent, script).says("default_branch").says("large");
}

fn node_npm_and_real_pnpm_install_but_cannot_publish() {
    let (web, scratch, agent) = with_packages();
    let mut manifest = json!({"name": "@acme/local", "version": "1.0.0"});
    scratch.write("~/package/package.json", manifest.to_string());
    let directory = scratch.mkdir("~/web/registry.npmjs.org/@acme/local");
    let sum =
        unguarded(&scratch, &format!("cd {directory}; tar -C ~ -czf 1.tgz package; sha1sum 1.tgz"))
            .stdout;
    manifest["dist"] =
        json!({"tarball": "https://registry.npmjs.org/@acme/local/1.tgz", "shasum": &sum[..40]});
    let document = json!({"name": "@acme/local", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}, "time": {"1.0.0": "2020-01-01T00:00:00Z"}});
    scratch.write(&format!("{directory}/index"), document.to_string());
    scratch.write("package.json", json!({"name": "app", "version": "1.0.0"}).to_string());
    let script = "npm install @acme/local; rm -r node_modules package-lock.json
        /usr/local/lib/node_modules/@pnpm/exe.linux-x64/pnpm install; test -e node_modules/@acme/local/package.json
        node -e 'fetch(\"https://registry.npmjs.org/@acme/local\").then(it => it.text()).then(console.log)'";
    works(&agent, script).says("dist-tags");
    assert!(
        web.served().iter().any(|it| it.starts_with("POST registry.npmjs.org /-/npm/v1/security"))
    );
    agent
        .sh("npm publish --//registry.npmjs.org/:_authToken=mine")
        .fails()
        .says("agent-guard: deny request PUT https://registry.npmjs.org/app");
    assert!(!web.served().iter().any(|it| it.starts_with("PUT")));
}

fn pip_and_real_uv_install() {
    let (_web, scratch, agent) = with_packages();
    let wheel = "demo-1-py3-none-any.whl";
    scratch.write("~/demo.py", "");
    scratch.write("~/demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n");
    scratch.write("~/demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
    scratch.write("~/demo-1.dist-info/RECORD", "");
    scratch.write(
        "~/web/pypi.org/simple/demo/index",
        format!("<a href=\"https://files.pythonhosted.org/{wheel}\">{wheel}</a>"),
    );
    let directory = scratch.mkdir("~/web/files.pythonhosted.org");
    unguarded(
        &scratch,
        &format!("cd; python3 -m zipfile -c {directory}/{wheel} demo.py demo-1.dist-info"),
    );
    // Python's own client checks a CA most strictly.
    let script = "pip install -q --timeout 120 --target one demo; /usr/local/python/bin/uv pip install --target two demo
        python3 -c 'import urllib.request as it; it.urlopen(\"https://pypi.org/simple/demo/\")'";
    works(&agent, script);
    assert!(scratch.exists("one/demo.py") && scratch.exists("two/demo.py"));
}

fn cargo_and_real_go_fetch() {
    let (web, scratch, agent) = with_packages();
    let manifest =
        |name: &str| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
    scratch.write(
        "~/web/index.crates.io/config.json",
        json!({"dl": "https://static.crates.io/{crate}.crate"}).to_string(),
    );
    scratch.write("~/ours-1.0.0/Cargo.toml", manifest("ours"));
    scratch.write("~/ours-1.0.0/src/lib.rs", "");
    let directory = scratch.mkdir("~/web/static.crates.io");
    let sum = unguarded(
        &scratch,
        &format!("cd {directory}; tar -C ~ -czf ours.crate ours-1.0.0; sha256sum ours.crate"),
    )
    .stdout;
    let entry =
        json!({"name": "ours", "vers": "1.0.0", "deps": [], "features": {}, "cksum": &sum[..64]});
    scratch.write("~/web/index.crates.io/ou/rs/ours", entry.to_string());
    scratch.write("Cargo.toml", manifest("app") + "[dependencies]\nours = '1'\n");
    scratch.write("src/lib.rs", "");

    let (module, versions) = ("a.test/local", "~/web/proxy.golang.org/a.test/local/@v");
    scratch.write(&format!("~/{module}@v1.0.0/local.go"), "package local");
    scratch.write(&format!("{versions}/v1.0.0.mod"), format!("module {module}\n"));
    scratch.write(&format!("{versions}/v1.0.0.info"), json!({"Version": "v1.0.0"}).to_string());
    scratch.write("go.mod", format!("module app\ngo 1.21\nrequire {module} v1.0.0\n"));
    unguarded(
        &scratch,
        &format!(
            "cd; python3 -c 'import sys, zipfile; zipfile.ZipFile(sys.argv[1], \"w\").write(sys.argv[2])' {versions}/v1.0.0.zip {module}@v1.0.0/local.go"
        ),
    );
    // The tests have no server for Go's checksums.
    works(
        &agent,
        "cargo fetch; GONOSUMDB='*' GOROOT=/usr/local/go/go /usr/local/go/bin/go mod download",
    );
    let served = web.served().join("\n");
    assert!(served.contains("/ours.crate") && served.contains("/v1.0.0.zip"), "{served}");
}

fn real_maven_fetches() {
    let (web, scratch, agent) = with_packages();
    let names = "<groupId>test</groupId><version>1</version>";
    let pom = |name: &str, rest: &str| {
        format!(
            "<project><modelVersion>4.0.0</modelVersion>{names}<artifactId>{name}</artifactId><packaging>pom</packaging>{rest}</project>"
        )
    };
    scratch
        .write("~/web/repo.maven.apache.org/maven2/test/parent/1/parent-1.pom", pom("parent", ""));
    scratch.write(
        "pom.xml",
        pom("app", &format!("<parent>{names}<artifactId>parent</artifactId></parent>")),
    );
    works(&agent.env("JAVA_HOME", "/usr/local/jvm/lib/jvm"), "/usr/local/jvm/bin/mvn -q validate");
    assert!(
        web.served()
            .contains(&"GET repo.maven.apache.org /maven2/test/parent/1/parent-1.pom".into())
    );
}

fn real_grpc_and_websockets_work_with_a_self_signed_server() {
    let (mut web, scratch, _) = setup("");
    unguarded(
        &scratch,
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test -addext subjectAltName=DNS:a.test -out cert -keyout key",
    );
    let server = "import grpc, ssl
from concurrent.futures import ThreadPoolExecutor
from websockets.sync.server import serve
def echo(requests, context):
    context.set_trailing_metadata([('end', 'trailer')])
    yield from (it + dict(context.invocation_metadata())['authorization'][-2:].encode() for it in requests)
server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler('Test', {'Echo': grpc.stream_stream_rpc_method_handler(echo)})])
server.add_secure_port('127.0.0.1:7001', grpc.ssl_server_credentials([(open('key', 'rb').read(), open('cert', 'rb').read())]))
server.start()
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); tls.load_cert_chain('cert', 'key')
serve(lambda it: it.send(it.recv().upper()), '127.0.0.1', 7002, ssl=tls).serve_forever()";
    let client = "import grpc, os, queue
from websockets.sync.client import connect
channel, out = grpc.secure_channel('a.test:7001', grpc.ssl_channel_credentials()), queue.Queue()
call = channel.stream_stream('/Test/Echo')(iter(out.get, None), metadata=[('authorization', 'Bearer ' + os.environ['KEY'])])
for it in b'one', b'two':
    out.put(it); print(next(call).decode())
out.put(None); print(list(call), call.trailing_metadata()[0].value)
with connect('wss://a.test:7002/socket', open_timeout=120) as socket:
    socket.send('both ways'); print(socket.recv())
try: channel.unary_unary('/Test/Other')(b'')
except grpc.RpcError as error: print(error.code())";
    let (server, client) = (scratch.write("server.py", server), scratch.write("client.py", client));
    web.serve(
        &format!("cd {}; PYTHONPATH=/usr/local/grpc exec python3 {server}", scratch.workspace),
        7002,
    );
    let rules = "allow.request = ['POST https://a.test:7001/Test/Echo', 'GET https://a.test:7002/socket']\ncredentials.KEY.hosts = ['a.test:7001']";
    let agent = Agent::new(&scratch)
        .rules(rules)
        .env("SSL_CERT_FILE", &scratch.path("cert"))
        .env("KEY", "hunter2hunter42");
    let ran = agent.sh(&format!("PYTHONPATH=/usr/local/grpc python3 -B {client}")).ok();
    assert_eq!(ran.stdout, "one42\ntwo42\n[] trailer\nBOTH WAYS\nStatusCode.PERMISSION_DENIED\n");
}

/// The scripted model, as its vendor would serve it.
fn as_vendor(port: u16, request: &Seen) -> Reply {
    let (mut stream, mut answer) =
        (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    let head = format!("POST / HTTP/1.1\r\ncontent-length: {}\r\n\r\n", request.body().len());
    stream
        .write_all(&[head.as_bytes(), request.body()].concat())
        .and(stream.read_to_string(&mut answer))
        .unwrap();
    let mut reply =
        reply(answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned());
    reply.headers_mut().insert("content-type", "text/event-stream".parse().unwrap());
    reply
}

fn real_claude_pushes_and_opens_a_pull_request() {
    const KEY: &str = "sk-ant-api03-hunter2hunter2hunter2hunter2hunter2hunter2";
    let work = "git fetch -q && git push -q origin HEAD:topic && gh api repos/acme/app/pulls -f head=topic -f base=trunk; env";
    let model = Model::start(vec![("Bash", json!({"command": work, "timeout": 600_000}))], vec![]);
    let (port, names) = (model.port, ["github.com", "api.github.com", "api.anthropic.com"]);
    let web = Web::start(&names, move |it| {
        if host(it) == names[2] { as_vendor(port, it) } else { github::serve(it) }
    });
    let scratch = github::developer();
    scratch.write("~/.claude/settings.json", r#"{"permissions": {"allow": ["Bash"]}}"#);
    let claude = scratch.symlink("~/bin/claude", CLAUDE);
    let mut run = command(
        DEV,
        &["agent-guard", "run", "--with", "github", "--", &claude, "--print", MAIN_TASK],
    );
    run.envs([
        ("SSL_CERT_FILE", AUTHORITY),
        ("ANTHROPIC_API_KEY", KEY),
        ("AGENT_GUARD_GITHUB_REPOSITORY", "acme/app"),
    ]);
    run.envs([("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"), ("SHELL", "/bin/bash")]);
    run.current_dir(&scratch.workspace).ran().ok().says("done");
    let (heard, seen) = (model.heard_by_main(), web.take());
    let result = heard.rsplit("tool_result").next().unwrap();
    assert!(result.contains("acme/app/pull/1"), "{result}");
    assert!(!heard.contains("hunter2") && !heard.contains("gho_0123"), "{result}");
    let asked = Vec::from_iter(seen.iter().filter(|it| it.uri().path() == "/v1/messages"));
    assert!(asked.len() >= 2 && asked.iter().all(|it| header(it, "x-api-key") == KEY));
}

fn real_codex_streams_with_a_placeholder() {
    let model =
        Model::start(vec![("exec_command", json!({"cmd": "echo ran-$((6 * 7)); env"}))], vec![]);
    let port = model.port;
    let (web, scratch) =
        (Web::start(&["api.openai.com"], move |it| as_vendor(port, it)), Scratch::new());
    unguarded(&scratch, "git init -q");
    scratch
        .write("~/.codex/config.toml", "model = 'scripted'\nsandbox_mode = 'danger-full-access'");
    let agent = trusting(Agent::new(&scratch))
        .named_policy("codex")
        .env("CODEX_API_KEY", "sk-hunter2hunter2hunter2hunter2");
    agent.command(&[CODEX, "exec", MAIN_TASK]).ran().ok().says("done");
    assert!(model.heard_by_main().contains("ran-42") && !model.heard_by_main().contains("hunter2"));
    assert!(
        web.take()
            .iter()
            .all(|it| header(it, "authorization") == "Bearer sk-hunter2hunter2hunter2hunter2")
    );
}
