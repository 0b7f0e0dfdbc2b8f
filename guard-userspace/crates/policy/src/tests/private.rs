//! `[private]` and `[env]`.

use super::*;
use crate::tools::Tool;

#[test]
fn a_private_rule_allows_the_agent_and_denies_its_children() {
    let policy = policy(
        "allow.write = ['/a/**']\nallow.connect = ['*:443']\ndeny.read = ['/a/token/hidden']\nask.write = ['/b/asked']
         private = {read = ['/a/token', '!/a/token/open'], write = ['/a/state', '/b'], connect = ['10.0.0.1:443', 'api.test:443']}",
    );
    let lines = "V read /a/token/x\n V write /a/token/x\n V write /a/state\n V delete /a/state\n V read /b/x
        V connect 10.0.0.1:443\n V connect api.test:443
        allow read /a/state\n allow read /a/token/open\n deny read /a/token/hidden\n allow connect 10.0.0.2:443";
    expect_as(Process::Agent, &policy, &(lines.replace('V', "allow") + "\nask write /b/asked"));
    expect_as(Process::Child, &policy, &(lines.replace('V', "deny") + "\ndeny write /b/asked"));
}

#[test]
fn except_gives_children_back_what_a_preset_keeps_from_them() {
    let lines = "V read /h/.claude/.credentials.json\n V write /h/.claude.json\n V connect api.anthropic.com:443\n V write /h/.claude/jobs/a";
    let claude = policy("extends = ['claude']");
    expect_as(Process::Agent, &claude, &lines.replace('V', "allow"));
    expect_as(Process::Child, &claude, &lines.replace('V', "deny"));
    let lifted = policy(
        "extends = ['claude']\nexcept = {read = ['~/.claude', '~/.claude.json*'], write = ['~/.claude/jobs', '~/.claude.json*'], connect = ['api.anthropic.com:443']}",
    );
    Process::ALL.into_iter().for_each(|it| expect_as(it, &lifted, &lines.replace('V', "allow")));
}

#[test]
fn every_harness_protects_the_others_settings_and_only_openclaw_names_an_interpreter() {
    for Tool { name, .. } in Tool::harnesses() {
        let policy = policy(&format!("extends = ['{name}']"));
        expect(
            &policy,
            "review write /h/work/.claude/settings.json\n review write /h/work/.mcp.json\n review write /h/work/.codex/config.toml
             review write /h/work/.gemini/settings.json\n review write /h/work/.pi/extensions/a.ts\n review write /h/work/opencode.json
             review write /h/work/.github/hooks/a.json\n review write /h/work/.openclaw/extensions/a\n allow write /h/work/.github/a.md",
        );
        for program in ["/usr/bin/node", "/usr/bin/bash", "/h/.local/bin/node", "/usr/bin/env"] {
            // `real_openclaw_…` shows that its commands and MCP servers are children all the same.
            let is_named = *name == "openclaw" && program.ends_with("/node");
            assert_eq!(policy.names_program(&Target::file(program)), is_named, "{name}: {program}");
        }
    }
}

#[test]
fn no_node_that_a_child_can_replace_keeps_openclaws_rights() {
    let table = compile(&Stack::of(policy("extends = ['openclaw']")), &one_disk()).unwrap();
    let is_program = |path: String| {
        field(&table, &keys(&Target::file(&path))[0], record::FLAGS) & record::PROGRAM != 0
    };
    let places = [
        "/h/work",
        "/tmp/a",
        "/tmp/agent-tmp-1000",
        "/h/.openclaw/workspace",
        "/h/.cache/agent-guard/stores/npm",
    ];
    assert_eq!(places.map(|it| is_program(format!("{it}/bin/node"))), [false; 5]);
    assert!(is_program("/usr/bin/node".into()));
}

#[test]
fn a_program_must_be_named_by_the_ceiling_too_and_out_of_childrens_reach() {
    let agents = "allow.write = ['/work/**']\nprivate = {read = ['/t'], program = ['/bin/{a,b}', '/work/c']}";
    let ceiling = policy(
        "default.write = 'allow'\nprivate = {read = ['/t'], program = ['/bin/a', '/work/c']}",
    );
    let stack = Stack { ceiling: Some(ceiling.into()), ..Stack::of(policy(agents)) };
    let table = compile(&stack, &one_disk()).unwrap();
    let is_program =
        |path| field(&table, &keys(&Target::file(path))[0], record::FLAGS) & record::PROGRAM != 0;
    assert_eq!(["/bin/a", "/bin/b", "/work/c"].map(is_program), [true, false, false]);

    let warnings = policy(&agents.replace("{a,b}", "bash")).warnings(&context(), UID);
    let said = Vec::from_iter(warnings.iter().map(|it| &it.message[..16]));
    assert_eq!(said, ["it names an inte", "it has no effect"]);
}

#[test]
fn keep_wins_unless_drop_names_the_variable_in_full() {
    let policy =
        policy("extends = ['pi']\nenv = {drop = ['OPENAI_API_KEY'], keep = ['NPM_TOKEN']}");
    let names = ["ANTHROPIC_API_KEY", "NPM_TOKEN", "PATH", "OPENAI_API_KEY", "GH_TOKEN"];
    let passed = names.map(|it| policy.env().pass(it, "x").is_some());
    assert_eq!(passed, [true, true, true, false, false]);
    for bad in [
        "env.drop = ['$A']",
        "env.drop = ['A=b']",
        "env.drops = []",
        "env.keep = ['${secrets}']",
        "private.exec = []",
        "private.connect = ['self']",
    ] {
        assert_eq!(
            try_policy(bad, &context()).unwrap_err().location(),
            Some(("<test>", 2)),
            "{bad}"
        );
    }
}

#[test]
fn a_harness_gets_only_its_own_providers_secrets() {
    let keys = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GH_TOKEN"];
    for (preset, passed) in [
        ("workspace", [false, false, false]),
        ("read-only", [false, false, false]),
        ("assistant", [false, false, false]),
        ("claude", [true, false, false]),
        ("claude-base", [true, false, false]),
        ("codex", [false, true, false]),
    ] {
        let policy = policy(&format!("extends = ['{preset}']"));
        assert_eq!(keys.map(|it| policy.env().pass(it, "x").is_some()), passed, "{preset}");
    }
}

#[test]
fn only_a_proxy_and_a_server_on_loopback_keep_their_logins() {
    let policy = policy("extends = ['workspace']");
    for (name, value, is_whole) in [
        ("https_proxy", "http://me:a@proxy.test:3128", true),
        ("DATABASE_URL", "postgres://me:a@localhost/app", true),
        ("DATABASE_URL", "postgres://me:a@[::1]:5432/app", true),
        ("DATABASE_URL", "postgres://me:a@localhost.test/app", false),
        ("GOPROXY", "http://me:a@127.0.0.1/,https://me:a@go.test", false),
    ] {
        let expected = if is_whole { value.into() } else { value.replace("me:a@", "") };
        assert_eq!(policy.env().pass(name, value), Some(expected));
    }
}

#[test]
fn a_ceiling_drops_secrets_only_if_it_says_so() {
    for (presets, is_dropped) in [("'workspace'", false), ("'workspace', 'no-tokens'", true)] {
        let text = format!("version = 1\nextends = [{presets}]");
        let ceiling = load_text("test", &text).unwrap().into_ceiling();
        let passed =
            ceiling.resolve(&context(), &EmptySystem).unwrap().env().pass("ANTHROPIC_API_KEY", "x");
        assert_eq!(passed.is_none(), is_dropped);
    }
}
