//! The presets for GitHub, against a mock server that follows its documented API. git's own server does the rest.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::*;

cases!(Needs::PLAIN.timeout(900) => github_gives_one_repository_and_never_the_token);

pub const NAMES: [&str; 2] = ["github.com", "api.github.com"];
const TOKEN: &str = "gho_0123456789abcdefghijABCDEFGHIJ012345";
const REPOSITORIES: &str = "/run/guard-tests/github";

fn json(status: u16, value: Value) -> Reply {
    let mut reply = reply(status, value.to_string());
    reply.headers_mut().insert("content-type", "application/json".parse().unwrap());
    reply
}

fn git(request: &Seen) -> Reply {
    let mut backend = command(ROOT, &["git", "-c", "safe.directory=*", "http-backend"]);
    backend.envs([
        ("GIT_PROJECT_ROOT", REPOSITORIES),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "dev"),
        ("REQUEST_METHOD", request.method().as_str()),
        ("PATH_INFO", request.uri().path()),
        ("QUERY_STRING", request.uri().query().unwrap_or_default()),
        ("CONTENT_TYPE", header(request, "content-type")),
        ("HTTP_CONTENT_ENCODING", header(request, "content-encoding")),
        ("GIT_PROTOCOL", header(request, "git-protocol")),
    ]);
    let mut child = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(request.body()).unwrap();
    let output = child.wait_with_output().unwrap().stdout;
    let end = output.windows(4).position(|it| it == b"\r\n\r\n").unwrap();
    let mut reply = reply(200, output[end + 4..].to_vec());
    let kind = str::from_utf8(&output[..end])
        .unwrap()
        .lines()
        .find_map(|it| it.strip_prefix("Content-Type: "));
    reply.headers_mut().extend(kind.map(|it| (http::header::CONTENT_TYPE, it.parse().unwrap())));
    reply
}

/// Objects lie at /lfs/OID. Like GitLab's, its answers repeat the request's login.
fn lfs(request: &Seen) -> Reply {
    let batch: Value = serde_json::from_slice(request.body()).unwrap();
    let object = |it: &Value| {
        let href = format!("https://github.com/lfs/{}", it["oid"].as_str().unwrap());
        let action =
            json!({"href": href, "header": {"Authorization": header(request, "authorization")}});
        json!({"oid": it["oid"], "size": it["size"], "actions": {batch["operation"].as_str().unwrap(): action}})
    };
    json(
        200,
        json!({"objects": Vec::from_iter(batch["objects"].as_array().unwrap().iter().map(object))}),
    )
}

fn graphql(request: &Seen) -> Reply {
    let repository = json!({"id": "R_1", "name": "app", "owner": {"login": "acme"}, "viewerPermission": "WRITE", "defaultBranchRef": {"name": "trunk"}});
    let data = match String::from_utf8_lossy(request.body()) {
        it if it.contains("createPullRequest") => {
            json!({"createPullRequest": {"pullRequest": {"id": "PR_2", "url": "https://github.com/acme/app/pull/2"}}})
        }
        it if it.contains("pullRequests(") => {
            json!({"repository": {"pullRequests": {"nodes": []}}})
        }
        it if it.contains("RepositoryNetwork") => {
            json!({"viewer": {"login": "dev"}, "repo_000": repository})
        }
        _ => json!({"repository": repository}),
    };
    json(200, json!({"data": data}))
}

/// The token opens every repository, and `acme/public` needs none.
pub fn serve(request: &Seen) -> Reply {
    let (path, login) =
        (request.uri().path(), header(request, "authorization").rsplit(' ').next().unwrap());
    let is_known = login == TOKEN
        || BASE64_STANDARD.decode(login).is_ok_and(|it| it.ends_with(TOKEN.as_bytes()));
    let object = format!("{REPOSITORIES}/{}", path.replace('/', "-"));
    match (host(request), request.method().as_str()) {
        _ if !is_known && !path.starts_with("/acme/public") => {
            let mut reply = json(401, json!({"message": "Requires authentication"}));
            reply
                .headers_mut()
                .insert("www-authenticate", "Basic realm=\"GitHub\"".parse().unwrap());
            reply
        }
        (_, "PUT") if path.starts_with("/lfs/") => {
            reply(200, fs::write(object, request.body()).map(|()| "").unwrap())
        }
        _ if path.starts_with("/lfs/") => reply(200, fs::read(object).unwrap()),
        _ if path.ends_with("/lfs/objects/batch") => lfs(request),
        _ if path.ends_with("/locks/verify") => json(200, json!({"ours": [], "theirs": []})),
        ("github.com", _) => git(request),
        _ if path == "/graphql" => graphql(request),
        (_, "GET") => json(200, json!({"id": 7, "default_branch": "trunk", "private": true})),
        _ => json(201, json!({"html_url": "https://github.com/acme/app/pull/1"})),
    }
}

