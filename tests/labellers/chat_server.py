"""A scripted chat completions server on loopback."""

import json
import math
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(text, scores=None, finish="stop"):
    """`scores` are the first token's alternatives, the chosen one first."""
    top = [{"token": token, "logprob": math.log(share)} for token, share in (scores or {}).items()]
    logprobs = {"content": [top[0] | {"top_logprobs": top}]} if top else None
    message = {"role": "assistant", "content": text}
    return 200, {"choices": [{"index": 0, "message": message, "logprobs": logprobs, "finish_reason": finish}]}, {}


def failure(status, message="", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): value for name, value in headers.items()}


def asked(body):
    """The report and the finding of a request."""
    _, report, question = body["messages"][0]["content"].split('"""')
    return report.strip(), re.search(r"Is there (.*)\?", question)[1]


def by_keyword(body):
    report, finding = (text.lower() for text in asked(body))
    for words, answer in ((f"no {finding}", "No."), (f"{finding}?", "maybe"), (finding, "Yes")):
        if words in report:
            return completion(answer)
    return completion("silent")


@contextmanager
def serving():
    server = SimpleNamespace(reply=by_keyword, bodies=[], keys=[], models=["org/tiny"])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"object": "list", "data": [{"id": name} for name in server.models]}, {})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.bodies.append(body)
            server.keys.append(self.headers["authorization"])
            self.send(*server.reply(body))

        def send(self, status, content, headers):
            data = json.dumps(content).encode()
            self.send_response(status)
            for name, value in (headers | {"content-type": "application/json", "content-length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            """A client that has timed out is gone."""

    with Server(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        server.url = f"http://127.0.0.1:{http.server_port}/v1"
        try:
            yield server
        finally:
            http.shutdown()
