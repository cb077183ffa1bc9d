"""A server in vLLM's place, in this process, that a test can stop, restart and hold up.

It describes itself as the real one was recorded to. A token is its position, and its
log-probability is minus the version of the weights that the server really has.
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
    """`answer` takes a path and a JSON body, and gives a status and either a JSON value or an
    iterator of events.
    """

    def __init__(self):
        self.port, self._server = 0, None
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        owner, sockets = self, set()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                sockets.add(self.connection)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = owner.answer(self.path, json.loads(body) if body else None)
                streams = hasattr(reply, "__next__")
                with (
                    contextlib.suppress(OSError),
                    contextlib.closing(reply) if streams else contextlib.nullcontext(),
                ):
                    self.send_response(status)
                    self.send_header(
                        "Content-Type", "text/event-stream" if streams else "application/json"
                    )
                    self.end_headers()
                    for part in (
                        (f"data: {json.dumps(each)}\n\n" for each in reply)
                        if streams
                        else [json.dumps(reply)]
                    ):
                        self.wfile.write(part.encode())

            do_GET = do_POST

            def log_message(self, *parts):
                pass

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 256

        self._server, self._sockets = Server(("127.0.0.1", self.port), Handler), sockets
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        if server := self._server:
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
        self.model, self.details = str(model), copy.deepcopy(recorded["reply"])
        self.config = self.details["vllm_config"]
        self.config["device_config"]["device"] = "cuda"
        self.flowing = threading.Event()  # without it, samples stall at 3 tokens
        self.healthy, self.loading = threading.Event(), threading.Event()
        self.loading.set()
        self.flowing.set()
        self.healthy.set()
        self.overrides, self.endings, self.ignored, self.second_logprob = {}, [], "no layer", -999
        self.samples, self.scored, self.reloads, self.running = [], [], [], set()
        self.reload_error = 0
        self.forget()
        super().__init__()

    def forget(self):
        """As a restart does."""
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
        logprob, params = -_version(adapter or self.weights) - self._error, body["sampling_params"]
        if adapter and adapter.endswith("probe"):
            logprob -= self.ignored not in Path(adapter, "adapter_config.json").read_text()
        rows = None
        if "prompt_logprobs" in params:
            self.scored.append({model for _, model in self.running})
            rows = [None, *({token: {"logprob": logprob}} for token in body["token_ids"][1:])]
        return 200, self._event(params.get("allowed_token_ids", [1])[0], logprob, "length") | {
            "prompt_logprobs": rows
        }

    def _stream(self, body, adapter):
        start, count, me = (
            len(body["token_ids"]),
            body["sampling_params"]["max_tokens"],
            (object(), body["model"]),
        )
        self.running.add(me)
        try:
            for index in range(count):
                while index == 3 and not self.flowing.wait(0.01):
                    yield {"choices": []}  # which fails once the client has gone
                ending = (
                    (self.endings.pop(0) if self.endings else "length")
                    if index == count - 1
                    else None
                )
                if ending == "error":
                    yield {"error": {"code": 500, "message": "the engine failed"}}
                elif ending == "nan":
                    yield self._event(0, -9999.0, "length", rank=None)
                else:
                    yield self._event(start + index, -_version(adapter or self.weights), ending)
        finally:
            self.running.discard(me)

    def _event(self, token, logprob, ending, rank=1):
        top = [
            {"token_id": token, "logprob": logprob},
            {"token_id": 0, "logprob": self.second_logprob},
        ]
        choice = {
            "finish_reason": ending,
            "token_ids": [token],
            "weight_versions": [{"version": self.label}] if ending else None,
            "logprobs": {"content": [top[0] | {"rank": rank, "top_logprobs": top}]},
        }
        return {"choices": [choice]}


def _version(folder):
    found = re.search(r"-v(\d+)$", folder)
    return int(found[1]) if found else 0