/// A person who is logged in with gh, in a clone of `acme/app` whose origin is for SSH.
pub fn developer() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("~/.gitconfig", "[user]\nname = Dev\nemail = dev@example.test\n");
    let login = format!(
        "github.com:\n  oauth_token: {TOKEN}\n  user: dev\n  users:\n    dev:\n      oauth_token: {TOKEN}\n"
    );
    scratch.write("~/.config/gh/hosts.yml", login);
    scratch.write("~/.config/gh/config.yml", "version: \"1\"\n");
    unguarded(
        &scratch,
        "git init -qb trunk; git commit -qm first --allow-empty; git remote add origin git@github.com:acme/app.git",
    );
    let clone = "git -c safe.directory='*' clone -q --bare --no-hardlinks /home/dev/work";
    sh(&format!(
        "rm -rf {REPOSITORIES}; git config --global safe.directory '*'; for it in app other public; do {clone} {REPOSITORIES}/acme/$it.git; done; rm ~/.gitconfig"
    ));
    scratch
}

fn branches(repository: &str) -> String {
    sh(&format!(
        "git -C {REPOSITORIES}/acme/{repository}.git for-each-ref --format='%(refname:short)=%(subject)' | xargs"
    ))
}

fn github_gives_one_repository_and_never_the_token() {
    let (web, _daemon, scratch) = (Web::start(&NAMES, serve), Daemon::own(), developer());
    let agent = trusting(Agent::new(&scratch))
        .flags(&["--with", "github,packages"])
        .env("GIT_TERMINAL_PROMPT", "0");
    agent.sh("true").exits(125).says("AGENT_GUARD_GITHUB_REPOSITORY=acme/app");
    let terminal = Terminal::start(
        &scratch.workspace,
        &format!("SSL_CERT_FILE={AUTHORITY} agent-guard run --with github -- echo started; cat"),
    );
    terminal.see("token for acme/app? [y/N]");
    terminal.press(&["y", "Enter"]);
    terminal.see("started");

    let work = "git fetch -q; git switch -qc topic; git commit -qm work --allow-empty; git push -qu origin topic
        gh api repos/acme/app/pulls -f title=Work -f head=topic -f base=trunk --jq .html_url
        git ls-remote https://github.com/acme/public.git; gh auth token; env";
    agent.sh(work).ok().says("/pull/1").says("gho_agentguard").never_says(TOKEN);
    assert_eq!((branches("app"), told(&agent)), ("topic=work trunk=first".into(), vec![]));

    // What the agent makes of `origin` changes nothing.
    let reads = "git remote set-url origin https://github.com/acme/other.git
        if git fetch || gh api repos/acme/other || cat ~/.config/gh/hosts.yml; then exit 1; fi
        git remote set-url origin https://github.com/acme/app.git";
    agent.sh(reads).ok().never_says(TOKEN);
    assert!(
        web.take()
            .iter()
            .all(|it| !it.uri().path().contains("other") || header(it, "authorization").is_empty())
    );

    let changes = "git push origin topic:more topic:trunk || git push https://github.com/acme/other.git topic ||
        gh api -X DELETE repos/acme/app || gh pr create --title Work --body Done --head topic --base trunk";
    let job = Job::sh(&agent, changes);
    for target in [
        "github.com/acme/app trunk",
        "github.com/acme/other",
        "DELETE https://api.github.com/repos/acme/app",
    ] {
        asked(&agent, target).answer("deny");
    }
    asked(&agent, "POST https://api.github.com/graphql#createPullRequest").answer("allow --once");
    job.finish()
        .ok()
        .says("[remote rejected] topic -> trunk (agent-guard: request")
        .says("/pull/2");
    assert_eq!([branches("app"), branches("other")], ["topic=work trunk=first", "trunk=first"]);
    assert!(!web.served().iter().any(|it| it.starts_with("DELETE")));

    let job = Job::sh(&agent, "git push -q origin topic:trunk");
    asked(&agent, "github.com/acme/app trunk").answer("allow --once");
    job.finish().ok();
    assert_eq!(branches("app"), "topic=work trunk=work");

    let whole = trusting(Agent::new(&scratch)).flags(&["--with", "gh"]);
    whole
        .sh("gh api repos/acme/other; gh auth token; ! cat ~/.config/gh/hosts.yml")
        .ok()
        .says("default_branch")
        .never_says(TOKEN);
}
