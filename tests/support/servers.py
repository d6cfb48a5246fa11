"""Loopback stand-ins for the benchmarks' hosts and the Hugging Face hub."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Server(ThreadingHTTPServer):
    """Serves `pages`, by path. A path in `failures` fails that many times first."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages, self.failures, self.served = {}, Counter(), []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish_model(self, repo, folder, branch="main"):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        tree = []
        for name, content in files.items():
            entry = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            sha256 = hashlib.sha256(content).hexdigest()
            if name.endswith(".safetensors"):
                entry["lfs"] = {"oid": sha256, "size": len(content), "pointerSize": 130}
            tree.append(entry)
            for revision in (branch, commit):
                self.pages[f"/{repo}/resolve/{revision}/{name}"] = content, {"ETag": sha256, "X-Repo-Commit": commit}
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        api = f"/api/models/{repo}"
        refs = json.loads(self.pages.get(f"{api}/refs", ['{"branches": [], "converts": [], "tags": []}'])[0])
        refs["branches"].append({"name": branch, "ref": f"refs/heads/{branch}", "targetCommit": commit})
        replies = {f"{api}/revision/{branch}": info, f"{api}/revision/{commit}": info, f"{api}/tree/{commit}": tree}
        replies |= {f"{api}/refs": refs} | ({api: info} if branch == "main" else {})
        self.pages |= {path: (json.dumps(reply).encode(), {}) for path, reply in replies.items()}
        return f"/{repo}/resolve/{commit}/model.safetensors"

    def weights_served(self):
        return [path for path in self.served if path.endswith(".safetensors")]


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        content, headers = self.server.pages.get(path, (b"", None))
        status = 200
        if headers is None:
            repo = "/".join(path.removeprefix("/api/models").split("/")[1:3])
            known = f"/api/models/{repo}/refs" in self.server.pages
            status, headers = 404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"}
        elif self.command == "GET" and self.server.failures[path] > 0:
            self.server.failures[path] -= 1
            status, content, headers = 400, b"", {}
        elif self.command == "GET":
            self.server.served.append(path)
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass
