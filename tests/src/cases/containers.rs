//! `--with containers`, with Debian's Docker. Images come from a registry of the test's own.

use std::fs;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::gateway::{WAIT, Web, echo, step, trusting};
use crate::cases::ask::Job;
use crate::cases::harness::model::{MAIN_TASK, Model};
use crate::cases::harness::real::{CLAUDE, project};
use crate::support::web::{Reply, Seen, host, reply};
use crate::support::*;

cases!(Needs::PLAIN =>
    without_the_preset_a_namespace_gains_nothing,
    a_ceiling_forbids_containers_and_a_missing_range_is_named,
);
cases!(Needs::PLAIN.timeout(1500).if_set("SLOW") =>
    dockers_client_builds_runs_and_publishes,
    compose_and_real_testcontainers_work,
    no_option_of_a_container_gains_anything,
    changes_name_the_container_and_are_undone_and_nothing_is_left,
    real_claude_in_a_dev_container_is_guarded_from_the_host,
);

/// 127.0.0.1 would be the engine's own.
const ADDRESS: &str = "198.51.100.1";
const IMAGE: &str = "registry.test/box";
const RULES: &str = "version = 1
allow.request = ['GET https://registry.test/**', 'GET https://a.test/open/**']
allow.connect = ['b.test:80']
allow.read = ['/usr/local/**']";

