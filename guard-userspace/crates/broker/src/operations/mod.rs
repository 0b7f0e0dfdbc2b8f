//! What takes more than one owner of state. These are functions, and keep nothing themselves.

pub mod asking;
pub mod checkpoints;
pub mod denials;
pub mod export;
pub mod gateway;
pub mod granting;
pub mod health;
pub mod launch;
pub mod lifecycle;
pub mod mounts;
pub mod names;
pub mod operate;
pub mod page;
pub mod rebuild;
pub mod recording;
pub mod reload;
pub mod required;
pub mod restore;
pub mod reviews;
pub mod services;
pub mod status;
pub mod subagents;
pub mod trail;
