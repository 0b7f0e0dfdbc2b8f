//! Pushing over SSH and signing, through the person's agents.

use super::*;

cases!(SLOW => ssh_pushes_and_signs_with_the_agent_and_never_a_key, gpg_signs_with_its_agent);

fn ssh_pushes_and_signs_with_the_agent_and_never_a_key() {
    let (scratch, agent) = developer();
    let socket = "/tmp/ssh-test/agent.1";
    scratch.write("~/.ssh/config", "Include conf.d/*\n");
    scratch.write(
        "~/.ssh/conf.d/work",
        "Host server\n  HostName 127.0.0.1\n  Port 2222\n  IdentityFile none\n",
    );
    by_hand(&scratch, &format!(
        "{REPOSITORY}; git init -q --bare ~/origin.git; git remote add origin server:origin.git
         git config gpg.format ssh; git config user.signingKey ~/.ssh/key.pub
         ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key; cp ~/.ssh/key.pub ~/.ssh/authorized_keys; cp ~/.ssh/key ~/.ssh/conf.d/.copy
         echo \"[127.0.0.1]:2222 $(cat /etc/ssh/ssh_host_ed25519_key.pub)\" >~/.ssh/known_hosts
         sed -i 's/conf.d\\/\\*/conf.d\\/w* none\\/*/' ~/.ssh/config
         mkdir -p /tmp/ssh-test; eval $(ssh-agent -a {socket}) >/dev/null; ssh-add -q ~/.ssh/key"
    ));
    sh(
        "mkdir -p /run/sshd; usermod -p '*' dev; /usr/sbin/sshd -p 2222 -o ListenAddress=127.0.0.1 -o UsePAM=no -o PidFile=/run/test-sshd.pid",
    );
    // On first contact, ssh adds the server's other keys to known_hosts.
    by_hand(&scratch, &format!("SSH_AUTH_SOCK={socket} git ls-remote origin"));
    let host = scratch.write("~/host.toml", "version = 1\nallow.connect = ['127.0.0.1:2222']");
    let agent = agent.env("SSH_AUTH_SOCK", socket);
    let without = agent.clone().flags(&["--with", &host]).sh("git push origin main");
    let agent = agent.flags(&["--with", &format!("ssh-agent,{host}")]);
    let before = agent.events().len();
    let with = agent.sh("git commit -qS --allow-empty -m signed; git push -qu origin main");
    sh("kill $(cat /run/test-sshd.pid); pkill -x ssh-agent; rm -rf /tmp/ssh-test");
    without.fails();
    with.ok();
    assert_eq!(agent.events().len(), before, "{:#?}", &agent.events()[before..]);
    by_hand(&scratch, "git -C ~/origin.git cat-file -p main").says("SSH SIGNATURE");
    refused(
        &agent,
        &[
            "cat ~/.ssh/key",
            "cat ~/.ssh/conf.d/.copy",
            "echo >>~/.ssh/config",
            "echo >>~/.ssh/authorized_keys",
        ],
    );
    refused(&agent.env("SSH_AUTH_SOCK", "/home/dev/.ssh/key"), &["cat ~/.ssh/key"]);
}

fn gpg_signs_with_its_agent() {
    let (scratch, agent) = developer();
    by_hand(
        &scratch,
        &format!(
            "{REPOSITORY}; gpg -q --batch --passphrase '' --quick-gen-key 'Dev <dev@example.com>' ed25519 sign; gpg -qK"
        ),
    );
    let commit = "git commit -qS --allow-empty -m signed";
    agent.sh(commit).fails();
    let agent = agent.flags(&["--with", "gpg-agent"]);
    works(&agent, commit);
    refused(&agent, &["ls ~/.gnupg/private-keys-v1.d", "touch ~/.gnupg/gpg-agent.conf"]);
    by_hand(&scratch, "git verify-commit HEAD; gpgconf --kill all").says("Good signature");
}
