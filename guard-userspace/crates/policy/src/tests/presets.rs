//! What the presets promise.

use super::*;

fn preset(name: &str) -> Resolved {
    policy(&format!("extends = ['{name}']"))
}

#[test]
fn every_preset_compiles_without_a_warning() {
    for name in preset_names() {
        let policy = preset(name);
        compile(&Stack::of(policy.clone()), &one_disk()).unwrap();
        assert_eq!(policy.warnings(&context(), UID), [], "{name}");
    }
}

#[test]
fn system_grants_no_program_and_no_network() {
    expect(
        &preset("system"),
        "allow read /usr/lib/x\n allow read /etc/resolv.conf\n allow read /etc/ssl/certs/a.pem
         allow write /dev/null\n allow write /dev/pts/3\n allow write /proc/7/uid_map\n allow read /
         deny read /etc/shadow\n deny read /etc/ssl/private/a.key\n deny read /h/\n deny write /etc/hosts
         deny exec /usr/bin/ls\n deny connect 127.0.0.1:80\n deny write /proc/7/mem",
    );
}

#[test]
fn workspace_protects_secrets_and_what_runs_later() {
    expect(
        &preset("workspace"),
        "allow write /h/work/src/a.c\n allow exec /h/work/a.out\n allow write /h/work/.git/index
         deny read /h/work/.env\n deny read /h/work/a/.env.local\n allow read /h/work/.env.example
         allow write /h/work/.env/bin/python\n allow write /h/work/node_modules/a/.env
         review write /h/work/.git/hooks/pre-commit\n review write /h/work/.git/config
         review write /h/work/.git/commondir\n review write /h/work/new/.git/config
         review write /h/work/HEAD/.git/config\n allow write /h/work/HEAD/a\n review write /h/work/a/HEAD
         review write /h/work/.git/unknown\n allow write /h/work/.git/hooks/pre-commit.sample
         review write /h/work/.git/modules/a/objects/hooks/pre-push\n allow write /h/work/.git/modules/a/b/objects/ab
         deny read /h/.ssh/id_ed25519\n deny read /h/.aws/credentials\n deny read /h/.cargo/credentials.toml
         deny write /h/.bashrc\n allow read /h/.gitconfig\n allow exec /h/.cargo/bin/cargo
         deny write /h/.cargo/bin/cargo\n deny write /h/.cargo/config.toml\n deny read /h/notes
         deny delete /h/notes\n deny connect 192.0.2.1:443\n allow read /h/\n deny read /h/other/",
    );
}

#[test]
fn read_only_writes_to_devices_but_not_to_the_workspace() {
    expect(
        &preset("read-only"),
        "allow read /h/work/a\n deny write /h/work/a\n deny write /tmp/a\n deny read /h/work/.env
         allow write /dev/shm/a\n allow write /dev/tty\n allow exec /usr/bin/git",
    );
}

#[test]
fn codexs_sandbox_can_make_its_mount_points_and_nothing_in_them() {
    expect(
        &preset("codex-shell"),
        "allow write /h/work/.codex/\n allow write /tmp/.git/\n allow write /tmp/agent-tmp-1000/.git/
         deny write /tmp/agent-tmp-1000/.git/config\n deny write /tmp/agent-tmp-1000/a",
    );
}

#[test]
fn ordinary_directories_of_a_workspace_move_freely() {
    let table = compile(&Stack::of(preset("workspace")), &one_disk()).unwrap();
    let class = |directory: &str| move_class(&table, directory);
    for directory in ["/h/work/targetAb12Cd", "/h/work/a/b"] {
        assert_eq!(class("/h/work/target"), class(directory), "{directory}");
    }
    assert_eq!(class("/h/work/node_modules/a"), class("/h/work/node_modules/.a-1"));
    for directory in
        ["/h/work/.git", "/h/work/.github", "/h/work/.env", "/h/work/node_modules/a", "/h/work"]
    {
        assert_ne!(class("/h/work/target"), class(directory), "{directory}");
    }
}

#[test]
fn assistant_has_three_tiers() {
    let assistant = preset("assistant");
    expect(
        &assistant,
        "allow command rg -n main\n allow command ls -la\n allow command python3.11 -c 1\n allow command npm test\n none command lsof
         deny command rm -rf /\n deny command rm -r -f --no-preserve-root /\n deny command rm / -rf
         deny command rm -fr /h\n deny command rm --recursive -- /h/\n deny command rm -rf /bin /boot
         none command rm -rf /h/work/build\n none command rm -rf build/\n none command rm -rf /tmp/h
         deny command mkfs.ext4 a\n deny command dd of=a if=b\n none command dd of=a
         deny command shutdown -h now\n deny command systemctl --force reboot\n deny write /dev/nvme0n1
         deny command | bash\n deny command | sh -s\n deny command | sh -s -- -y\n deny command | bash -x
         deny command | bash -e -x\n deny command | sh -\n allow command bash
         allow command | bash -c cat\n allow command | bash script\n allow command | bash -x script
         ask exec /usr/bin/git\n deny read /h/work/.env",
    );
    let stack = Stack::of(assistant);
    for (line, verdict) in [
        ("ls", Verdict::Allow),
        ("git status", Verdict::Allow),
        ("git push", Verdict::Ask),
        ("rm -rf /", Verdict::Deny),
    ] {
        let command = Target::parse(Op::Command, line).unwrap();
        assert_eq!(
            stack.explain_run_on(&[], &Target::file("/usr/bin/x"), &command).verdict,
            verdict
        );
    }
}

#[test]
fn registries_names_exact_hosts_on_https() {
    expect(
        &preset("registries"),
        "allow connect index.crates.io:443\n allow connect files.pythonhosted.org:443
         allow connect registry.npmjs.org:443\n allow connect codeload.github.com:443
         deny connect github.com:22\n deny connect gist.github.com:443\n deny read /etc/hosts",
    );
}
