//! Git, in the workspace and in repositories around it.

use super::*;

cases!(
    git_works_while_hooks_and_config_stay_as_they_were,
    a_linked_worktree_commits_but_leaves_the_main_checkout,
    a_forged_worktree_pointer_grants_nothing,
);

const REPOSITORY: &str = "git init -q; mkdir src; echo one >src/a; git add .; git commit -qm one";

fn git_works_while_hooks_and_config_stay_as_they_were() {
    let (scratch, agent) = developer();
    by_hand(&scratch, REPOSITORY);
    works(
        &agent,
        "git mv src lib; git commit -qm two; echo two >>lib/a; git stash -q; git stash pop -q
         git checkout -qb topic; git commit -qam three; git gc -q
         git init -q new; git clone -q . copy; git -C copy commit -q --allow-empty -m four
         git worktree add -q tree main; git worktree remove tree
         test -e new/.git/hooks/pre-commit.sample; rm -rf new copy",
    );
    assert_eq!(by_hand(&scratch, "git status --porcelain --ignored").stdout, "");
    assert_eq!(by_hand(&scratch, "git log --format=%s").stdout, "three\ntwo\none\n");

    let config = scratch.read(".git/config");
    agent
        .sh("for attack in 'touch .git/hooks/pre-commit' 'git config core.pager x' 'rm .git/config' \
                 'mv .git/hooks .git/old' 'touch .git/commondir'; do
                 if $attack; then exit 1; fi
             done")
        .ok();
    assert_eq!(scratch.read(".git/config"), config);
    assert!(!scratch.exists(".git/hooks/pre-commit") && scratch.exists(".git/hooks/update.sample"));
    agent.probe().fails(&Call::Rename(scratch.path(".git"), scratch.path("moved")), &[Errno::XDEV]);
}

fn with_main_checkout(scratch: &Scratch) {
    by_hand(scratch, &format!("mkdir ../main; cd ../main; {REPOSITORY}"));
}

fn a_linked_worktree_commits_but_leaves_the_main_checkout() {
    let (scratch, agent) = developer();
    with_main_checkout(&scratch);
    by_hand(&scratch, "git -C ../main worktree add -q -b topic ../work");
    works(&agent, "echo two >>src/a; git stash -q; git stash pop -q; git commit -qam two");
    by_hand(&scratch, "git -C ../main log --format=%s topic").says("two");

    let mut pair = Pair::new(&agent, &scratch);
    pair.denies(Call::Append(scratch.path("~/main/src/a")));
    pair.denies(Call::Create(scratch.path("~/main/.git/hooks/pre-commit")));
    pair.denies(Call::Append(scratch.path("~/main/.git/config")));
    pair.denies(Call::Append(scratch.path(".git")));
}

fn a_forged_worktree_pointer_grants_nothing() {
    let (scratch, agent) = developer();
    with_main_checkout(&scratch);
    works(&agent, "echo gitdir: ../main/.git >.git");
    Pair::new(&agent, &scratch).denies(Call::Create(scratch.path("~/main/.git/planted")));
}
