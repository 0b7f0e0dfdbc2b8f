//! Floods and faults affect neither enforcement nor other clients.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use crate::support::daemon::{AGENT_SOCKET, CONTROL_SOCKET, EVENT_LOG};
use crate::support::*;

cases!(Needs::PLAIN.timeout(3000) => a_flood_is_counted_exactly_and_drowns_no_other_agent);
cases!(Needs::PLAIN.timeout(3000) => hundreds_of_scopes_work_at_once);
cases!(
    a_stuck_reader_holds_nobody_up,
    garbage_on_the_sockets_holds_nobody_up,
    the_log_survives_a_torn_line_and_a_full_disk_and_rotates,
);

fn daemon_memory_kib() -> u64 {
    sh(&format!("awk '/RssAnon/ {{ print $2 }}' /proc/{}/status", Daemon::broker()))
        .parse()
        .unwrap()
}

/// A new agent is guarded, and its event reaches the log.
#[track_caller]
fn assert_in_service(scratch: &Scratch) {
    let (agent, secret) = (Agent::new(scratch).rules(NO_ENV), scratch.write(".env", ""));
    agent.sh("cat .env").exits(1);
    agent.expect_event("read", &secret);
    assert_eq!(Metrics::health(), Some(200));
}

/// Denials of `count` different targets, which can't be folded into one event.
fn deny_distinct(probe: &mut Probe, scratch: &Scratch, count: usize) {
    for number in 0..count {
        probe.is_denied(&Call::Create(scratch.path(&format!("~/{number:0200}"))));
    }
}

fn a_flood_is_counted_exactly_and_drowns_no_other_agent() {
    let _daemon = Daemon::own();
    let scratch = Scratch::new();
    let secret = scratch.write(".env", "");
    let [loud, quiet] = [(); 2].map(|()| Agent::new(&scratch).rules(NO_ENV));
    let (mut flooder, mut whisperer) = (loud.probe(), quiet.probe());
    let lost = || Metrics::scrape().get("events_lost_total", &[]).unwrap();
    let (lost_before, memory_before) = (lost(), daemon_memory_kib());

    // With the reader stopped, the first half is sure to overflow the ring buffer.
    let half = size("FLOOD", 30_000) / 2;
    let flood = Call::Read(".env".into()).times(half);
    signal(Daemon::broker(), Signal::STOP);
    assert_eq!(flooder.succeeds(&flood), "0");
    whisperer.is_denied(&Call::Read(secret.clone()));
    signal(Daemon::broker(), Signal::CONT);
    assert_eq!(flooder.succeeds(&flood), "0");

    quiet.expect_event("read", &secret);
    let counted = |agent: &Agent| Metrics::scrape().get("denials_total", &[("agent", &agent.id)]);
    assert_eq!((counted(&loud), counted(&quiet)), (Some(2 * half), Some(1)));
    wait_until("every denial to be logged or counted as lost", || {
        loud.logged().iter().map(|event| event.count).sum::<u64>() + lost() - lost_before
            == 2 * half
    });
    let (lost, growth) = (lost() - lost_before, daemon_memory_kib().saturating_sub(memory_before));
    println!("{} denials, {lost} events lost, the daemon grew by {growth} KiB", 2 * half);
    assert!(lost > 0 && growth < 32 << 10);
}

fn a_stuck_reader_holds_nobody_up() {
    Daemon::shared();
    let scratch = Scratch::new();
    let mut follow = command(ROOT, &["agent-guard", "events", "--follow", "--json"]);
    let mut reader = follow.stdout(Stdio::piped()).spawn().unwrap();
    // Its `run` is stuck too.
    let mut probe = Agent::new(&scratch).rules("").probe();
    signal(probe.child.id(), Signal::STOP);
    // More than a pipe and a socket hold.
    deny_distinct(&mut probe, &scratch, 1500);
    assert_in_service(&scratch);
    reader.kill().unwrap();
    reader.wait().unwrap();
}

fn garbage_on_the_sockets_holds_nobody_up() {
    Daemon::shared();
    let (scratch, pid) = (Scratch::new(), Daemon::broker());
    let binary: Vec<u8> = (0..=255).collect();
    let (nested, endless) = ([vec![b'['; 100_000], vec![b'\n']].concat(), vec![b'x'; 40 << 20]);
    let garbage: [&[u8]; 7] = [b"", b"\n", b"{", b"{}\n", &binary, &nested, &endless];
    let mut held_open = Vec::new();
    for socket in [CONTROL_SOCKET, AGENT_SOCKET] {
        for bytes in garbage {
            let mut stream = UnixStream::connect(socket).unwrap();
            // The daemon may hang up before the end.
            let _ = stream.write_all(bytes);
            held_open.push(stream);
        }
    }
    for bytes in &garbage[..6] {
        let mut stream = std::net::TcpStream::connect("127.0.0.1:9477").unwrap();
        let _ = stream.write_all(bytes);
        std::mem::forget(stream);
    }
    // Another user's idle connections use up nothing that `dev` needs.
    let mut hog = Probe::unguarded(OTHER);
    hog.succeeds(&Call::Hold(CONTROL_SOCKET.into()).times(600));
    assert_in_service(&scratch);
    assert_eq!(Daemon::broker(), pid);
}

