//! What the gateway costs, beside two proxies. Each figure is the time of the whole machine: client, server and all between.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::channel::Channel;
use serde_json::json;

use crate::tree::{Tree, WORKSPACE, write};
use crate::web::{Reply, Seen, WebServer, reply};

const HOST: &str = "bench.test";
const PORT: u16 = 7443;
const TINYPROXY: u16 = 7001;
const MITMPROXY: u16 = 7002;
const MEGABYTES: usize = 1000;
const PACKAGES: usize = 30;

fn serve(request: &Seen) -> Reply {
    let name = request.uri().path().trim_start_matches('/');
    if name == "large" {
        let (mut sender, body) = Channel::new(1);
        let chunk = Bytes::from(vec![0; 1_000_000]);
        tokio::spawn(async move {
            for _ in 0..MEGABYTES {
                sender.send_data(chunk.clone()).await.ok()?;
            }
            Some(())
        });
        return Reply::new(body.boxed());
    }
    if name.ends_with(".tgz") {
        return reply(200, fs::read(format!("{WORKSPACE}/web/{name}")).unwrap_or_default());
    }
    let version = json!({"name": name, "version": "1.0.0", "dist": {"tarball": format!("https://{HOST}:{PORT}/{name}.tgz")}});
    reply(
        200,
        json!({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}})
            .to_string(),
    )
}

/// Prints the time of a connection that carries a ClientHello there and the first of the answer back.
pub fn time_connections(proxy: Option<u16>) -> Result<()> {
    #[expect(deprecated, reason = "it is the provider that the workspace has")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.retain(|it| it.name() == rustls::NamedGroup::X25519);
    let builder = rustls::ClientConfig::builder_with_provider(provider.into());
    let builder = builder.with_safe_default_protocol_versions()?;
    let mut config =
        builder.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
    // The server refuses this at once, so its cryptography doesn't drown the figure.
    config.alpn_protocols = vec![b"none".into()];
    let mut hello = Vec::new();
    rustls::ClientConnection::new(config.into(), HOST.try_into()?)?.write_tls(&mut hello)?;
    let connect = |_| {
        let mut stream = TcpStream::connect(("127.0.0.1", proxy.unwrap_or(PORT)))?;
        if proxy.is_some() {
            stream.write_all(format!("CONNECT {HOST}:{PORT} HTTP/1.1\r\n\r\n").as_bytes())?;
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        }
        stream.write_all(&hello)?;
        ensure!(stream.read_to_end(&mut Vec::new())? > 0, "the server said nothing");
        Ok(())
    };
    crate::work::time("", 3, 50, connect)
}

/// Stops its process when dropped.
struct Proxy(Child);

impl Proxy {
    fn start(command: &mut Command, port: u16) -> Result<Self> {
        let mut proxy = Self(command.stdout(Stdio::null()).spawn()?);
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            ensure!(proxy.0.try_wait()?.is_none(), "{command:?} didn't start");
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(proxy)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

struct Bench<'a>(&'a Tree);

impl Bench<'_> {
    /// The last word that a script prints. With `rules` it is guarded.
    fn figure(&self, rules: Option<&str>, script: &str) -> Result<f64> {
        let mut command = self.0.command();
        if let Some(rules) = rules {
            let policy = format!("{WORKSPACE}/../gateway.toml");
            write(&policy, &format!("version = 1\nextends = ['workspace']\nallow.{rules}"))?;
            command.args(["agent-guard", "run", "--no-checkpoint", "--policy", &policy, "--"]);
        }
        let trust = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"]
            .map(|it| (it, format!("{WORKSPACE}/web/ca.pem")));
        let output =
            command.envs(trust).args(["bash", "-o", "pipefail", "-ec", script]).output()?;
        ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?
            .split_whitespace()
            .last()
            .context("no figure")?
            .parse()?)
    }

    /// The least time of `work` in some rounds, of which the first warms every cache.
    fn timed(&self, rules: Option<&str>, rounds: u32, work: &str) -> Result<f64> {
        let round = format!("start=$(date +%s%N); {work}; echo $(($(date +%s%N) - start))");
        self.figure(rules, &format!("(for n in {{1..{rounds}}}; do {round}; done) | sort -rn"))
    }

    /// The time of one more request on a connection that is open.
    fn request(&self, rules: Option<&str>, options: &str) -> Result<f64> {
        let get = |count| {
            self.timed(
                rules,
                6,
                &format!(
                    "curl -fsS --http1.1 {options} 'https://{HOST}:{PORT}/a[1-{count}]' >/dev/null"
                ),
            )
        };
        Ok((get(210)? - get(10)?) / 200.0)
    }
}

