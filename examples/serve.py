"""Serves a model's detections over HTTP, to this machine only.

python export.py --format onnx --out model.onnx
python examples/serve.py --model model.onnx
curl --data-binary @img/cat.jpg http://127.0.0.1:8000/detect
"""

import argparse
import json
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from frcnn import FRCNN, UserError

MAX_BODY_BYTES = 32_000_000

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", required=True, help="An export, or any other model.")
parser.add_argument("--port", type=int, default=8000, help="0 picks a free one.")
args = parser.parse_args()
detector = FRCNN(args.model)  # several threads may call it at once


class DetectionHandler(BaseHTTPRequestHandler):
    timeout = 30  # seconds, for each read from a client

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != "/detect":
            self.send_json(HTTPStatus.NOT_FOUND, error=f"expected the path /detect, got {self.path}")
        elif not length.isdecimal():
            self.send_json(HTTPStatus.LENGTH_REQUIRED, error=f"Content-Length: expected a number, got {length!r}")
        elif int(length) > MAX_BODY_BYTES:
            self.send_json(HTTPStatus.CONTENT_TOO_LARGE, error=f"expected at most {MAX_BODY_BYTES} bytes, got {length}")
        else:
            try:
                detections = detector.detect(self.rfile.read(int(length)))
            except UserError as error:
                self.send_json(HTTPStatus.BAD_REQUEST, error=str(error))
            else:
                self.send_json(HTTPStatus.OK, detections=detections.to_dicts())

    def send_json(self, status: HTTPStatus, **content: object) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


with ThreadingHTTPServer(("127.0.0.1", args.port), DetectionHandler) as server, suppress(KeyboardInterrupt):
    print(f"POST an image to http://127.0.0.1:{server.server_port}/detect", flush=True)
    server.serve_forever()
