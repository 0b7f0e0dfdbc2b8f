//! Drives headless Chromium through the DevTools protocol, over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::ChildStdout;

use rustix::process::{Pid, Signal, kill_process_group};

use super::*;

const FLAGS: [&str; 9] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub(super) struct Browser {
    child: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    calls: u64,
    /// Uncaught exceptions, and what the content security policy blocked.
    pub errors: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    /// Starts `$CHROMIUM`, or `chromium`.
    pub fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut child = Command::new("/bin/sh")
            // The protocol is spoken on descriptors 3 and 4.
            .args(["-c", r#"exec "${CHROMIUM:-chromium}" "$@" 3<&0 4>&1 <&2 >&2"#, "sh"])
            .args(FLAGS)
            .args((me().uid == 0).then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut browser =
            Self { child, replies, session: None, calls: 0, errors: Vec::new(), _profile: profile };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": target["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        let size = json!({ "width": 1040, "height": 556, "deviceScaleFactor": 1, "mobile": false });
        browser.call("Emulation.setDeviceMetricsOverride", size);
        browser
    }

    /// The result, or null for an error: a page that is loading fails calls.
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        const GONE: &str = "Chromium isn't running: install it, or set CHROMIUM to its path";
        self.calls += 1;
        let mut call = json!({ "id": self.calls, "method": method, "params": params });
        if let Some(session) = &self.session {
            call["sessionId"] = session.clone();
        }
        self.child.stdin.as_ref().unwrap().write_all(format!("{call}\0").as_bytes()).expect(GONE);
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            bytes.pop().expect(GONE);
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["source"] == "security"
            {
                self.errors.push(message);
            }
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({ "url": url }));
    }

    pub fn eval(&mut self, expression: &str) -> Value {
        let params = json!({ "expression": expression, "returnByValue": true });
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    /// Waits until `text` is visible inside `selector`.
    #[track_caller]
    pub fn see(&mut self, selector: &str, text: &str) {
        let query = format!("document.querySelector('{selector}')?.innerText");
        eventually(text, || self.eval(&query).as_str()?.contains(text).then_some(()));
    }

    /// Clicks, with the mouse, the button `label` of the entry that shows `text`.
    #[track_caller]
    pub fn click(&mut self, text: &str, label: &str) {
        let locate = format!(
            "{{ const button = [...document.querySelectorAll('button:enabled')].find(b =>
                  b.innerText === {label:?} && b.closest('article, li').innerText.includes({text:?}));
                button?.scrollIntoView({{ block: 'nearest' }});
                button?.getBoundingClientRect().toJSON() }}"
        );
        let (x, y) = eventually(label, || {
            let place = self.eval(&locate);
            Some((place["x"].as_f64()? + 8.0, place["y"].as_f64()? + 8.0))
        });
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    pub fn screenshot(&mut self, path: &Path) {
        let image = self.call("Page.captureScreenshot", json!({}));
        let mut decoder = Command::new("base64");
        decoder.arg("-d").stdin(Stdio::piped()).stdout(fs::File::create(path).unwrap());
        let mut decoder = decoder.spawn().unwrap();
        decoder
            .stdin
            .take()
            .unwrap()
            .write_all(image["data"].as_str().unwrap().as_bytes())
            .unwrap();
        assert!(decoder.wait().unwrap().success());
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}
