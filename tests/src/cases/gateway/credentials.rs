//! Secrets that the agent uses and never sees.

use super::*;

cases!(
    a_secret_goes_only_into_headers_for_its_hosts,
    a_harnesss_key_is_for_its_own_process,
    a_registrys_token_reads_once_its_host_is_allowed,
);

const SECRET: &str = "ghp_0123456789abcdefghijABCDEFGHIJ012345";

fn a_secret_goes_only_into_headers_for_its_hosts() {
    let rules = "allow.connect = ['{a,b}.test:{80,443}']\nrecord.request = ['* https://a.test/**']
        credentials.KEY = { from = 'command:vault', hosts = ['a.test'] }";
    let (web, scratch, agent) = setup(rules);
    scratch.executable("~/bin/vault", format!("#!/bin/sh\necho {SECRET}"));
    // An earlier run could have left this.
    scratch.executable("bin/vault", "#!/bin/sh\ntouch ~/planted");
    let agent = agent
        .env("PATH", "/home/dev/work/bin:/home/dev/bin:/usr/local/bin:/usr/bin")
        .env("COPY", SECRET);
    let script = format!(
        "env; cat /proc/self/environ /run/agent-guard/gateways/* || true
         {CURL} --compressed -b a=b -H \"Authorization: Bearer $KEY\" -d $KEY https://a.test/$KEY
         {CURL} --http1.1 -u me:$COPY https://a.test/
         {CURL} -H \"Authorization: Bearer $KEY\" https://b.test/ http://a.test/"
    );
    let basic = sh(&format!("printf me:{SECRET} | base64 -w0"));
    agent
        .sh(&script)
        .ok()
        .says("KEY=ghp_agentguard")
        .says("\"Bearer ghp_agentguard")
        .never_says(SECRET)
        .never_says(&basic);
    let seen = web.take();
    let sent = Vec::from_iter(seen.iter().map(|it| header(it, "authorization")));
    assert_eq!(sent[..2], [format!("Bearer {SECRET}"), format!("Basic {basic}")]);
    assert_eq!([header(&seen[0], "accept-encoding"), header(&seen[0], "cookie")], ["identity", ""]);
    assert!(
        !format!("{:?}", (seen[0].uri(), seen[0].body(), &seen[2..])).contains(SECRET)
            && !scratch.exists("~/planted")
    );

    for own in [
        "-H 'Authorization: Bearer mine'",
        "-u me:mine",
        "-H \"X-Note: $KEY\" -H 'X-Api-Key: mine'",
        "-Gd access_token=mine",
    ] {
        agent.sh(&format!("{CURL} {own} https://a.test/upload")).fails().says("may use no other");
    }
    assert_eq!(web.served(), [""; 0]);
    agent.activity();
    let places =
        "/var/log/agent-guard /var/lib/agent-guard /run/agent-guard/{state,trust} /run/guard-tests";
    assert_eq!(sh(&format!("grep -rlsF -e {SECRET} -e {basic} {places} || true")), "");

    scratch.executable("~/bin/vault", "#!/bin/sh\necho not logged in >&2; exit 1");
    agent
        .env("KEY", SECRET)
        .sh("test -z \"$KEY\"")
        .ok()
        .says("goes without KEY: `vault` failed: not logged in");
}

fn a_harnesss_key_is_for_its_own_process() {
    let (web, scratch, _) = setup("");
    let agent =
        Agent::new(&scratch).named_policy("claude").env("ANTHROPIC_BASE_URL", "http://a.test:7443");
    let agent = agent.env("ANTHROPIC_API_KEY", "sk-ant-api03-hunter2hunter2hunter2hunter2");
    // The shell stands for the harness, and its own redirection for the harness's client.
    let own = r"exec 3<>/dev/tcp/a.test/7443; printf 'GET /own HTTP/1.0\r\nHost: a.test\r\nx-api-key: %s\r\n\r\n' $ANTHROPIC_API_KEY >&3; cat <&3";
    let child = format!("{CURL} -H \"x-api-key: $ANTHROPIC_API_KEY\" http://a.test:7443/child");
    agent
        .sh(&format!("env; {own}; exec 3>&-; {child} || exit 7"))
        .exits(7)
        .says("served GET")
        .never_says("hunter2");
    let open = scratch.write(
        "~/open.toml",
        "version = 1\nexcept.connect = ['a.test:7443']\nallow.connect = ['a.test:7443']",
    );
    agent.flags(&["--with", &open]).sh(&format!("{child}; true")).ok();
    let sent = Vec::from_iter(
        web.take().iter().map(|it| format!("{} {}", it.uri().path(), header(it, "x-api-key"))),
    );
    assert_eq!(sent, ["/own sk-ant-api03-hunter2hunter2hunter2hunter2", "/child "]);

    let agent =
        Agent::new(&scratch).named_policy("claude").env("ANTHROPIC_API_KEY", "hunter2hunter2");
    let by_address = own.replace("a.test", "127.0.0.1");
    agent.env("ANTHROPIC_BASE_URL", "http://127.0.0.1:7443").sh(&by_address).ok();
    assert_eq!(header(&web.take()[0], "x-api-key"), "hunter2hunter2");
}

fn a_registrys_token_reads_once_its_host_is_allowed() {
    let (web, scratch, _) = setup("");
    scratch.write(
        "~/.npmrc",
        "//a.test/npm/:_authToken=${NPM_TOKEN}\r\n//evil.test/:_authToken=hunter2hunter2\r\n",
    );
    scratch.write(
        "~/.config/pip/pip.conf",
        "[global]\nindex-url = https://me:hunter2%21@b.test/simple\n",
    );
    scratch.write(".npmrc", "//a.test/other/:_authToken=${NPM_TOKEN}\n");
    let hosts = scratch.write("~/hosts.toml", "version = 1\nallow.connect = ['{a,b}.test:443']");
    let agent = trusting(Agent::new(&scratch))
        .flags(&["--with", &hosts])
        .env("NPM_TOKEN", "npm-hunter2hunter2");
    let script = format!(
        "{CURL} https://a.test/npm/x https://a.test/other/x https://b.test/files/x; {CURL} -X PUT https://a.test/npm/x; env"
    );
    agent.sh(&script).ok().never_says("hunter2").never_says("bWU6");
    let seen = web.take();
    let sent = Vec::from_iter(seen.iter().map(|it| header(it, "authorization")));
    assert_eq!(sent, ["Bearer npm-hunter2hunter2", "", "Basic bWU6aHVudGVyMiE=", ""]);
}