/// The most memory that the one gateway has had, in MB.
fn peak_memory(download: impl FnOnce() -> Result<f64> + Send) -> Result<(f64, f64)> {
    let size = |status: &str, key| {
        status
            .lines()
            .find_map(|it| it.strip_prefix(key)?.split_whitespace().next()?.parse::<f64>().ok())
    };
    std::thread::scope(|scope| {
        let (download, mut peak) = (scope.spawn(download), 0.0_f64);
        while !download.is_finished() {
            let all = fs::read_dir("/proc")?
                .flatten()
                .flat_map(|it| fs::read_to_string(it.path().join("status")));
            let sizes = all
                .filter(|it| it.starts_with("Name:\tguard-gateway"))
                .filter_map(|it| size(&it, "VmHWM:"));
            peak = sizes.fold(peak, f64::max);
            std::thread::sleep(Duration::from_millis(500));
        }
        Ok((download.join().ok().context("the download panicked")??, peak * 1024.0 / 1e6))
    })
}

fn measure(tree: &Tree) -> Result<()> {
    let bench = Bench(tree);
    let server = WebServer::start("127.0.0.1", &[HOST], &[PORT], serve);
    tree.shell(&format!(
        r#"mkdir -p web/package; cd web; for n in $(seq {PACKAGES}); do echo "{{\"name\": \"p$n\", \"version\": \"1.0.0\"}}" >package/package.json
        for m in {{1..20}}; do head -c 2000 /dev/urandom | base64 >package/m$m.js; done; tar -czf p$n.tgz package; done"#
    ))?;
    let (authority, config) =
        (format!("{WORKSPACE}/web/ca.pem"), format!("{WORKSPACE}/web/tinyproxy.conf"));
    write(&authority, &server.authority)?;
    write(&config, &format!("Port {TINYPROXY}\nListen 127.0.0.1\nLogLevel Critical\n"))?;
    let (whole, get) = (
        format!("connect = ['{HOST}:{PORT}']"),
        format!("request = ['GET https://{HOST}:{PORT}/**']"),
    );
    let (whole, get) = (Some(&*whole), Some(&*get));

    let connections = format!("{} connections", std::env::current_exe()?.display());
    let tinyproxy = Proxy::start(Command::new("tinyproxy").args(["-d", "-c", &config]), TINYPROXY)?;
    let direct = bench.figure(None, &connections)?;
    let [ours, theirs] = [
        bench.figure(whole, &connections)?,
        bench.figure(None, &format!("{connections} {TINYPROXY}"))?,
    ]
    .map(|it| it - direct);
    println!("\n| | no guard | agent-guard | a proxy |\n|---|--:|--:|--:|");
    println!(
        "| a connection that isn't decrypted | {direct:.0} | {ours:+.0} | {theirs:+.0} (tinyproxy) |"
    );
    drop(tinyproxy);

    let mut mitmdump = Command::new("python3");
    mitmdump.env("PYTHONPATH", "/usr/local/mitmproxy").args([
        "-c",
        "from mitmproxy.tools.main import mitmdump; mitmdump()",
        "-q",
    ]);
    mitmdump.args([
        "--listen-host",
        "127.0.0.1",
        "-p",
        &MITMPROXY.to_string(),
        "--set",
        &format!("confdir={WORKSPACE}/web"),
    ]);
    let mitmproxy = Proxy::start(
        mitmdump.args(["--set", &format!("ssl_verify_upstream_trusted_ca={authority}")]),
        MITMPROXY,
    )?;
    let (direct, through) = (bench.request(None, "")?, format!("-k --proxy 127.0.0.1:{MITMPROXY}"));
    let [ours, theirs] =
        [bench.request(get, "")?, bench.request(None, &through)?].map(|it| it - direct);
    println!("| a decrypted request | {direct:.0} | {ours:+.0} | {theirs:+.0} (mitmproxy) |");
    drop(mitmproxy);

    let install = format!(
        "cd $(mktemp -dp {WORKSPACE}/web); echo {{}} >package.json
        npm install --silent --no-audit --no-fund --no-update-notifier --cache cache --registry https://{HOST}:{PORT} p{{1..{PACKAGES}}}"
    );
    let direct = bench.timed(None, 3, &install)?;
    let share = 100.0 * (bench.timed(get, 3, &install)? / direct - 1.0);
    println!(
        "| `npm install`, {PACKAGES} packages, decrypted | {:.0}M | {share:+.1}% | |",
        direct / 1e6
    );

    let download =
        format!("curl -fsS -o /dev/null -w %{{size_download}} https://{HOST}:{PORT}/large");
    let (bytes, peak) = peak_memory(|| bench.figure(get, &download))?;
    println!("| the gateway's peak memory, decrypting {:.0} MB | | {peak:.1} MB | |", bytes / 1e6);
    Ok(())
}

pub fn report(tree: &Tree) -> Result<()> {
    ensure!(
        fs::exists("/sbin/guest-init")?,
        "this section changes /etc/hosts, so it runs only in a guest"
    );
    fs::File::options()
        .append(true)
        .open("/etc/hosts")?
        .write_all(format!("\n127.0.0.1 {HOST}\n").as_bytes())?;
    measure(tree)
}
