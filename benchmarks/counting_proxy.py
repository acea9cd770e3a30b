"""A proxy for a model's server, which counts calls and keeps their replies in a folder."""

import json
import os
import threading
from collections import Counter
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2


class Proxy(ThreadingHTTPServer):
    """`spent` counts calls and tokens, whether or not their replies were kept."""

    request_queue_size = 256

    def __init__(self, url, kept):
        super().__init__(("127.0.0.1", 0), Forwarder)
        key = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"}
        self.upstream = httpx2.Client(base_url=url, headers=key, timeout=None)
        self.url, self.kept = f"http://127.0.0.1:{self.server_port}/v1", kept
        self.spent, self.asked, self.lock = Counter(), Counter(), threading.Lock()
        kept.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reply(self, body):
        """A sampled request gets a new reply each time that one system asks it."""
        asked = json.dumps(body, sort_keys=True)
        with self.lock:
            self.asked[asked] += bool(body.get("temperature"))
            path = self.kept / sha256(f"{self.asked[asked]} {asked}".encode()).hexdigest()
        if path.exists():
            content = path.read_bytes()
        else:
            response = self.upstream.post("chat/completions", json=body)
            if (content := response.content) and response.is_error:
                return response.status_code, content
            path.write_bytes(content)
        usage = json.loads(content)["usage"]
        with self.lock:
            self.spent.update(calls=1, tokens=usage["prompt_tokens"] + usage["completion_tokens"])
        return 200, content

    def taken(self):
        spent, self.spent = self.spent, Counter()
        return spent


class Forwarder(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, content = self.server.reply(body)
        except httpx2.TransportError as error:
            status, content = 502, json.dumps({"error": {"message": str(error)}}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
