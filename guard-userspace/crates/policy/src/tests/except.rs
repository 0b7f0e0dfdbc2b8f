//! `[except]`, and what `check` says of rules that a deny makes useless.

use std::fs;

use super::*;

fn warnings(policy: &Resolved) -> Vec<String> {
    let warnings = policy.warnings(&context()).into_iter().map(|warning| warning.message);
    warnings.filter(|message| message.contains("no effect")).collect()
}

/// Loads the first of these files.
fn of_files(files: &[(&str, &str)]) -> Resolved {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(dir.path().join(name), format!("version = 1\n{text}")).unwrap();
    }
    let top = dir.path().join(files[0].0);
    load(top.to_str().unwrap(), NO_POLICIES.as_ref()).unwrap().resolve(&context()).unwrap()
}

#[test]
fn it_takes_patterns_out_of_extended_rules_and_grants_nothing() {
    let policy = policy(
        "extends = ['workspace', 'secrets']
         except.read = ['${workspace}/.env', '~/.aws']
         deny.write = ['${workspace}/.env']",
    );
    expect(
        &policy,
        "allow read /h/work/.env
         deny write /h/work/.env
         deny read /h/work/sub/.env
         deny read /h/work/.env.local
         deny read /h/.aws/credentials",
    );
    let listed = policy.to_string();
    assert_eq!(listed.matches("# <test>:3").count(), 2, "{listed}");
    assert!(listed.contains("[except]") && !listed.contains("!/h/.aws"), "{listed}");
}

#[test]
fn it_acts_on_asks_commands_addresses_and_names() {
    let base = "default = { connect = 'allow' }
        ask.command = ['git *']
        deny.connect = ['10.0.0.0/8:*', '*.example.com:*']";
    let top = "extends = ['./base.toml']
        except = { command = ['git status'], connect = ['10.0.0.5:5432', 'api.example.com:443'] }";
    expect(
        &of_files(&[("top.toml", top), ("base.toml", base)]),
        "none command git status
         ask command git push
         allow connect 10.0.0.5:5432
         deny connect 10.0.0.5:22
         allow connect api.example.com:443
         deny connect api.example.com:80",
    );
}

#[test]
fn it_reaches_a_base_by_every_route_but_no_sibling_and_no_later_file() {
    let policy = of_files(&[
        (
            "top.toml",
            "extends = ['./shared.toml', './sibling.toml', './lifting.toml']\ndefault.read = 'allow'\ndeny.read = ['/top']",
        ),
        (
            "lifting.toml",
            "extends = ['./middle.toml']\nexcept.read = ['/**']\ndeny.read = ['/own']",
        ),
        ("middle.toml", "extends = ['./shared.toml']"),
        ("shared.toml", "deny.read = ['/shared']"),
        ("sibling.toml", "deny.read = ['/sibling']"),
    ]);
    expect(&policy, "allow read /shared\ndeny read /sibling\ndeny read /top\ndeny read /own");
}

#[test]
fn it_leaves_a_subagent_types_policy_alone() {
    let policy = policy(
        "extends = ['workspace']\nexcept.read = ['**/.env']\nsubagents.explore = 'read-only'",
    );
    expect(policy.subagent("explore").unwrap(), "deny read /h/work/.env");
}

#[test]
fn mistakes_in_it_have_a_line() {
    for (text, message) in [
        ("[except]\nread = ['!/a']", "takes no `!`"),
        ("[except]\nconnect = ['self']", "can only be allowed"),
        ("[except]\nreed = ['/a']", "unknown key `reed` in [except]"),
        ("[except]\nread = ['.env']", "a path starts with"),
    ] {
        let error = try_policy(text, &context()).unwrap_err();
        assert!(error.message().contains(message), "{error}");
        assert_eq!(error.location(), Some(("<test>", 3)));
    }
}

#[test]
fn a_rule_that_a_deny_makes_useless_is_named_with_its_remedy() {
    for (tables, remedy) in [
        (
            "allow.read = ['${workspace}/.env']",
            r#"write read = ["${workspace}/.env"] under [except]"#,
        ),
        ("allow.write = ['~/.ssh/**']", r#"write read = ["~/.ssh/**"] under [except]"#),
        (
            "except.write = ['${workspace}/.env']",
            r#"write read = ["${workspace}/.env"] under [except]"#,
        ),
        ("allow.read = ['/data/a']\ndeny.read = ['/data']", "with `!` in front"),
    ] {
        let found = warnings(&policy(&format!("extends = ['workspace']\n{tables}")));
        assert!(found.len() == 1 && found[0].contains(remedy), "{tables}: {found:?}");
    }
    let useful = "extends = ['workspace']\nallow.read = ['~/**', '~/.ssh/config']\nexcept.read = ['~/.ssh/config']";
    assert_eq!(warnings(&policy(useful)), [""; 0]);
}
