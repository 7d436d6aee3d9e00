"""Stand-ins for the Hugging Face Hub and for W&B, on loopback, that can be told to fail."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def begin(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def send_json(self, value):
        self.begin(200, len(body := json.dumps(value).encode()))
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(_Handler):
    """Serves `server.folder` under any name. `server.faults` maps a file to "cut", "unreachable" or "bare 404"."""

    COMMIT = "1" * 40

    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        if "/resolve/" not in self.path or not file.is_file():
            return self.begin(404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.COMMIT)
        fault, data = self.server.faults.get(file.name), file.read_bytes()
        if fault in ("unreachable", "bare 404"):
            return self.begin(503 if fault == "unreachable" else 404)
        self.begin(200, len(data), X_Repo_Commit=self.COMMIT, ETag=hashlib.sha256(data).hexdigest())
        return data[: len(data) // 2] if fault == "cut" else data

    def do_GET(self):
        if self.path.startswith("/api/") and "/tree/" not in self.path:
            files = [{"rfilename": file.name} for file in self.server.folder.iterdir()]
            self.send_json({"id": "tests/tiny", "sha": self.COMMIT, "siblings": files})
        elif data := self.do_HEAD():
            self.wfile.write(data)


class WandB(_Handler):
    """Lets a run begin, and is down for everything else."""

    def do_POST(self):
        query = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/graphql" or b"createRunFiles" in query:
            return self.begin(503)
        name = (json.loads(query).get("variables") or {}).get("name")
        run = {"id": "1", "name": name, "project": {"name": "tests", "entity": {"name": "tests"}}}
        return self.send_json({"data": {"upsertBucket": {"bucket": run}} if b"upsertBucket" in query else {}})
