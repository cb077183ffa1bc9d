"""A fake vLLM server in this process, which a test can stop, restart and stall.

It describes itself as the real one was recorded to. Each token that it samples is that token's
position, and each log-probability is minus the version of the weights that the server really has.
"""

import asyncio
import contextlib
import copy
import http.server
import json
import re
import socket
import threading
from pathlib import Path

REPLIES = Path(__file__).with_name("replies.json")


async def eventually(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


class LoopbackServer:
    """An HTTP server whose subclass defines `answer(path, body)`.

    That returns a status, and either a JSON value or an iterator of server-sent events.
    """

    def __init__(self):
        self.port = 0
        self._server = None
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        owner = self
        sockets = set()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                sockets.add(self.connection)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = owner.answer(self.path, json.loads(body) if body else None)
                with contextlib.suppress(OSError):
                    if hasattr(reply, "__next__"):
                        with contextlib.closing(reply):
                            events = (f"data: {json.dumps(event)}\n\n" for event in reply)
                            self.respond(status, "text/event-stream", events)
                    else:
                        self.respond(status, "application/json", [json.dumps(reply)])

            def respond(self, status, content_type, chunks):
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.end_headers()
                for chunk in chunks:
                    self.wfile.write(chunk.encode())

            do_GET = do_POST

            def log_message(self, *parts):
                pass

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 256

        self._server = Server(("127.0.0.1", self.port), Handler)
        self._sockets = sockets
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        server = self._server
        if server:
            self._server = None
            server.shutdown()
            server.server_close()
            for each in list(self._sockets):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)


class FakeVllm(LoopbackServer):
    def __init__(self, model):
        recorded = next(
            each
            for each in json.loads(REPLIES.read_text())
            if each["path"].startswith("/server_info")
        )
        self.model = str(model)
        self.details = copy.deepcopy(recorded["reply"])
        self.config = self.details["vllm_config"]
        self.config["device_config"]["device"] = "cuda"
        # A test clears one of these events to stall the server.
        self.streaming = threading.Event()  # Samples stall after 3 tokens.
        self.healthy = threading.Event()  # /health hangs.
        self.loading = threading.Event()  # The loading of an adapter hangs.
        for event in (self.streaming, self.healthy, self.loading):
            event.set()
        # A test sets these to make the server misbehave.
        self.overrides = {}  # a fixed status and reply, by path
        self.finish_reasons = []  # for the next samples, or "error" or "nan"
        self.ignored_layer = "no layer"  # An adapter on a layer with this name has no effect.
        self.second_logprob = -999
        self.reload_error = 0  # how far each log-probability is off after a reload
        # These record what the server has done.
        self.samples = []  # the body of each streamed request
        self.scored = []  # for each prompt that it scored, the models that were sampling then
        self.reloads = []  # the version of each full model that it loaded
        self.running = set()
        self.reset()
        super().__init__()

    def reset(self):
        """Loses its label, weights and adapters, as a restart does."""
        self.label, self.weights, self.adapters, self._error = "default", self.model, {}, 0

    def answer(self, path, body):
        if path in self.overrides:
            return self.overrides[path]
        match path:
            case "/health":
                self.healthy.wait()
            case "/v1/models":
                cards = [
                    {"id": name, "root": root, "parent": self.model}
                    for name, root in list(self.adapters.items())
                ]
                return 200, {
                    "data": [{"id": self.model, "root": self.model, "parent": None}, *cards]
                }
            case "/server_info?config_format=json":
                return 200, self.details
            case "/weight_info":
                return 200, {"weight_version": self.label}
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/reset_prefix_cache":
                return 200, {"success": not self.running}
            case "/collective_rpc":
                self.weights, self._error = body["kwargs"]["weights_path"], self.reload_error
                self.reloads.append(_version(self.weights))
            case "/v1/load_lora_adapter":
                self.adapters[body["lora_name"]] = body["lora_path"]
                self.loading.wait()
            case "/v1/unload_lora_adapter":
                self.adapters.pop(body["lora_name"], None)
            case "/inference/v1/generate":
                return self._generate(body)
        return 200, {}

    def _generate(self, body):
        adapter = self.adapters.get(body["model"])
        if adapter is None and body["model"] != self.model:
            return 404, {"error": {"message": "The model does not exist."}}
        if body.get("stream"):
            self.samples.append(body)
            return 200, self._stream(body, adapter)
        logprob = -_version(adapter or self.weights) - self._error
        params = body["sampling_params"]
        if adapter and adapter.endswith("probe"):
            logprob -= self.ignored_layer not in Path(adapter, "adapter_config.json").read_text()
        rows = None
        if "prompt_logprobs" in params:
            self.scored.append({model for _, model in self.running})
            rows = [None, *({token: {"logprob": logprob}} for token in body["token_ids"][1:])]
        return 200, self._event(params.get("allowed_token_ids", [1])[0], logprob, "length") | {
            "prompt_logprobs": rows
        }

    def _stream(self, body, adapter):
        start = len(body["token_ids"])
        count = body["sampling_params"]["max_tokens"]
        running_entry = (object(), body["model"])
        self.running.add(running_entry)
        try:
            for index in range(count):
                while index == 3 and not self.streaming.wait(0.01):
                    yield {"choices": []}  # Writing this fails once the client has gone.
                finish_reason = None
                if index == count - 1:
                    finish_reason = self.finish_reasons.pop(0) if self.finish_reasons else "length"
                if finish_reason == "error":
                    yield {"error": {"code": 500, "message": "the engine failed"}}
                elif finish_reason == "nan":
                    yield self._event(0, -9999.0, "length", rank=None)
                else:
                    yield self._event(
                        start + index, -_version(adapter or self.weights), finish_reason
                    )
        finally:
            self.running.discard(running_entry)

    def _event(self, token, logprob, finish_reason, rank=1):
        top = [
            {"token_id": token, "logprob": logprob},
            {"token_id": 0, "logprob": self.second_logprob},
        ]
        choice = {
            "finish_reason": finish_reason,
            "token_ids": [token],
            "weight_versions": [{"version": self.label}] if finish_reason else None,
            "logprobs": {"content": [top[0] | {"rank": rank, "top_logprobs": top}]},
        }
        return {"choices": [choice]}


def _version(folder):
    match = re.search(r"-v(\d+)$", folder)
    return int(match[1]) if match else 0
