//! Package managers with their own settings and stores, against a registry on loopback.
//! xtask/src/agents.rs installs those that Debian lacks.

use std::process::{Child, Stdio};

use serde_json::json;

use super::*;

cases!(SLOW => npm_obeys_its_settings_and_their_token_stays_hidden);
cases!(an_unpacked_package_moves_to_buns_cache_and_no_secret_does);
cases!(SLOW.since(6, 12).if_set("SLOW") =>
    real_pnpm_bun_and_corepack_use_their_stores,
    real_uvx_poetry_and_pre_commit_use_their_stores,
    real_maven_and_gradle_use_their_stores,
);

const URL: &str = "http://127.0.0.1:8730";
const MODULES: &str = "/usr/local/lib/node_modules";

/// Serves ~/registry until it is dropped.
struct Registry(Child);

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn with_registry() -> (Scratch, Agent, Registry) {
    let (scratch, agent) = developer();
    let mut server = command(DEV, &["python3", "-m", "http.server", "-b", "127.0.0.1", "8730"]);
    let server =
        server.current_dir(scratch.mkdir("~/registry")).stderr(Stdio::null()).stdout(Stdio::null());
    let registry = Registry(server.spawn().unwrap());
    wait_until("the registry", || std::net::TcpStream::connect(&URL["http://".len()..]).is_ok());
    let host = scratch.write("~/host.toml", "version = 1\nallow.connect = ['127.0.0.1:8730']");
    (scratch, agent.flags(&["--with", &host]), registry)
}

/// Publishes a package whose install script leaves a file, and writes an ~/.npmrc with a token.
fn publish_to_npm(scratch: &Scratch, name: &str) {
    let mut manifest = json!({"name": name, "version": "1.0.0", "bin": {name: "bin/yarn.js"}, "scripts": {"install": "touch ~/work/ran"}});
    scratch.write("~/package/package.json", manifest.to_string());
    scratch.executable(
        "~/package/bin/yarn.js",
        "#!/usr/bin/env node\nconsole.log('from the registry')",
    );
    let sum = by_hand(scratch, &format!("mkdir -p ~/registry/{name}/-; cd ~/registry/{name}/-; tar -C ~ -czf {name}-1.0.0.tgz package; sha1sum *")).stdout;
    manifest["dist"] =
        json!({"tarball": format!("{URL}/{name}/-/{name}-1.0.0.tgz"), "shasum": &sum[..40]});
    scratch.write(&format!("~/registry/{name}/1.0.0"), manifest.to_string());
    let document = json!({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}, "time": {"1.0.0": "2020-01-01T00:00:00Z"}});
    scratch.write(&format!("~/registry/{name}/index.html"), document.to_string());
    scratch.write("~/.npmrc", format!("ignore-scripts=true\r\nregistry={URL}/\r\nupdate-notifier=false\r\n//other.test/:_authToken=hunter2\r\n"));
    scratch.write("package.json", "{}");
}

fn npm_obeys_its_settings_and_their_token_stays_hidden() {
    let (scratch, agent, _registry) = with_registry();
    publish_to_npm(&scratch, "local");
    works(&agent, "npm install --no-audit --no-fund local");
    assert!(scratch.exists("node_modules/local/package.json") && !scratch.exists("ran"));
    refused(
        &agent,
        &[
            "cat ~/.npmrc",
            "env | cat - $NPM_CONFIG_USERCONFIG | grep hunter2",
            "echo >$NPM_CONFIG_USERCONFIG",
        ],
    );
    // A person who grants the file means the tools to have the token.
    let grant = scratch.write("~/grant.toml", "version = 1\nallow.read = ['~/.npmrc']");
    works(&agent.flags(&["--with", &grant]), "test -z \"$NPM_CONFIG_USERCONFIG\"; cat ~/.npmrc")
        .says("hunter2");
}

fn an_unpacked_package_moves_to_buns_cache_and_no_secret_does() {
    let (scratch, agent) = developer();
    let (cache, mut probe) = (scratch.mkdir("~/.bun/install/cache"), agent.probe());
    let (unpacked, other) = ("/tmp/.ee2bdfd7579a94fd-2.local", "/tmp/.deploy-2.local");
    by_hand(&scratch, &format!("mkdir {unpacked} {other}; touch {other}/.env"));
    probe.fails(&Call::Rename(other.into(), unpacked.into()), &[Errno::XDEV]);
    probe.fails(&Call::Rename(other.into(), format!("{cache}/other")), &[Errno::XDEV]);
    probe.succeeds(&Call::Rename(unpacked.into(), format!("{cache}/local")));
    by_hand(&scratch, &format!("rm -r {other}"));
}