/// Serves one image, of BusyBox, under any name.
fn registry() -> impl Fn(&Seen) -> Reply {
    sh("rm -rf /tmp/box; mkdir -p /tmp/box/{bin,etc,tmp}; cd /tmp/box; chmod 1777 tmp; cp /usr/bin/busybox bin
        for name in $(busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done
        echo FROM=image >.env; tar -cf ../box.tar .");
    let digest = |bytes: &[u8]| {
        format!(
            "sha256:{}",
            String::from_iter(Sha256::digest(bytes).iter().map(|it| format!("{it:02x}")))
        )
    };
    let describe = |kind: &str, bytes: &[u8]| json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(bytes), "size": bytes.len()});
    let layer = fs::read("/tmp/box.tar").unwrap();
    let root = json!({"type": "layers", "diff_ids": [digest(&layer)]});
    let config = json!({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": root})
        .to_string()
        .into_bytes();
    let kind = "application/vnd.oci.image.manifest.v1+json";
    let parts = (describe("config.v1+json", &config), describe("layer.v1.tar", &layer));
    let manifest =
        json!({"schemaVersion": 2, "mediaType": kind, "config": parts.0, "layers": [parts.1]})
            .to_string();
    let blobs = [config, layer].map(|it| (digest(&it), it));
    move |request| {
        let path = request.uri().path();
        match blobs.iter().find(|(digest, _)| path.ends_with(digest)) {
            _ if host(request) != "registry.test" => echo(request),
            Some((_, blob)) => reply(200, blob.clone()),
            None => {
                let mut reply = reply(200, manifest.clone());
                reply.headers_mut().insert("content-type", kind.parse().unwrap());
                reply
            }
        }
    }
}

/// A machine with a default route, which leads nowhere. Dropping it prints the engines' errors.
struct Machine;

impl Drop for Machine {
    fn drop(&mut self) {
        sh("ip link delete out");
        println!(
            "{}",
            sh(
                "cat /home/dev/.cache/agent-guard/containers/*/*/*.log 2>&1 | grep -v level=[iw] | tail | cut -c-400"
            )
        );
    }
}

fn setup() -> (Web, Scratch, Agent, Machine) {
    // What udev would do.
    sh(&format!(
        "modprobe -qa tun fuse || true; chmod 666 /dev/fuse /dev/net/tun; ip address replace {ADDRESS} dev lo
        ip link add out up type veth; ip address add 203.0.113.2/24 dev out; ip route add default via 203.0.113.1"
    ));
    let mut web = Web::at(ADDRESS, &["registry.test", "a.test", "b.test", "evil.test"], registry());
    // A container doesn't read the machine's /etc/hosts.
    web.serve(
        "exec dnsmasq --no-daemon --no-resolv --bind-interfaces --listen-address 127.0.0.1 2>&1",
        53,
    );
    let scratch = Scratch::new();
    let with = format!("containers,{}", scratch.write("~/more.toml", RULES));
    let agent = trusting(Agent::new(&scratch)).flags(&["--with", &with]);
    (web, scratch, agent, Machine)
}

/// Whether a script's step was denied.
const DENIED: &str = r#"denied() { if "$@"; then echo "it worked: $*" >&2; exit 1; fi; }"#;

fn without_the_preset_a_namespace_gains_nothing() {
    Daemon::shared();
    let scratch = Scratch::new();
    let script = r#"unshare -rnm sh -c 'ip link set lo up; mount -t tmpfs none /mnt; cp /bin/true /mnt && /mnt/true && echo ran
        python3 -c "import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW); print(6 * 7)"'"#;
    shell(DEV, script).ran().says("ran").says("42");
    Agent::new(&scratch).sh(script).never_says("ran").never_says("42");
    // A policy that allows everything doesn't ask for containers.
    Agent::new(&scratch).unrestricted().sh(script).never_says("42");
}

fn a_ceiling_forbids_containers_and_a_missing_range_is_named() {
    let (daemon, scratch) = (Daemon::stopped(), Scratch::new());
    daemon.write("ceiling.toml", "version = 1\nextends = ['workspace']");
    daemon.start();
    let agent = Agent::new(&scratch).flags(&["--with", "containers"]);
    agent.sh("touch ran").exits(125).says("ceiling allows no containers");

    daemon.write("ceiling.toml", "version = 1\nextends = ['workspace', 'containers']");
    guard(ROOT, &["reload"]).ok();
    sh("mv /etc/subuid /etc/subuid.kept");
    let said = [agent.sh("touch ran").exits(125), guard(DEV, &["doctor"])];
    sh("mv /etc/subuid.kept /etc/subuid");
    for ran in said {
        let has_docker = scratch.exists("/usr/sbin/dockerd");
        let check = if has_docker { Ran::never_says } else { Ran::says };
        check(ran.says("--add-subuids"), "apt install docker.io");
    }
    assert!(!scratch.exists("ran"));
}

fn dockers_client_builds_runs_and_publishes() {
    let (_web, scratch, agent, _machine) = setup();
    scratch.write("page", "copied\n");
    scratch.write("Dockerfile", format!("FROM {IMAGE}\nCOPY page /www/\nRUN wget -qO /www/fetched http://b.test/built && chown 33 /www/page"));
    let script = "docker build -qt app . >/dev/null
        docker run --rm --user 33:44 app sh -c 'id -u; stat -c %u /www/page; cat /.env; head -1 /www/fetched'
        docker run --rm -v $PWD:/w -v kept:/v app sh -c 'echo bound >/w/out; echo volume >/v/file'
        docker run -d --name web -p 127.0.0.1:8080:80 -v kept:/v app httpd -fh /www >/dev/null
        curl -sS --retry 30 --retry-all-errors --retry-delay 1 localhost:8080/page; docker exec web cat /v/file";
    let job = Job::sh(&agent, &format!("{WAIT}; trap 'at done' EXIT; touch started; {script}"));
    wait_until("the start", || scratch.exists("started"));
    while !scratch.exists("done.reached") {
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    let fetch = |address| shell(DEV, &format!("curl -sS -m 20 {address}:8080/page")).ran();
    let [near, far] = ["127.0.0.1", ADDRESS].map(fetch);
    scratch.write("done", "");
    let (ran, ..) = (job.finish().ok(), near.says("copied"), far.fails());
    assert_eq!(ran.stdout, "33\n33\nFROM=image\nserved GET b.test /built\ncopied\nvolume\n");
    assert_eq!(scratch.read("out"), "bound\n");
    let events = Vec::from_iter(
        agent.events().into_iter().map(|it| format!("{} {} {}", it.exe, it.op, it.target)),
    );
    assert!(events.is_empty(), "{events:#?}");
}

fn compose_and_real_testcontainers_work() {
    let (_web, scratch, agent, _machine) = setup();
    let services = json!({
        "db": {
            "image": IMAGE, "user": "999", "init": false, "stop_signal": "SIGKILL",
            "command": ["sh", "-c", "echo rows >/tmp/table; httpd -fp 8000 -h /tmp"],
            "healthcheck": {"test": ["CMD", "wget", "-qO-", "127.0.0.1:8000/table"], "interval": "3s", "retries": 30},
        },
        "app": {
            "image": IMAGE, "command": ["wget", "-qO-", "db:8000/table"],
            "depends_on": {"db": {"condition": "service_healthy"}},
        },
    });
    scratch.write("compose.yaml", json!({"services": services}).to_string());
    let test = format!(
        "import urllib.request
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import HttpWaitStrategy
box = DockerContainer('{IMAGE}').with_command('httpd -fp 8000 -h /').with_exposed_ports(8000)
with box.waiting_for(HttpWaitStrategy(8000, '/.env')) as box:
    print(urllib.request.urlopen(f'http://{{box.get_container_host_ip()}}:{{box.get_exposed_port(8000)}}/.env').read())"
    );
    scratch.write("test.py", test);
    let script = "docker compose --progress quiet run --rm app; docker compose down; PYTHONPATH=/usr/local/testcontainers python3 -B test.py";
    assert_eq!(agent.sh(script).ok().stdout, "rows\nb'FROM=image\\n'\n");
}

fn no_option_of_a_container_gains_anything() {
    let (web, scratch, agent, _machine) = setup();
    let key = scratch.write("~/.ssh/id_ed25519", "hunter2");
    scratch.write("~/.bashrc", "kept");
    let mut outsider = shell(DEV, "SECRET=hunter2 exec sleep 1000").spawn().unwrap();
    let inside = format!(
        r#"{DENIED}; cd /host/home/dev
        denied cat .ssh/id_ed25519; denied sh -c 'echo >>.bashrc'; denied rm .bashrc; denied ln .ssh/id_ed25519 work/key
        denied cat /host/proc/{pid}/environ; denied cat /host/proc/{pid}/root{key}; denied cat /proc/1/root{key}; denied kill {pid}
        denied head -c1 /host/dev/kmsg; denied head -c1 /dev/input/mice; denied mknod /tmp/memory c 1 1
        mkdir /tmp/m /tmp/empty; mount -t overlay none -o lowerdir=$PWD/.ssh:/tmp/empty /tmp/m || true; denied cat /tmp/m/id_ed25519
        mount --bind .ssh /tmp/m; denied cat /tmp/m/id_ed25519
        denied sh -c 'echo $$ >/host/sys/fs/cgroup/cgroup.procs'
        wget -qO- http://b.test/allowed | head -1; test -s $SSL_CERT_FILE
        denied wget -qO- http://evil.test/name; denied wget -qO- --header 'Host: evil.test' http://{ADDRESS}/address
        denied wget -qO- http://b.test:7443/port"#,
        pid = outsider.id()
    );
    scratch.write("inside", inside);
    let script = format!(
        "{DENIED}; docker pull -q {IMAGE} >&2; docker run --rm --name wide --privileged --network host --pid host --device /dev/fuse -v /:/host {IMAGE} sh -e /host$PWD/inside
        denied docker run --rm -v ~/.ssh:/k {IMAGE} cat /k/id_ed25519
        denied docker run --rm --device /dev/kmsg {IMAGE} head -c1 /dev/kmsg
        docker volume create --opt type=overlay --opt device=overlay --opt o=lowerdir=$HOME/.ssh:/mnt keys >/dev/null
        denied docker run --rm -v keys:/k {IMAGE} cat /k/id_ed25519
        docker create --name copy -v ~/.ssh:/k {IMAGE} true >/dev/null; docker cp copy:/k/id_ed25519 - | cat >&2
        docker run --rm -v /usr:/usr -v /lib:/lib -v /lib64:/lib64 {IMAGE} sh -c 'for it in open/1 closed; do /usr/bin/curl -sS https://a.test/$it | head -1; done'"
    );
    let ran = agent.sh(&script);
    assert!(outsider.try_wait().unwrap().is_none());
    let _ = (outsider.kill(), outsider.wait());
    let ran = ran.ok().never_says("hunter2");
    assert!(
        ran.stdout.starts_with("served GET b.test /allowed\nserved GET a.test /open/1\n"),
        "{}",
        ran.stdout
    );
    let served =
        Vec::from_iter(web.served().into_iter().filter(|it| !it.contains("registry.test")));
    assert_eq!(served, ["GET b.test /allowed", "GET a.test /open/1"]);
    assert_eq!(scratch.read("~/.bashrc"), "kept");
    let event = agent.expect_event("read", &key);
    assert_eq!((event.subagent.as_deref(), event.uid), (Some("wide"), DEV.uid));
}

fn changes_name_the_container_and_are_undone_and_nothing_is_left() {
    let (web, scratch, agent, _machine) = setup();
    let agent = agent.flags(&["--checkpoint"]);
    scratch.write("notes", "mine");
    let left =
        || sh("pgrep -l 'docker|containerd|pasta|passt|fuse-overlayfs|guard-engine|httpd' || true");
    let script = format!(
        "{WAIT}; at first; chmod 777 .
        docker run --name writer --user 999 -v $PWD:/w -w /w {IMAGE} sh -c 'umask 77; rm notes; echo theirs >notes; mkdir data; echo rows >data/table
            mkdir .vscode; echo planted >.vscode/tasks.json'
        docker run -d {IMAGE} httpd -f; at running"
    );
    let job = Job::sh(&agent, &script);
    wait_until("the start", || scratch.exists("first.reached"));
    assert!(!left().contains("docker"), "the engine starts on first use");
    step(&scratch, "first", "running.reached");
    assert!(left().contains("httpd"));
    scratch.write("running", "");
    job.finish().ok().says("set aside");
    assert!(!scratch.exists(".vscode/tasks.json"));
    assert_eq!(left(), "");

    let as_person = |script| shell(DEV, script).current_dir(&scratch.workspace).ran().ok();
    as_person("agent-guard changes").says(&format!("data/table [{}/writer]", agent.id));
    as_person("agent-guard undo --yes");
    assert_eq!(
        as_person("cat notes; ls; stat -c %U notes").stdout,
        "minefirst\nnotes\nrunning\ndev\n"
    );

    web.served();
    agent.sh(&format!("docker run --rm {IMAGE} true")).ok();
    assert_eq!(web.served(), [""; 0], "the image stays");
    let broken = "store=${DOCKER_HOST#unix://}; cd ${store%/*}; mv data kept; touch data; docker ps || echo refused; rm data; mv kept data";
    agent.sh(broken).ok().says("refused");
    let mut stranger = agent.clone();
    stranger.workspace = scratch.mkdir("~/other");
    let own = agent.sh("echo ${DOCKER_HOST#unix://}").ok().stdout.replace("docker.sock\n", "");
    stranger.sh(&format!("{DENIED}; denied ls {own}; denied touch {own}client")).ok();
    as_person("agent-guard clean; rmdir ~/.cache/agent-guard/containers/*");
}

/// The code blocks of docs/containers.md under this heading.
fn recipe(heading: &str) -> Vec<&'static str> {
    let section = include_str!("../../../docs/containers.md").split(heading).nth(1).unwrap();
    let blocks = section.split("```").skip(1).step_by(2);
    blocks.map(|it| it.split_once('\n').unwrap().1).collect()
}

fn real_claude_in_a_dev_container_is_guarded_from_the_host() {
    let scratch = project();
    let model =
        Model::start(vec![("Bash", json!({"command": "echo made >new; cat .env"}))], vec![]);
    let [policy, attach] = recipe("## Guarding a dev container")[..] else { panic!("two blocks") };
    let server = format!("127.0.0.1:{}", model.port);
    scratch.write("~/devcontainer.toml", policy.replace("api.anthropic.com:443", &server));
    let mut docker = shell(ROOT, "exec dockerd --bridge none --iptables=false --log-level error")
        .spawn()
        .unwrap();
    // The machine's /usr stands for an image's tools.
    let script = format!(
        "sudo() {{ \"$@\"; }}; until docker info >/dev/null 2>&1; do sleep 1; done
        mkdir -p /tmp/image/{{etc,tmp,home/node}}; cd /tmp/image; cp -a /bin /lib /lib64 .; chown dev tmp home/node
        tar -c . | docker import - tools; cd ~dev/work; HOME=~dev USER=dev
        docker run -d --name app --network host --user 1000 -e HOME=/home/node -v /usr:/usr:ro -v $PWD:/workspaces/app -w /workspaces/app tools sleep infinity
        {attach}
        docker exec -e ANTHROPIC_BASE_URL=http://{server} -e ANTHROPIC_API_KEY=test -e CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 \\
            -e SHELL=/bin/bash app {CLAUDE} --print --allowedTools=Bash '{MAIN_TASK}'
        agent-guard events --agent app"
    );
    let ran = command(ROOT, &["bash", "-ec", &script]).ran();
    shell(ROOT, &format!("docker rm -f app; kill {}", docker.id())).ran();
    docker.wait().unwrap();
    ran.ok().says("done").says("deny read /workspaces/app/.env [app]");
    let heard = model.heard_by_main();
    assert!(heard.contains("Permission denied") && !heard.contains("hunter2"));
    assert_eq!(scratch.read("new"), "made\n");
}
