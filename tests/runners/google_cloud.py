"""As much of Cloud Storage's and Dataflow's REST interfaces as a submission uses, on loopback."""

import base64
import contextlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


class Cloud(ThreadingHTTPServer):
    """`run_job(job)` does the service's work, and returns the job's state."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://localhost:{self.server_port}"
        self.objects, self.uploads, self.jobs, self.errors = {}, {}, {}, []
        self.bytes_read = 0
        self.run_job = lambda job: "JOB_STATE_RUNNING"

    def read(self, url):
        return self.objects[url.removeprefix("gs://bucket/")]


@contextlib.contextmanager
def running():
    with Cloud() as cloud:
        threading.Thread(target=cloud.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield cloud
        finally:
            cloud.shutdown()


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        parts = urlsplit(self.path)
        self.query = dict(parse_qsl(parts.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for pattern, method in ROUTES:
            if found := re.fullmatch(pattern, f"{self.command} {parts.path}"):
                with contextlib.suppress(KeyError):
                    return method(self, *map(unquote, found.groups()))
        return self.reply({"error": {"code": 404, "message": "Not found"}}, 404)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def about(self, name):
        content = self.server.objects[name]
        checksum = base64.b64encode(google_crc32c.value(content).to_bytes(4, "big")).decode()
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "crc32c": checksum,
            "generation": "1",
            "updated": "2025-01-01T00:00:00.000Z",
        }

    def list_objects(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        names = sorted(name for name in list(self.server.objects) if name.startswith(prefix))
        deep = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = {name[: name.index(delimiter, len(prefix)) + 1] for name in deep}
        items = [self.about(name) for name in names if name not in deep]
        self.reply({"items": items, "prefixes": sorted(folders)})

    def download(self, name):
        content = self.server.objects[name]
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        piece = content[int(first) : int(last or len(content)) + 1]
        self.server.bytes_read += len(piece)
        self.reply(piece, 206 if piece else 416)

    def delete_object(self, name):
        del self.server.objects[name]
        self.reply(b"", 204)

    def begin_upload(self):
        if self.query["uploadType"] == "multipart":
            boundary = b"--" + self.headers.get_param("boundary").encode()
            about, content = (p.split(b"\r\n\r\n", 1)[1] for p in self.body.split(boundary)[1:3])
            name = json.loads(about)["name"]
            self.server.objects[name] = content.removesuffix(b"\r\n")
            return self.reply(self.about(name))
        self.server.uploads[token := uuid.uuid4().hex] = json.loads(self.body)["name"]
        return self.reply({}, Location=f"{self.server.url}/resume/{token}")

    def finish_upload(self, token):
        self.server.objects[name := self.server.uploads.pop(token)] = self.body
        self.reply(self.about(name))

    def create_job(self):
        job = json.loads(self.body) | {"id": f"job-{len(self.server.jobs)}"}
        job["requestBytes"] = len(self.body)
        self.server.jobs[job["id"]] = job
        job["currentState"] = self.server.run_job(job)
        self.get_job(job["id"])

    def get_job(self, name):
        job = self.server.jobs[name]
        self.reply({key: job[key] for key in ("id", "name", "currentState", "clientRequestId")})

    def cancel_job(self, name):
        self.server.jobs[name]["currentState"] = "JOB_STATE_CANCELLED"
        self.get_job(name)

    def list_messages(self, name):
        if self.server.errors:
            self.server.jobs[name]["currentState"] = "JOB_STATE_FAILED"
        about = {"messageImportance": "JOB_MESSAGE_ERROR", "time": "2025-01-01T00:00:00Z"}
        self.reply({"jobMessages": [{**about, "messageText": e} for e in self.server.errors]})


BUCKET, JOBS = "/storage/v1/b/bucket", "/v1b3/projects/project/locations/region/jobs"
ROUTES = [
    (f"GET {BUCKET}", lambda request: request.reply({"name": "bucket", "projectNumber": "1"})),
    (f"GET {BUCKET}/o", Handler.list_objects),
    (f"GET {BUCKET}/o/(.+)", lambda request, name: request.reply(request.about(name))),
    (f"DELETE {BUCKET}/o/(.+)", Handler.delete_object),
    (f"GET /download{BUCKET}/o/(.+)", Handler.download),
    (f"POST /upload{BUCKET}/o", Handler.begin_upload),
    ("PUT /resume/(.+)", Handler.finish_upload),
    (f"POST {JOBS}", Handler.create_job),
    (f"GET {JOBS}/([^/]+)", Handler.get_job),
    (f"PUT {JOBS}/([^/]+)", Handler.cancel_job),
    (f"GET {JOBS}/([^/]+)/messages", Handler.list_messages),
]
