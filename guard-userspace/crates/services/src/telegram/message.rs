//! How a request looks in the chat, and what its buttons say back.

use serde_json::{Value, json};

use guard_protocol::approvals::{Answer, Pending};

/// Telegram takes 4,096 UTF-16 units. The rest is for the line that says what became of it.
const ROOM: usize = 3800;
const TOO_LONG: &str = "Too long to show in full. Allow it in the terminal or on the web page.";

/// The label, the callback data before the id, and the answer.
const BUTTONS: [(&str, &str, Answer); 4] = [
    ("Allow once", "once", Answer::Once),
    ("For 1 hour", "hour", Answer::For(3600)),
    ("Always", "always", Answer::Allow),
    ("Deny", "deny", Answer::Deny),
];

pub(super) struct Message {
    pub id: String,
    body: String,
    cut: bool,
    once_only: bool,
}

impl Message {
    pub fn new(request: &Pending, host: &str) -> Self {
        let summary = &request.summary;
        let mut lines = vec![
            format!("Request {} on {host}", summary.id),
            format!("agent: {} (uid {})", request.actor(), summary.uid),
        ];
        let place = summary.directory.as_ref().or(summary.workspace.as_ref());
        lines.extend(place.map(|place| format!("in: {place}")));
        lines.push(format!("{}: {}", summary.op, summary.target));
        lines.extend(summary.notes.iter().map(|note| format!("note: {note}")));
        let full = lines.join("\n");
        let mut units = 0;
        let fits = |c: &char| {
            units += c.len_utf16();
            units <= ROOM
        };
        let body: String = full.chars().take_while(fits).collect();
        let cut = request.cut || body.len() < full.len();
        Self { id: summary.id.clone(), body, cut, once_only: request.once_only }
    }

    /// The arguments of `sendMessage`.
    pub fn asking(&self, chat: i64) -> Value {
        let buttons: Vec<_> = self
            .buttons()
            .map(|(label, data, _)| json!({ "text": label, "callback_data": data }))
            .collect();
        let mut arguments = self.arguments(chat, if self.cut { TOO_LONG } else { "Allow this?" });
        arguments["reply_markup"] = json!({ "inline_keyboard": Vec::from_iter(buttons.chunks(2)) });
        arguments
    }

    /// Whether a message, as Telegram has it now, shows this one's text and buttons, and hides nothing.
    pub fn is_intact(&self, now: &Value) -> bool {
        let sent = self.asking(0);
        let mut entities = now["entities"].as_array().into_iter().flatten();
        now["text"] == sent["text"]
            && now["reply_markup"] == sent["reply_markup"]
            && entities.all(|entity| entity["type"] == "pre")
    }

    /// The arguments of `editMessageText`, which drops the buttons.
    pub fn closing(&self, chat: i64, message_id: i64, outcome: &str) -> Value {
        let mut arguments = self.arguments(chat, outcome);
        arguments["message_id"] = message_id.into();
        arguments
    }

    /// The answer of this message's button that carries `data`.
    pub fn answer(&self, data: &str) -> Option<Answer> {
        self.buttons().find(|button| button.1 == data).map(|button| button.2)
    }

    fn buttons(&self) -> impl Iterator<Item = (&str, String, Answer)> {
        // Nobody should allow what they can't read.
        let offered = BUTTONS.into_iter().filter(|(.., answer)| match answer {
            Answer::Deny => true,
            Answer::Once => !self.cut,
            _ => !self.cut && !self.once_only,
        });
        offered.map(|(label, name, answer)| (label, format!("{name}:{}", self.id), answer))
    }

    /// No markup is parsed, and a `pre` block holds no links, mentions or bot commands. A link
    /// preview would have Telegram fetch a URL of the agent's choosing.
    fn arguments(&self, chat: i64, last_line: &str) -> Value {
        json!({
            "chat_id": chat,
            "text": format!("{}\n{last_line}", self.body),
            "entities": [{ "type": "pre", "offset": 0, "length": self.body.encode_utf16().count() }],
            "link_preview_options": { "is_disabled": true },
        })
    }
}
