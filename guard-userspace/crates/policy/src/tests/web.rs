//! `request`, `push` and `[credentials]`.

use guard_common::verdict::Op;
use proptest::prelude::*;

use super::expect::expect;
use super::policy;
use crate::{
    Context, Discovery, EmptySystem, HttpRequest, Key, Lift, Origin, Resolved, Stack, Target, Tier,
    load_text,
};

fn presets(names: &str) -> Resolved {
    let variables = [("REPOSITORY", "acme/app"), ("BRANCH", "trunk"), ("ID", "7")];
    let discovery = Discovery::of_env(
        variables.map(|(it, value)| (format!("AGENT_GUARD_GITHUB_{it}").into(), value.into())),
    );
    let parsed = load_text("p", &format!("version = 1\nextends = {names}")).unwrap();
    let context = Context { home: "/home/u".into(), ..Context::default() };
    parsed.for_launch(&discovery).resolve(&context, &EmptySystem).unwrap()
}

#[test]
fn a_request_rule_opens_its_host_for_that_request_alone() {
    let rules =
        "allow.request = ['GET https://a.test/x/**', '{GET,POST} http://localhost:8080/jobs/*']
        ask.request = ['POST https://b.test/pulls']";
    expect(
        &policy(rules),
        "allow request GET https://a.test/x
         allow request HEAD https://A.test./x/y/z
         deny request POST https://a.test/x/y
         deny request GET https://a.test/xy
         deny request GET https://a.test:444/x
         allow request POST http://127.0.0.1:8080/jobs/1
         deny request POST http://localhost:8080/jobs/1/2
         deny request POST http://localhost:8080/jobs/
         ask request POST https://b.test/pulls
         deny request GET https://b.test/pulls
         allow connect b.test:443
         deny connect a.test:22",
    );
}

#[test]
fn what_no_rule_matches_takes_the_verdict_of_what_carries_it() {
    let rules = "allow.connect = ['a.test:443']\nallow.request = ['* https://c.test/**']
        deny.connect = ['c.test:*']\ndeny.request = ['DELETE https://a.test/**', '* https://a.test/closed/**']
        allow.push = ['b.test/o/r agent/**', 'a.test/** **']\nask.push = ['b.test/o/r main']\ndeny.push = ['a.test/o/r main']";
    expect(
        &policy(rules),
        "allow request PUT https://a.test/x
         deny request DELETE https://a.test/x
         deny request GET https://c.test/x
         allow push a.test/o/r refs/tags/v1
         deny push a.test/O/R.git Main
         deny push a.test/closed/r topic
         allow push b.test/o/r.git refs/heads/agent/a/b
         ask push b.test/o/r main
         allow push b.test/o/r
         deny push b.test/o/r refs/tags/agent/a
         deny push b.test/o/other
         deny request GET https://b.test/o/r",
    );
}

#[test]
fn a_grant_needs_every_reading_of_a_path_and_a_restriction_any() {
    let rules =
        "allow.request = ['GET https://a.test/**', 'PUT https://a.test/{open/*,@scope%2F*}']
        deny.request = ['GET https://a.test/admin/keys']";
    let mut lines = String::from(
        "allow request GET https://a.test/@scope%2fname
         allow request PUT https://a.test/@scope%2fname
         allow request PUT https://a.test/%6Fpen/a
         deny request PUT https://a.test/open/a%2Fb
         deny request PUT https://a.test/OPEN/a
         deny request PUT https://a.test/open;x/a\n",
    );
    for path in [
        "admin/keys/",
        "/admin//keys",
        "ADMIN/keys",
        "%61dmin%2Fkeys",
        "admin;v=1/keys;x",
        "admin/keys%20",
    ] {
        lines += &format!("deny request GET https://a.test/{path}\n");
    }
    expect(&policy(rules), &lines);
    for path in [
        "a/../b",
        "a/%2e%2E/b",
        "a/..;/b",
        "a%2F..",
        "./a",
        "a%5Cb",
        "a\\b",
        "%252e",
        "%00",
        "%c0%ae",
        "%u002e",
        "%",
    ] {
        assert!(HttpRequest::parse(&format!("GET https://a.test/{path}")).is_err(), "{path}");
    }
}

