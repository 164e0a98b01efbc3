"""The Hugging Face Hub, as its documentation and huggingface_hub describe it, on loopback.

A commit is a folder. Large files are redirected to a second server, by links that expire, and that are signed for
the range that was asked for. Small ones are redirected within the Hub.
"""

import hashlib
import json
import re
import shutil
from urllib.parse import parse_qs, quote, unquote, urlencode

from scripted import Scripted

REPOSITORY = "datasets/owner/set"
BUCKET = "buckets/owner/store"
LARGE = (".tar", ".slx", ".parquet")


def refusal(status, code):
    return status, {"X-Error-Code": code}, json.dumps({"error": code}).encode()


class Hub:
    def __init__(self, folder):
        self.folder, self.site, self.cdn = folder, Scripted(folder), Scripted(folder)
        self.site.script, self.cdn.script = self.answer, self.check_link
        self.revisions, self.token, self.is_gated, self.page_size = {}, None, False, 1000
        self.signature = "SIGNATURE-0"

    def __enter__(self):
        self.site.__enter__()
        self.cdn.__enter__()
        return self

    def __exit__(self, *_):
        self.site.__exit__()
        self.cdn.__exit__()

    def push(self, folder, path="data", revision="main"):
        commit = hashlib.sha1(f"{len(self.revisions)}".encode()).hexdigest()
        shutil.copytree(folder, self.folder / "api/resolve-cache" / commit / path)
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def expire_links(self):
        self.signature += "0"

    def asked(self, kind):
        return [request.path for request in self.site.requests if f"/{kind}/" in request.path]

    def check_link(self, request):
        query = parse_qs(request.query)
        is_for_range = query.get("range", [request.headers["Range"]]) == [request.headers["Range"]]
        return None if query["Signature"] == [self.signature] and is_for_range else 403

    def answer(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return refusal(401, "GatedRepo" if self.is_gated else "RepoNotFound")
        if request.path.startswith(("/api/resolve-cache/", f"/{BUCKET}/data/")):
            return None
        if found := re.fullmatch(f"/api/{BUCKET}/(tree)/?(.*)|/{BUCKET}/(resolve)/(.*)", request.path):
            return self.in_bucket(request, found[2] or found[4] or "", lists=bool(found[1]))
        pattern = f"/api/{REPOSITORY}/(revision|tree)/(.*)|/{REPOSITORY}/(resolve)/(.*)"
        if not (found := re.fullmatch(pattern, request.path)):
            return refusal(401, "RepoNotFound")
        verb, rest = filter(None, found.groups())
        revision = next((it for it in self.revisions if f"{rest}/".startswith(f"{it}/")), None)
        if revision is None:
            return refusal(404, "RevisionNotFound")
        root = self.folder / "api/resolve-cache" / self.revisions[revision]
        path = root / rest.removeprefix(revision).lstrip("/")
        if verb == "revision":
            return 200, {}, json.dumps({"id": "owner/set", "sha": root.name}).encode()
        if not (path.is_dir() if verb == "tree" else path.is_file()):
            return refusal(404, "EntryNotFound")
        return self.tree(request, root, path) if verb == "tree" else self.resolve(request, path)

    def in_bucket(self, request, name, lists):
        """A bucket has no revisions, and is listed by the start of its files' names."""
        root = self.folder / BUCKET
        if not lists:
            return (
                self.resolve(request, root / name)
                if (root / name).is_file()
                else refusal(404, "EntryNotFound")
            )
        files = {str(it.relative_to(root)): it.stat().st_size for it in root.rglob("*") if it.is_file()}
        entries = [
            {"type": "file", "path": path, "size": size, "xetHash": f"{size:064x}"}
            for path, size in files.items()
            if path.startswith(name)
        ]
        return 200, {}, json.dumps(entries).encode()

    def resolve(self, request, path):
        name = quote(f"/{path.relative_to(self.folder)}")
        if path.suffix not in LARGE:
            return 307, {"Location": name}, b"Temporary Redirect"
        query = {"Signature": self.signature, "range": request.headers["Range"] or ""}
        return 302, {"Location": f"{self.cdn.url}{name}?{urlencode(query)}"}, b"Found"

    def tree(self, request, root, folder):
        query = {name: values[0] for name, values in parse_qs(request.query).items()}
        paths = sorted(folder.glob("**/*" if query["recursive"].lower() == "true" else "*"))
        start = int(unquote(query.get("cursor", "0")))
        end = start + self.page_size
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "oid": hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest(),
                "size": path.stat().st_size if path.is_file() else 0,
                "path": str(path.relative_to(root)),
            }
            for path in paths[start:end]
        ]
        link = f'<{self.site.url}{quote(request.path)}?{urlencode({**query, "cursor": end})}>; rel="next"'
        return 200, {"Link": link} if end < len(paths) else {}, json.dumps(entries).encode()
