//! Checks of the Ansible role, through the shipped playbook.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::host;
use crate::lab::{Host, Lab, deploy_dir};

const INSTALLED: &str = "/etc/agent-guard/policies/fleet.toml";

struct Play {
    succeeded: bool,
    output: String,
}

impl Play {
    /// Runs the playbook with `policy` as fleet.toml and with these variables on top of the usual.
    fn run(lab: &Lab, hosts: &[&Host], policy: &str, variables: Value) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        fs::write(dir.path().join("fleet.toml"), policy)?;
        let entry =
            |host: &&Host| (format!("linux-{}", host.kernel), json!({"ansible_port": host.port}));
        let inventory = json!({"all": {
            "hosts": serde_json::Map::from_iter(hosts.iter().map(entry)),
            "vars": {
                "ansible_python_interpreter": "/usr/bin/python3",
                "ansible_ssh_args": format!("-F {:?}", lab.path("ssh_config")),
                "ansible_timeout": 300,
                "agent_guard_deb": lab.path("package.deb"),
                "agent_guard_policies": [dir.path().join("fleet.toml")],
                "agent_guard_metrics": "0.0.0.0:9477",
                "agent_guard_shims": ["claude"],
                "agent_guard_shim_options": ["--policy", "fleet"],
            },
        }});
        fs::write(dir.path().join("inventory.json"), inventory.to_string())?;

        let tools = host::output(&mut Command::new(deploy_dir().join("test/install-tools")))?;
        let mut ansible = Command::new(format!("{tools}/bin/ansible-playbook"));
        ansible.current_dir(deploy_dir().join("ansible")).stdin(Stdio::null());
        ansible.env("ANSIBLE_HOME", dir.path()).env("LC_ALL", "C.UTF-8").env("NO_COLOR", "1");
        ansible.args(["--extra-vars", "agent_guard_batches=100%"]);
        ansible.arg("--inventory").arg(dir.path().join("inventory.json"));
        let result = ansible.args(["--extra-vars", &variables.to_string(), "site.yml"]).output()?;
        let output = String::from_utf8_lossy(&[result.stdout, result.stderr].concat()).into_owned();
        Ok(Self { succeeded: result.status.success(), output })
    }

    /// Fails unless the play succeeded with these numbers of changed tasks, one for each host.
    fn changed(&self, expected: &[u32]) -> Result<()> {
        let recap = self.output.rsplit("PLAY RECAP").next().unwrap_or_default();
        let count = |word: &str| word.strip_prefix("changed=")?.parse().ok();
        let changed: Vec<u32> = recap.split_whitespace().filter_map(count).collect();
        ensure!(self.succeeded && changed == expected, "expected {expected:?}:\n{}", self.output);
        Ok(())
    }

    fn failed_saying(&self, words: &str) -> Result<()> {
        ensure!(
            !self.succeeded && self.output.contains(words),
            "no {words:?} in:\n{}",
            self.output
        );
        Ok(())
    }
}

fn policy() -> Result<String> {
    fs::read_to_string(deploy_dir().join("test/fleet.toml")).context("can't read the test policy")
}

/// The package file, the package, the policies and the shims.
const FIRST_CHANGES: u32 = 4;

pub fn sets_up(lab: &Lab, [one, two]: &[Host; 2]) -> Result<()> {
    Play::run(lab, &[one, two], &policy()?, json!({}))?.changed(&[FIRST_CHANGES; 2])
}

pub fn is_idempotent(lab: &Lab, [one, two]: &[Host; 2]) -> Result<()> {
    Play::run(lab, &[one, two], &policy()?, json!({}))?.changed(&[0, 0])
}

pub fn refuses_a_bad_policy(lab: &Lab, host: &Host) -> Result<()> {
    let misspelt = policy()?.replace("[deny]", "[dney]");
    Play::run(lab, &[host], &misspelt, json!({}))?.failed_saying("`agent-guard check")?;
    ensure!(host.shell(&format!("cat {INSTALLED}"))? == policy()?, "the policy was replaced");
    Ok(())
}