fn the_log_survives_a_torn_line_and_a_full_disk_and_rotates() {
    let daemon = Daemon::stopped();
    let _disk = Mount::new("-t tmpfs -o size=1M tmpfs", "/var/log/agent-guard");
    let torn = r#"{"version":1,"time":"20"#;
    fs::write(EVENT_LOG, torn).unwrap();
    daemon.write("config.toml", "[log]\nmax_bytes = 65536\nkeep = 2");
    daemon.start();
    let scratch = Scratch::new();
    assert_in_service(&scratch);
    guard(ROOT, &["events"]).ok().says(".env");

    let filler = "/var/log/agent-guard/filler";
    fs::write(filler, vec![0; 1 << 20]).unwrap_err();
    let agent = Agent::new(&scratch).rules("");
    let mut probe = agent.probe();
    deny_distinct(&mut probe, &scratch, 20);
    wait_until("a log error", || Metrics::scrape().get("log_errors_total", &[]) > Some(0));
    assert!(probe.finish().success());
    assert_eq!(agent.events().len(), 20);
    fs::remove_file(filler).unwrap();
    assert_in_service(&scratch);

    let mut probe = agent.probe();
    deny_distinct(&mut probe, &scratch, 600);
    probe.finish();
    assert_in_service(&scratch);
    wait_until("the oldest file to go", || {
        sh("cd /var/log/agent-guard; echo events*") == "events.jsonl events.jsonl.1 events.jsonl.2"
    });
    for number in [1, 2] {
        let file = format!("{EVENT_LOG}.{number}");
        assert!(!read_events(&file).is_empty() && fs::metadata(file).unwrap().len() < 2 * 65536);
    }
}

/// Starts subagents until there are `count` or one is refused. Each is denied once, and lives
/// until the end of the agent's input. Returns how many started, and the last one's reply.
fn start_subagents(agent: &Agent, count: u64) -> (Child, u64, String) {
    let script = format!(
        "exec 3<&0; started=0
         for n in $(seq {count}); do
             read -r reply < <(exec agent-guard run --subagent s$n -- \\
                 sh -c 'true 2>/dev/null <.env || echo denied; read line' 2>&1 <&3)
             [[ $reply == denied ]] || break
             started=$n
         done
         echo $started $reply; read -r line || true"
    );
    let mut run = agent.command(&["bash", "-c", &script]);
    run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut run = run.spawn().unwrap();
    let line = BufReader::new(run.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (started, reply) = line.split_once(' ').unwrap();
    (run, started.parse().unwrap(), reply.into())
}

fn hundreds_of_scopes_work_at_once() {
    let _daemon = Daemon::with_config("shares.scopes = 5000");
    let scratch = Scratch::new();
    let secret = scratch.write(".env", "");
    let (wanted, limit) = (size("SCOPES", 200), u64::from(guard_common::limits::MAX_SCOPES));
    let (mut scopes, mut runs) = (0, Vec::new());
    while scopes < wanted.min(limit) {
        // The agent takes a scope too, and has a limit of its own.
        let (agent, count) = (Agent::new(&scratch).rules(NO_ENV), (wanted - scopes - 1).min(999));
        let (run, started, reply) = start_subagents(&agent, count);
        runs.push(run);
        scopes += 1 + started;
        assert!(started == count || reply.contains(&limit.to_string()), "{scopes}: {reply}");
        assert_eq!(agent.status().unwrap()["subagents"].as_array().unwrap().len() as u64, started);
        wait_until("an event from each subagent", || {
            let events = agent.logged().into_iter().filter(|event| event.target == secret);
            events.map(|event| event.subagent).collect::<HashSet<_>>().len() as u64 == started
        });
    }
    println!("with {scopes} scopes the daemon has {} KiB", daemon_memory_kib());
    assert_eq!(scopes, wanted.min(limit));
    for mut run in runs {
        run.wait().unwrap();
    }
    wait_until("the cgroups to go", || daemon::agent_cgroups().is_empty());
    assert_in_service(&scratch);
}
