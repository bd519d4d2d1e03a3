"""As much of a schema registry's REST API as serializers use, on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from uuid import UUID

USER, PASSWORD = "reader", "s3cr/et"


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{USER}:{PASSWORD.replace('/', '%2F')}@{self.address}"
        self.schemas, self.subjects = [], {}
        # By subject and id: schemas of other contexts, whose ids start over.
        self.in_contexts = {}
        # Each answers one request: an HTTP status, or None to hang up.
        self.failures = []
        self.frozen = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body, query):
        subject = query.get("subject", [None])[0]
        match path:
            case ["schemas", "ids", number] if (subject, int(number)) in self.in_contexts:
                return 200, self.in_contexts[subject, int(number)]
            case ["schemas", "guids", guid] if 0 < UUID(guid).int <= len(self.schemas):
                return 200, self.schemas[UUID(guid).int - 1]
            case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[int(number) - 1]
            case ["schemas", "ids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions"] if self.frozen:
                return 409, {"error_code": 409, "message": "incompatible with an earlier schema"}
            case ["subjects", subject, "versions"]:
                self.schemas.append(body)
                self.subjects.setdefault(subject, []).append(len(self.schemas))
                return 200, self._version(subject, len(self.subjects[subject]))
            case ["subjects", subject, "versions", version] if subject in self.subjects:
                latest = len(self.subjects[subject])
                return 200, self._version(subject, latest if version == "latest" else int(version))
            case ["subjects", subject] if subject in self.subjects:
                for version, number in enumerate(self.subjects[subject], 1):
                    if _plain(self.schemas[number - 1]["schema"]) == _plain(body["schema"]):
                        return 200, self._version(subject, version)
                return 404, {"error_code": 40403, "message": "Schema not found"}
        return 404, {"error_code": 40401, "message": "Subject not found"}

    def _version(self, subject, version):
        number = self.subjects[subject][version - 1]
        named = {
            "subject": subject,
            "version": version,
            "id": number,
            "guid": str(UUID(int=number)),
        }
        return self.schemas[number - 1] | named


def _plain(schema):
    """JSON whatever its spacing. Protobuf's descriptors come in Base64."""
    return json.loads(schema) if schema[0] in '{["' else schema


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        allowed = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        if self.server.failures:
            status, answer = self.server.failures.pop(0), "<html>try later</html>"
        elif self.headers.get("Authorization") != allowed:
            status, answer = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            path = [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]
            query = parse_qs(urlsplit(self.path).query)
            status, answer = self.server.answer(path, body and json.loads(body), query)
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass
