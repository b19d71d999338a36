"""A hub that serves each folder in ROOT as the repository me/FOLDER. Import it before huggingface_hub."""

import hashlib
import json
import os
import pathlib
import re
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ROOT, COMMIT = pathlib.Path(tempfile.mkdtemp()), "1" * 40
# The length of each answer that came from a safetensors file.
SENT = []


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        found = re.fullmatch(r"/me/(.+)/resolve/\w+/(.+)", path := self.path.partition("?")[0])
        file = ROOT.joinpath(*found.groups()) if found else None
        exists = file.is_file() if file else bool(re.fullmatch(r"/api/models/me/[^/]+(/revision/.+)?", path))
        body = file.read_bytes() if file and exists else json.dumps({"id": "me/model", "sha": COMMIT}).encode()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body = body[int(part[1]) : int(part[2]) + 1]
        if self.command == "GET" and self.path.endswith(".safetensors"):
            SENT.append(len(body))
        self.send_response(404 if not exists else 206 if part else 200)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD = answer

    def log_message(self, *arguments):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", no_proxy="127.0.0.1")
os.environ.update(HF_HOME=tempfile.mkdtemp(), HF_HUB_DISABLE_TELEMETRY="1")
