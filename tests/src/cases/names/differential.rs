//! The kernel's verdict against `explain`'s, for addresses, host names and commands, under a
//! generated ceiling, agent policy and subagent policy with all three tiers.

use std::collections::BTreeMap;

use super::*;
use crate::cases::differential::Random;

cases!(Needs::PLAIN.timeout(900) => the_kernel_agrees_with_explain_on_generated_layers);

/// Each has an address of its own. `explain` judges a name without looking it up, so no generated
/// rule denies these addresses.
const HOSTS: [&str; 4] = ["app.example.test", "db.example.test", "evil.test", "wiki.corp.test"];
const HOST_RULES: &[&str] = &[
    "app.example.test:PORT",
    "*.example.test:*",
    "*.test:PORT",
    "evil.test:*",
    "*.corp.test:1-65535",
    "db.example.test:1",
];
const ADDRESSES: [&str; 4] = ["127.0.0.1", "127.0.0.77", "127.8.0.1", "::1"];
const ADDRESS_RULES: &[&str] = &[
    "127.0.0.1:PORT",
    "127.0.0.0/24:*",
    "127.0.0.0/8:PORT",
    "127.8.0.0/16:1-65535",
    "[::1]:*",
    "127.0.0.77:1",
];
const COMMANDS: [&str; 6] =
    ["true", "true a", "true a b", "true push --force", "uname -s", "uname -r"];
const COMMAND_RULES: &[&str] =
    &["true", "true *", "true a*", "true * --force", "uname *", "uname -s", "true a b"];
const FILES: [&str; 4] = ["a.key", "b.txt", "dir/a.key", "dir/c"];
const FILE_RULES: &[&str] =
    &["**/*.key", "${workspace}/dir", "${workspace}/b.*", "${workspace}/*/c"];

fn layer(random: &mut Random, tiers: &[&str]) -> String {
    let mut text =
        "version = 1\ndefault = { read = 'allow', write = 'allow', exec = 'allow' }\n".to_owned();
    for &tier in tiers {
        let count = if tier == "allow" { 5 } else { random.below(2) };
        let mut pick = |choices, count| Vec::from_iter((0..count).map(|_| random.pick(choices)));
        let connect = [pick(HOST_RULES, count), pick(ADDRESS_RULES, count)].concat();
        let (commands, files) = (pick(COMMAND_RULES, count.min(1)), pick(FILE_RULES, count.min(1)));
        text +=
            &format!("[{tier}]\nconnect = {connect:?}\ncommand = {commands:?}\nread = {files:?}\n");
    }
    text
}

/// Tries things in a guarded process, and tells what the kernel made of each.
struct Observer<'a> {
    probe: Probe,
    agent: &'a Agent,
    net: &'a Net,
    asked: Option<u64>,
}

impl Observer<'_> {
    fn has_asked(&mut self) -> bool {
        let labels = [("agent", &*self.agent.id), ("verdict", "ask")];
        std::mem::replace(&mut self.asked, Metrics::scrape().get("denials_total", &labels))
            < self.asked
    }

    fn verdict(&mut self, op: &str, target: &str, explained: &str) -> &'static str {
        let call = match (op, target.rsplit_once(':')) {
            ("read", _) => Call::Read(target.into()),
            ("command", _) => Call::Exec(target.split(' ').map(String::from).collect()),
            (_, Some((host, _))) if HOSTS.contains(&host) => match &*resolve(&mut self.probe, host)
            {
                // A look-up has no port, so it asks if the name is asked on any.
                "" => return if self.has_asked() && explained != "deny" { "ask" } else { "deny" },
                address => self.net.connect(address),
            },
            _ => Call::Connect(target.into()),
        };
        match self.probe.call(&call) {
            Ok(_) => {
                while self.net.listener.accept().is_ok() {}
                "allow"
            }
            Err(_) if self.has_asked() => "ask",
            Err(_) => "deny",
        }
    }
}

fn the_kernel_agrees_with_explain_on_generated_layers() {
    // An asked command is killed when nobody answers.
    let daemon = Daemon::with_config("approvals.timeout = '1s'");
    let (net, scratch) = (Net::start(), Scratch::new());
    net.listener.set_nonblocking(true).unwrap();
    // `explain` takes one command at a time.
    let batches: Vec<(&str, Vec<String>)> = [
        ("connect", HOSTS.iter().chain(&ADDRESSES).map(|host| net.target(host)).collect()),
        ("read", FILES.map(|file| scratch.write(file, "")).into()),
    ]
    .into_iter()
    .chain(COMMANDS.map(|command| ("command", vec![command.into()])))
    .collect();
    let (mut seen, mut wrong) = (BTreeMap::<_, u32>::new(), Vec::new());
    for seed in 1..=size("DIFFERENTIAL_LAYERS", 3) {
        let mut random = Random::new(seed);
        let ceiling = net.fill(&layer(&mut random, &["allow", "deny"]));
        let [own, nested] =
            [(); 2].map(|()| net.fill(&layer(&mut random, &["allow", "ask", "deny"])));
        daemon.write("ceiling.toml", if seed % 2 == 0 { &ceiling } else { ALLOW_EVERYTHING });
        guard(ROOT, &["reload"]).ok();
        let (agent, nested_file) =
            (Agent::new(&scratch).policy(&own), scratch.write("nested.toml", &nested));
        let enter = ["agent-guard", "run", "--subagent", "inner", "--policy", &nested_file, "--"];
        for (prefix, flags) in [(&[][..], &[][..]), (&enter, &["--subagent", "inner"])] {
            let mut run = agent.command(&[prefix, Probe::ARGV].concat());
            run.stderr(Stdio::null());
            let mut observer =
                Observer { probe: Probe::start(run), agent: &agent, net: &net, asked: None };
            observer.has_asked();
            for (op, targets) in &batches {
                let mut explain =
                    command(DEV, &["agent-guard", "explain", "--json", "--agent", &agent.id]);
                let explained = explain.args(flags).arg(op).args(targets).ran();
                assert_eq!(explained.stdout.lines().count(), targets.len(), "{}", explained.stderr);
                for (target, line) in targets.iter().zip(explained.stdout.lines()) {
                    let answer: serde_json::Value = serde_json::from_str(line).unwrap();
                    let kernel = observer.verdict(op, target, answer["verdict"].as_str().unwrap());
                    if answer["verdict"] != kernel {
                        wrong.push(format!("seed {seed} {flags:?}: {kernel}, but {line}"));
                    }
                    *seen.entry((op, kernel)).or_default() += 1;
                }
            }
            observer.probe.finish();
        }
    }
    println!("{seen:?}");
    assert!(wrong.is_empty(), "the kernel disagrees:\n{}", wrong.join("\n"));
    assert_eq!(seen.len(), 9, "each operation got each verdict");
}