pub fn changes_a_policy(lab: &Lab, host: &Host) -> Result<()> {
    let looser = policy()?.replace("/srv/secret", "/srv/other");
    Play::run(lab, &[host], &looser, json!({}))?.changed(&[1])?;
    host.check("secret_is readable")
}

pub fn rolls_back(lab: &Lab, host: &Host) -> Result<()> {
    Play::run(lab, &[host], "not used", json!({"agent_guard_rollback": true}))?.changed(&[1])?;
    ensure!(host.shell(&format!("cat {INSTALLED}"))? == policy()?, "the old policy isn't back");
    host.check("secret_is denied")
}

pub fn requires_the_guard(lab: &Lab, host: &Host) -> Result<()> {
    let play = Play::run(lab, &[host], &policy()?, json!({"agent_guard_require": ["claude"]}))?;
    ensure!(play.succeeded, "{}", play.output);
    host.check("a_required_agent_starts_only_by_its_shim")
}

pub fn restores_refused_settings(lab: &Lab, host: &Host) -> Result<()> {
    let read = || host.shell("cat /etc/agent-guard/config.toml");
    let before = read()?;
    Play::run(lab, &[host], &policy()?, json!({"agent_guard_extra_config": "no_such_key = 1"}))?
        .failed_saying("The old files are back in force")?;
    ensure!(read()? == before, "the old settings aren't back");
    host.check("metric_is enforcing 1")
}

pub fn adds_bpf_to_lsm(lab: &Lab, host: &Host) -> Result<()> {
    let play = |variables| Play::run(lab, &[host], &policy()?, variables);
    host.check("install_bootloader")?;
    // The kernel's command line takes the place of the shims.
    play(json!({}))?.changed(&[FIRST_CHANGES])?;
    host.check("doctor_says needs_reboot")?;
    play(json!({}))?.changed(&[0])?;
    // The reboot and the shims.
    play(json!({"agent_guard_reboot": true}))?.changed(&[2])?;
    host.check("bpf_was_added_to_the_other_modules")?;
    play(json!({"agent_guard_reboot": true}))?.changed(&[0])
}

/// Runs the tutorial's last `sh` block, in a copy of deploy/ that has its inventory and policy.
pub fn follows_the_tutorial(lab: &Lab, guest: &Host) -> Result<()> {
    let page = fs::read_to_string(host::root().join("docs/admin-tutorial.md"))?;
    let block = |kind: &str| {
        let (_, rest) = page.rsplit_once(&format!("```{kind}\n"))?;
        rest.split("```").next()
    };
    let (inventory, script) = block("ini").zip(block("sh")).context("the tutorial has changed")?;
    let variables = inventory.split_once("[all:vars]").context("no variables")?.1;
    let (dir, ssh_config) = (tempfile::tempdir()?, lab.path("ssh_config"));
    let hosts = format!("guest ansible_port={}\n[all:vars]{variables}", guest.port);
    fs::write(dir.path().join("hosts.ini"), hosts)?;
    fs::write(dir.path().join("team.toml"), policy()?)?;
    fs::copy(lab.path("package.deb"), dir.path().join("agent-guard_0.2.0-1_amd64.deb"))?;
    host::run(Command::new("cp").arg("-r").arg(deploy_dir()).arg(dir.path()))?;

    let tools = host::output(&mut Command::new(deploy_dir().join("test/install-tools")))?;
    let mut shell = Command::new("bash");
    shell.args(["-ec", &format!("PATH={tools}/bin:$PATH\n{script}")]).stdin(Stdio::null());
    shell.current_dir(&dir).env("HOME", dir.path()).env("LC_ALL", "C.UTF-8");
    shell.env("ANSIBLE_SSH_ARGS", format!("-F {ssh_config:?}")).env("ANSIBLE_TIMEOUT", "300");
    host::output(&mut shell)?;
    let installed =
        guest.shell("cat /etc/agent-guard/policies/team.toml; agent-guard shims list")?;
    ensure!(installed.starts_with(&policy()?) && installed.contains("claude"), "{installed}");
    Ok(())
}
