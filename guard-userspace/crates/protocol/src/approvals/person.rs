//! Those who answer.

/// Who answered, in words. `by` is as the log of answers has it.
pub fn describe_person(by: &str) -> String {
    match by.split_once(':') {
        Some(("terminal", uid)) => format!("uid {uid} in a terminal"),
        Some(("web", uid)) => format!("uid {uid} on the web page"),
        Some(("telegram", user)) => format!("Telegram user {user}"),
        _ => by.to_owned(),
    }
}
