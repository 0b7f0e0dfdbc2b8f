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
        "extends = ['claude']\nexcept = {read = ['~/.claude', '~/.claude.json*'], write = ['~/.claude/jobs'], connect = ['api.anthropic.com:443']}",
    );
    Process::ALL.into_iter().for_each(|it| expect_as(it, &lifted, &lines.replace('V', "allow")));
}

#[test]
fn every_harness_protects_the_others_settings_and_names_no_interpreter() {
    for Tool { name, .. } in Tool::harnesses() {
        let policy = policy(&format!("extends = ['{name}']"));
        expect(
            &policy,
            "deny write /h/work/.claude/settings.json\n deny write /h/work/.mcp.json\n deny write /h/work/.codex/config.toml
             deny write /h/work/.gemini/settings.json\n deny write /h/work/.pi/extensions/a.ts\n deny write /h/work/opencode.json
             deny write /h/work/.github/hooks/a.json\n deny write /h/work/.openclaw/extensions/a\n allow write /h/work/.github/a.md",
        );
        for program in ["/usr/bin/node", "/usr/bin/bash", "/h/.local/bin/node", "/usr/bin/env"] {
            assert!(!policy.names_program(&Target::file(program)), "{name}: {program}");
        }
    }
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

    let warnings = policy(&agents.replace("{a,b}", "bash")).warnings(&context());
    let said = Vec::from_iter(warnings.iter().map(|it| &it.message[..16]));
    assert_eq!(said, ["it names an inte", "it has no effect"]);
}

#[test]
fn keep_wins_unless_drop_names_the_variable_in_full() {
    let policy =
        policy("extends = ['pi']\nenv = {drop = ['OPENAI_API_KEY'], keep = ['NPM_TOKEN']}");
    let names = [
        "ANTHROPIC_API_KEY",
        "NPM_TOKEN",
        "PATH",
        "SSH_AUTH_SOCK",
        "OPENAI_API_KEY",
        "GH_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
    ];
    assert_eq!(
        names.map(|it| policy.env().drops(it.as_bytes())),
        [false, false, false, false, true, true, true]
    );
    assert!(!super::policy("extends = ['claude', 'codex', 'openclaw']").env().drops_any());
    for bad in [
        "env.drop = ['$A']",
        "env.drop = ['A=b']",
        "env.drops = []",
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