fn real_pnpm_bun_and_corepack_use_their_stores() {
    let (scratch, agent, _registry) = with_registry();
    publish_to_npm(&scratch, "local");
    works(
        &agent,
        &format!(
            "{MODULES}/@pnpm/exe.linux-x64/pnpm add --ignore-scripts local; test -e node_modules/local/package.json"
        ),
    );
    assert!(scratch.exists("~/.local/share/pnpm/store") && !scratch.exists(".pnpm-store"));
    works(
        &agent,
        &format!(
            "rm -r node_modules; {MODULES}/@oven/bun-linux-x64/bin/bun add local; test -e node_modules/local/package.json"
        ),
    );
    assert!(scratch.exists("~/.bun/install/cache") && !scratch.exists("ran"));
    publish_to_npm(&scratch, "yarn");
    let agent = agent.env("COREPACK_NPM_REGISTRY", URL).env("COREPACK_INTEGRITY_KEYS", "0");
    works(&agent, &format!("node {MODULES}/corepack/dist/corepack.js yarn@1.0.0"))
        .says("from the registry");
}

fn real_uvx_poetry_and_pre_commit_use_their_stores() {
    let (scratch, agent, _registry) = with_registry();
    scratch.write("~/source/setup.py", "import setuptools\nsetuptools.setup(name='local', version='1', py_modules=['local'], entry_points={'console_scripts': ['local=local:main']})");
    scratch.write("~/source/local.py", "def main(): print('from the registry')");
    scratch.write("~/hooks/.pre-commit-hooks.yaml", "- {id: hello, name: hello, entry: hello, language: script, always_run: true, verbose: true}");
    scratch.executable("~/hooks/hello", "#!/bin/sh\necho from the hook");
    let revision = by_hand(&scratch, &format!(
        "{REPOSITORY}; pip wheel -q --no-index --no-build-isolation -w ~/registry/simple/local ~/source >&2
         cd ~/hooks; git init -q; git add .; git commit -qm one; git clone -q --bare . ~/registry/hooks.git
         git -C ~/registry/hooks.git update-server-info; git rev-parse HEAD"
    ));
    scratch.write("~/.config/uv/uv.toml", format!("index-url = '{URL}/simple'"));
    let agent = agent.env("PYTHONPATH", "/usr/local/python").env("PYTHONDONTWRITEBYTECODE", "1");
    works(&agent, "/usr/local/python/bin/uvx local").says("from the registry");
    scratch.write("pyproject.toml", format!("[tool.poetry]\npackage-mode = false\ndependencies.local = '1'\nsource = [{{name = 'test', url = '{URL}/simple'}}]"));
    works(&agent, "python3 -m poetry install; python3 -m poetry run local")
        .says("from the registry");
    scratch.write(
        ".pre-commit-config.yaml",
        format!(
            "repos: [{{repo: '{URL}/hooks.git', rev: {}, hooks: [{{id: hello}}]}}]",
            revision.stdout.trim()
        ),
    );
    works(&agent, "git add .pre-commit-config.yaml; python3 -m pre_commit run")
        .says("from the hook");
}

fn real_maven_and_gradle_use_their_stores() {
    let (scratch, agent, _registry) = with_registry();
    let names = "<groupId>test</groupId><version>1</version>";
    let pom = |name: &str, rest: &str| {
        format!(
            "<project><modelVersion>4.0.0</modelVersion>{names}<artifactId>{name}</artifactId><packaging>pom</packaging>{rest}</project>"
        )
    };
    scratch.write("~/registry/test/parent/1/parent-1.pom", pom("parent", ""));
    scratch.write(
        "pom.xml",
        pom("app", &format!("<parent>{names}<artifactId>parent</artifactId></parent>")),
    );
    scratch.write("~/.m2/settings.xml", format!(
        "<settings><servers><server><id>other</id><password>hunter2</password></server></servers>
         <mirrors><mirror><id>test</id><mirrorOf>*</mirrorOf><url>{URL}</url></mirror></mirrors></settings>"
    ));
    let agent = agent
        .env("JAVA_HOME", "/usr/local/jvm/lib/jvm")
        .env("PATH", &format!("{SYSTEM_PATH}:/usr/local/jvm/bin"));
    works(&agent, "mvn -q validate");
    assert!(scratch.exists("~/.m2/repository/test/parent/1/parent-1.pom"));
    refused(&agent, &["cat ~/.m2/settings.xml", "grep -r hunter2 ~/.config/agent-guard/settings"]);

    // Gradle tries Maven's settings too, and their passwords are rightly refused.
    std::fs::remove_file(scratch.path("~/.m2/settings.xml")).unwrap();
    scratch.write("~/.gradle/gradle.properties", "greeting=from the settings");
    scratch.write("build.gradle", "println greeting");
    works(&agent, "gradle -q --offline --no-daemon help").says("from the settings");
}
