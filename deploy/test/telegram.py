"""A Bot API on loopback, whose user 7 taps the first button of each message."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

MESSAGE = {"message_id": 1, "chat": {"id": 7}}
updates: list[object] = []


class Api(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        result: object = MESSAGE
        if self.path.endswith("/sendMessage"):
            data = arguments["reply_markup"]["inline_keyboard"][0][0]["callback_data"]
            tap = {"id": "1", "from": {"id": 7}, "message": MESSAGE, "data": data}
            updates.append({"update_id": len(updates), "callback_query": tap})
        elif self.path.endswith("/getUpdates"):
            result = updates[arguments["offset"] :]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"ok": True, "result": result}).encode())


HTTPServer(("127.0.0.1", 8081), Api).serve_forever()
