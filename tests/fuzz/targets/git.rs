//! The files through which a workspace names its repository. An earlier agent may have written them.
#![no_main]

use std::fs;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let top = tempfile::tempdir().unwrap();
    let (workspace, repository) = (top.path().join("work"), top.path().join("repo"));
    for directory in [&workspace, &repository.join("objects"), &repository.join("worktrees/a")] {
        fs::create_dir_all(directory).unwrap();
    }
    fs::write(repository.join("HEAD"), "").unwrap();
    let files =
        ["work/.git", "repo/config", "repo/worktrees/a/gitdir", "repo/worktrees/a/commondir"];
    for (file, content) in files.into_iter().zip(bytes.split(|&byte| byte == 0xff)) {
        fs::write(top.path().join(file), content).unwrap();
    }
    let context = guard_policy::Context::discover(top.path(), Some(&workspace)).unwrap();
    assert!(context.git_common_dir.is_none_or(|granted| granted == repository));
});
