//! The processes that the controller starts: `agent-guard internal ROLE`. Each starts as root, and
//! gives that up before it reads any input.

mod confine;
mod service;
mod worker;

use anyhow::{Context, bail};
use guard_protocol::services::Service;
use guard_sys::users::User;

pub fn run(words: &[String]) -> anyhow::Result<()> {
    confine::close_other_descriptors();
    match &Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["compile"] => worker::compile(),
        ["resolve", uid, gid, name] => worker::resolve(&User {
            name: (*name).into(),
            uid: uid.parse()?,
            gid: gid.parse()?,
            home: "/".into(),
        }),
        [role] => service::run(
            Service::ALL.into_iter().find(|it| it.name() == *role).context("no such role")?,
        ),
        _ => bail!("`internal` is for the controller's own use"),
    }
}
