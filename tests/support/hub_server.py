"""Enough of the Hub, on the loopback interface, for the real `huggingface_hub` client."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_for_tests"
REPOSITORY = r"([^/]+/[^/]+)"


class Hub(ThreadingHTTPServer):
    """Anyone may read. `TOKEN` may write under `me/`. The first commit to `me/flaky` fails.

    `busy/NAME` is `me/student`, but for the file whose name starts so, which gets a 503.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.received = {}, {}, []
        self.private, self.requested = set(), []
        self.failing = {"me/flaky"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def revision(self, name):
        return digest(repr(sorted((path, digest(data)) for path, data in self.repositories[name].items())).encode())


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(self.body)
        self.server.requested.append(self.path)
        if busy := re.search(r"/busy/([\w-]+)", self.path):
            if f"/{busy[1].replace('-', '/')}." in self.path:
                return self.reply({"error": "Try later"}, 503, {"Retry-After": 0})
            self.server.repositories[busy[0][1:]] = self.server.repositories["me/student"]
        routes = {
            r"/api/repos/create": self.create,
            r"/api/whoami-v2": lambda: self.reply({"name": "me", "orgs": []}),
            r"/api/validate-yaml": lambda: self.reply({}),
            r"/blobs/(\w+)": self.store,
            rf"/api/models/{REPOSITORY}/auth-check(?:/write)?": self.auth_check,
            rf"/api/models/{REPOSITORY}/preupload/.+": self.preupload,
            rf"/api/models/{REPOSITORY}/commit/.+": self.commit,
            rf"/{REPOSITORY}\.git/info/lfs/objects/batch": self.lfs_batch,
            rf"/api/\w+/{REPOSITORY}/tree/[^/]+/?(.*)": self.tree,
            rf"/api/\w+/{REPOSITORY}/paths-info/.+": self.paths_info,
            rf"/api/\w+/{REPOSITORY}(?:/revision/.+)?": self.info,
            rf"(?:/datasets)?/{REPOSITORY}/resolve/[^/]+/(.+)": self.resolve,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                if REPOSITORY in pattern and match[1] not in self.server.repositories:
                    return self.reply({"error": "No such repository"}, 404, {"X-Error-Code": "RepoNotFound"})
                return answer(*match.groups())
        return self.reply({"error": "No such route"}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def may_write(self, name):
        allowed = name.startswith("me/") and self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not allowed:
            self.reply({"error": "You may not write here"}, 403)
        return allowed

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization'] or 'me'}/{request['name']}"
        if self.may_write(name):
            if name not in self.server.repositories and (
                request.get("private") or request.get("visibility") == "private"
            ):
                self.server.private.add(name)
            self.server.repositories.setdefault(name, {})
            self.reply({"url": f"{self.server.url}/{name}"})

    def auth_check(self, name):
        if not self.path.endswith("/write") or self.may_write(name):
            self.reply({})

    def preupload(self, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".bin", ".png")) else "regular" for path in paths}
        self.reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def lfs_batch(self, name):
        objects = json.loads(self.body)["objects"]
        links = [{**o, "actions": {"upload": {"href": f"{self.server.url}/blobs/{o['oid']}"}}} for o in objects]
        self.reply({"objects": links})

    def store(self, oid):
        self.server.blobs[oid] = self.body
        self.reply({})

    def commit(self, name):
        if name in self.server.failing:
            self.server.failing.remove(name)
            self.reply({"error": "Storage quota exceeded"}, 400)
        elif self.may_write(name):
            for line in map(json.loads, self.body.splitlines()):
                value = line["value"]
                if line["key"] in ("file", "lfsFile"):
                    data = base64.b64decode(value["content"]) if "content" in value else self.server.blobs[value["oid"]]
                    self.server.repositories[name][value["path"]] = data
                    self.server.received.append(data)
            revision = self.server.revision(name)
            self.reply({"commitOid": revision, "commitUrl": f"{self.server.url}/{name}/commit/{revision}"})

    def entries(self, name):
        files = self.server.repositories[name].items()
        return [{"type": "file", "path": path, "size": len(data), "oid": digest(data)} for path, data in files]

    def tree(self, name, folder):
        entries = [entry for entry in self.entries(name) if not folder or entry["path"].startswith(f"{folder}/")]
        self.reply(entries) if entries or not folder else self.missing(name)

    def paths_info(self, name):
        wanted = parse_qs(self.body.decode()).get("paths", [])
        self.reply([entry for entry in self.entries(name) if entry["path"] in wanted])

    def info(self, name):
        siblings = [{"rfilename": path} for path in self.server.repositories[name]]
        self.reply(
            {
                "id": name,
                "sha": self.server.revision(name),
                "siblings": siblings,
                "private": name in self.server.private,
            }
        )

    def resolve(self, name, path):
        if (data := self.server.repositories[name].get(path)) is None:
            return self.missing(name)
        return self.reply(data, headers={"ETag": f'"{digest(data)}"', "X-Repo-Commit": self.server.revision(name)})

    def missing(self, name):
        self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.server.revision(name)})