#[test]
fn a_mistake_is_told_with_its_line_and_its_remedy() {
    for (rules, said) in [
        ("allow.request = ['https://a.test/**']", "a method and a URL"),
        ("allow.request = ['get https://a.test/**']", "upper case"),
        ("allow.request = ['GET https://a.test']", "https://a.test/**"),
        ("allow.request = ['GET https://a.test/x?y=1']", "query"),
        ("allow.request = ['GET https://*/**']", "names no host"),
        ("allow.push = ['github.com/acme/app']", "a repository and a branch"),
        ("default.request = 'allow'", "verdict of `connect`"),
        ("credentials.A.from = 'file:~/a'", "needs its hosts"),
        ("credentials.A = { hosts = ['a.test/x'] }", "takes no path"),
        ("credentials.A = { hosts = ['a.test'], from = 'gh auth token' }", "command:gh"),
        ("credentials.A.host = ['a.test']", "`hosts`"),
    ] {
        let error = load_text("p", &format!("version = 1\n{rules}")).unwrap_err();
        assert!(error.location().unwrap().1 == 2 && error.to_string().contains(said), "{error}");
    }
}

#[test]
fn packages_installs_and_fetches_but_sends_nothing() {
    expect(
        &presets("['packages']"),
        "allow request GET https://registry.npmjs.org/@types%2fnode
         allow request POST https://registry.npmjs.org/-/npm/v1/security/advisories/bulk
         allow request POST https://github.com/a/b.git/git-upload-pack
         deny request PUT https://registry.npmjs.org/left-pad
         deny request PUT https://crates.io/api/v1/crates/new
         deny request POST https://api.github.com/gists
         deny push github.com/a/b topic",
    );
}

#[test]
fn github_changes_one_repository_whatever_stands_beside_it() {
    for names in ["['github']", "['github', 'packages']", "['github', 'registries']"] {
        let policy = presets(names);
        expect(
            &policy,
            "allow push github.com/acme/app topic/a
             ask push github.com/acme/app trunk
             ask push github.com/acme/app MAIN
             ask push github.com/acme/app refs/tags/v1
             ask push github.com/acme/other topic
             allow request POST https://api.github.com/repos/acme/app/pulls
             allow request POST https://api.github.com/repos/acme/app/issues/1/comments
             allow request QUERY https://api.github.com/graphql
             ask request POST https://api.github.com/graphql#createPullRequest
             ask request PUT https://api.github.com/repos/acme/app/pulls/1/merge
             ask request POST https://api.github.com/repos/acme/app/pulls/1/reviews
             ask request PATCH https://api.github.com/repos/acme/app/git/refs/heads/trunk
             ask request POST https://api.github.com/repos/acme/other/issues",
        );
        let gets_token = |repository: &str| {
            let target = Target::parse(
                Op::Request,
                &format!("GET https://github.com/{repository}/info/refs"),
            );
            policy.vouches_for(Key::Request, &target.unwrap(), &policy.credentials[0].files)
        };
        assert_eq!(["acme/app", "acme/app.git", "acme/other"].map(gets_token), [true, true, false]);
    }
}

#[test]
fn a_credentials_file_is_closed_and_another_layer_only_narrows_its_hosts() {
    let agents = policy(
        "default.read = 'allow'\ncredentials.A = { from = 'file:/srv/a', hosts = ['{a,b}.test'] }",
    );
    expect(&agents, "deny read /srv/a");
    let mut stack = Stack::of(agents);
    stack.layers.push(policy("credentials.A.hosts = ['{b,c}.test']").into());
    stack.enforcing |= stack.enforcing << 1;
    let goes = |host: &str| stack.lets_secret("A", &Origin::of_url(host).unwrap().0, false);
    assert_eq!(["a.test", "b.test", "c.test", "b.test:80"].map(goes), [false, true, false, false]);
}

proptest! {
    #[test]
    fn fuzz_the_pattern_that_allow_offers_covers_its_target(path in "[a-c/%2Ff5e.;*{},$ ]{0,9}", is_push: bool) {
        let (key, text) = match is_push {
            true => (Key::Push, format!("a.test/o/r x{}y", path.replace([' ', '.', '%'], ""))),
            false => (Key::Request, format!("GET https://a.test/{path}")),
        };
        if let Ok(target) = Target::parse(key.op(), &text) {
            let lift = Lift::new(key, &Lift::pattern_for(&target).unwrap(), Tier::Deny)?;
            prop_assert!(lift.covers(key.op(), &target), "{lift:?}");
        }
    }
}
