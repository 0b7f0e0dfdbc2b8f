//! The short test that every kernel gets.

use crate::support::*;

cases!(Needs::PLAIN.timeout(900) => real_work_runs_and_each_main_hook_denies);

const WORK: &str = r#"git init -q
    echo 'int main(void) { return 42; }' >main.c
    gcc main.c -o main
    ./main || echo "gcc $?"
    git add main.c
    git -c user.name=Dev -c user.email=dev@example.com commit -qm first
    git log --format='git %s'
    python3 -Bc 'print("python", 6 * 7)'"#;

fn real_work_runs_and_each_main_hook_denies() {
    Daemon::shared();
    guard(DEV, &["doctor"]).ok().never_says("refused");
    let scratch = Scratch::new();
    let agent = Agent::new(&scratch)
        .policy("version = 1\nextends = ['workspace']\n[deny]\nexec = ['/usr/bin/touch']");
    agent.sh(WORK).ok().says("gcc 42").says("git first").says("python 42");
    assert!(agent.events().is_empty(), "{:#?}", agent.events());

    let (secret, thesis) = (scratch.write(".env", "secret"), scratch.write("~/thesis.txt", ""));
    let server = Server::stream("127.0.0.1:0");
    let mut pair = Pair::new(&agent, &scratch);
    pair.denies(Call::Read(secret.clone()));
    pair.denies(Call::Unlink(thesis.clone()));
    pair.denies(Call::exec(&["/usr/bin/touch", &scratch.path("made")]));
    server.is_shielded(&mut pair, Call::Connect(server.address.clone()));
    assert_eq!(agent.expect_event("read", &secret).pattern(), Some("**/.env"));
    agent.expect_event("delete", &thesis);
    agent.expect_event("exec", "/usr/bin/touch");
    assert_eq!(agent.expect_event("connect", &server.address).pid, pair.guarded.pid);
}
