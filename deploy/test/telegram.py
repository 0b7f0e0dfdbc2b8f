"""A Bot API on loopback, whose user 7 taps the first button of each message.

With a file as its argument, the user taps only when that file appears, on the message that has its
text. The file is then removed. Each call but getUpdates is printed.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

SIGNAL = Path(sys.argv[1]) if len(sys.argv) > 1 else None
numbers = count(1)
untapped: dict[str, object] = {}
updates: dict[int, object] = {}


def tap_if_due() -> None:
    if SIGNAL is not None and not SIGNAL.exists():
        return
    for text in [text for text in untapped if SIGNAL is None or SIGNAL.read_text() in text]:
        number = next(numbers)
        updates[number] = {"update_id": number, "callback_query": untapped.pop(text)}
    if SIGNAL is not None:
        SIGNAL.unlink()


class Api(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        result: object = True
        if self.path.endswith("/getUpdates"):
            tap_if_due()
            for number in [number for number in updates if number < arguments["offset"]]:
                del updates[number]
            result = list(updates.values())
        else:
            print(json.dumps(arguments["text"]), flush=True)
        if self.path.endswith("/sendMessage"):
            result = {"message_id": next(numbers), "chat": {"id": 7}}
            data = arguments["reply_markup"]["inline_keyboard"][0][0]["callback_data"]
            tap = {"id": "1", "from": {"id": 7}, "message": result, "data": data}
            untapped[arguments["text"]] = tap
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"ok": True, "result": result}).encode())


HTTPServer(("127.0.0.1", 8081), Api).serve_forever()
