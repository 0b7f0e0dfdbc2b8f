//! What the Telegram service gets of the ask tier. It has no privileges, and isn't trusted to say
//! who may answer.

use std::path::Path;

use anyhow::{Context, ensure};
use guard_protocol::services::{Bot, Fault, GetBot, GetListing, Tap, TelegramRequest};
use guard_protocol::{Call, Encoded};

use super::Approvals;
use super::answer::Person;
use crate::files;

fn read_token(path: &Path) -> anyhow::Result<String> {
    let token = files::read_secret(path)?;
    let well_formed = token.split_once(':').is_some_and(|(bot, secret)| {
        bot.parse::<u64>().is_ok()
            && !secret.is_empty()
            && secret.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    });
    ensure!(well_formed, "expected only a bot's token: digits, a colon, then letters and digits");
    Ok(token)
}

fn bot(approvals: &Approvals) -> anyhow::Result<Bot> {
    let config = approvals.0.config.telegram.clone().context("Telegram isn't configured")?;
    let token =
        read_token(&config.token_file).with_context(|| config.token_file.display().to_string())?;
    Ok(Bot { config, token })
}

/// Whether Telegram is configured. If its token can't be used, that is reported.
pub fn is_usable(approvals: &Approvals) -> bool {
    let report = |error: &_| approvals.report("Telegram is off", format_args!("{error:#}"));
    approvals.0.config.telegram.is_some() && bot(approvals).inspect_err(report).is_ok()
}

pub async fn answer(approvals: &Approvals, request: TelegramRequest) -> anyhow::Result<Encoded> {
    match request {
        TelegramRequest::GetBot(_) => GetBot::reply(bot(approvals)?),
        TelegramRequest::GetListing(GetListing { after }) => {
            let mut listing = approvals.list_after(0, false, after).await;
            // A file's content must not leave the machine.
            listing.pending.retain(|it| it.change.is_none());
            GetListing::reply(listing)
        }
        TelegramRequest::Tap(Tap { user, id, answer }) => {
            let mut users = approvals.0.config.telegram.iter().flat_map(|telegram| &telegram.users);
            ensure!(users.any(|&known| known == user), "You may not answer these requests.");
            let is_held = approvals.state().review(0, &id).is_some();
            ensure!(!is_held, "A held change can't be answered without its diff.");
            // Root chose these users, so they answer for everybody.
            let person = Person { uid: 0, name: format!("telegram:{user}") };
            Tap::reply(approvals.answer(person, &id, answer).await?)
        }
        TelegramRequest::Fault(Fault { sending, cause }) => {
            let effect = match sending {
                true => "requests don't reach Telegram",
                false => "answers don't arrive from Telegram",
            };
            cause.map_or_else(
                || approvals.recovered(effect),
                |cause| approvals.report(effect, cause),
            );
            Fault::reply(())
        }
    }
}
