"""Enough of the Hub, on loopback, for its real client to push and pull."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.private_repos = set()

    def get_commit(self, repo):
        return hashlib.sha1(repr(self.repos.get(repo)).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def reply(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            if repo not in hub.repos and (
                json.loads(body).get("private") or json.loads(body).get("visibility") == "private"
            ):
                hub.private_repos.add(repo)
            hub.repos.setdefault(repo, {})
            self.reply({"url": f"{hub.url}/{repo}"})
        elif "/preupload/" in self.path:
            self.reply(
                {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]}
            )
        elif match := re.match(r"/api/models/(.+)/commit/", self.path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.repos[match[1]][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            commit = hub.get_commit(match[1])
            self.reply({"commitUrl": f"{hub.url}/{match[1]}/commit/{commit}", "commitOid": commit})
        else:
            self.reply({})

    def do_GET(self):
        path, hub = urlparse(self.path).path, self.server
        match = re.match(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/[^/]+/(.+))?", path)
        repo, name = match.groups() if match else (None, None)
        files, headers = hub.repos.get(repo), {"X-Repo-Commit": hub.get_commit(repo)}
        if files is None or (name and name not in files):
            self.reply({}, 404, headers | {"X-Error-Code": "RepoNotFound" if files is None else "EntryNotFound"})
        elif name:
            self.reply(files[name], headers=headers | {"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'})
        elif "/tree/" in path:
            oid = {key: hashlib.sha1(data).hexdigest() for key, data in files.items()}
            self.reply([{"type": "file", "path": key, "size": len(files[key]), "oid": oid[key]} for key in files])
        else:
            self.reply(
                {
                    "id": repo,
                    "private": repo in hub.private_repos,
                    "sha": hub.get_commit(repo),
                    "siblings": [{"rfilename": key} for key in files],
                }
            )

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
