//! A scripted model on loopback, speaking Anthropic's Messages API, OpenAI's Responses API and Gemini's.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use serde_json::{Value, json};

/// The prompt to start the harness with. A conversation without it is a subagent's.
pub const MAIN_TASK: &str = "MAIN-TASK";
/// In a step's arguments, stands for the id of the subagent that was started.
pub const SUBAGENT_ID: &str = "SUBAGENT-ID";

/// For each API, the key of the conversation, and what marks a call of a tool in it.
const DIALECTS: [(&str, &str); 3] = [
    ("input", r#""type":"function_call""#),
    ("messages", r#""type":"tool_use""#),
    ("contents", r#""functionCall":"#),
];

/// A tool, as `name` or `namespace.name`, and its arguments.
pub type Step = (&'static str, Value);

struct Script {
    main: Vec<Step>,
    subagent: Vec<Step>,
    /// The latest request of each conversation, which holds all that came before.
    heard: Mutex<[String; 2]>,
}

pub struct Model {
    pub port: u16,
    script: Arc<Script>,
}

impl Model {
    pub fn start(main: Vec<Step>, subagent: Vec<Step>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let script = Arc::new(Script { main, subagent, heard: Mutex::default() });
        let shared = script.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let script = shared.clone();
                thread::spawn(move || script.serve(&stream).map_err(|e| println!("model: {e}")));
            }
        });
        Self { port, script }
    }

    pub fn heard_by_main(&self) -> String {
        self.script.heard.lock().unwrap()[0].clone()
    }

    pub fn heard_by_subagent(&self) -> String {
        self.script.heard.lock().unwrap()[1].clone()
    }

    /// The id that Codex gave its subagent.
    pub fn spawned_id(&self) -> Option<String> {
        spawned_id(&self.heard_by_main()).map(String::from)
    }
}

fn spawned_id(conversation: &str) -> Option<&str> {
    conversation.split_once(r#"\"agent_id\":\""#)?.1.split('\\').next()
}

impl Script {
    fn serve(&self, mut stream: &TcpStream) -> Result<()> {
        let mut reader = BufReader::new(stream);
        let mut length = 0;
        for line in reader.by_ref().lines() {
            match line?.to_lowercase() {
                line if line.is_empty() => break,
                line if line.starts_with("content-length:") => {
                    length = line[15..].trim().parse()?
                }
                _ => {}
            }
        }
        let Ok(request) = serde_json::from_reader::<_, Value>(reader.take(length)) else {
            return Ok(stream.write_all(b"HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n")?);
        };
        let mut reply =
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
                .to_owned();
        for event in self.answer(&request) {
            reply.extend(event["type"].as_str().map(|kind| format!("event: {kind}\n")));
            reply += &format!("data: {event}\n\n");
        }
        Ok(stream.write_all(reply.as_bytes())?)
    }

    fn answer(&self, request: &Value) -> Vec<Value> {
        let (key, call) =
            DIALECTS.into_iter().find(|(key, _)| request.get(key).is_some()).unwrap_or(DIALECTS[0]);
        let items = &request[key];
        let conversation = items.to_string();
        let is_main = conversation.contains(MAIN_TASK);
        let calls = conversation.matches(call).count();
        let done = calls - conversation.matches(r#""name":"write_stdin""#).count();
        let id = format!("call_{}_{calls}", if is_main { "main" } else { "sub" });
        // A request without tools is the harness's own, for a title or the like.
        let has_tools = request["tools"].as_array().is_some_and(|tools| !tools.is_empty());
        let step =
            if is_main { &self.main } else { &self.subagent }.get(done).filter(|_| has_tools);
        let spawned = spawned_id(&conversation).unwrap_or_default();
        let step =
            step.map(|(tool, input)| (*tool, input.to_string().replace(SUBAGENT_ID, spawned)));
        let step = wait_for_command(items).or(step);
        if has_tools {
            self.heard.lock().unwrap()[usize::from(!is_main)] = conversation;
        }
        match key {
            "messages" => messages(&id, &request["model"], step),
            "contents" => candidates(step),
            _ => responses(&id, step),
        }
    }
}

/// Codex hands back a command that is still running after 30 s, as one may be under emulation.
fn wait_for_command(items: &Value) -> Option<(&'static str, String)> {
    let output = items.as_array()?.iter().rev().find_map(|item| item["output"].as_str())?;
    let session = output.split_once("Process running with session ID ")?.1.lines().next()?;
    Some(("write_stdin", format!(r#"{{"session_id": {session}, "yield_time_ms": 300000}}"#)))
}

fn messages(id: &str, model: &Value, step: Option<(&str, String)>) -> Vec<Value> {
    let (block, delta, stop) = match step {
        Some((tool, input)) => (
            json!({"type": "tool_use", "id": id, "name": tool, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input}),
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": "done"}),
            "end_turn",
        ),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({"id": format!("msg_{id}"), "type": "message", "role": "assistant",
        "model": model, "content": [], "usage": usage});
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn responses(id: &str, step: Option<(&str, String)>) -> Vec<Value> {
    let item = match step {
        Some((tool, arguments)) => {
            let (namespace, name) =
                tool.split_once('.').map_or((None, tool), |(a, b)| (Some(a), b));
            json!({"type": "function_call", "call_id": id, "namespace": namespace, "name": name,
                "arguments": arguments})
        }
        None => json!({"type": "message", "role": "assistant", "id": id,
            "content": [{"type": "output_text", "text": "done"}]}),
    };
    vec![
        json!({"type": "response.created", "response": {"id": id}}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": id}}),
    ]
}

fn candidates(step: Option<(&str, String)>) -> Vec<Value> {
    let call = |(name, args): (_, String)| json!({"functionCall": {"name": name, "args": args.parse::<Value>().unwrap()}});
    let content = json!({"role": "model", "parts": [step.map_or(json!({"text": "done"}), call)]});
    vec![json!({"candidates": [{"content": content, "finishReason": "STOP"}]})]
}
