"""Plays scripted replies against an environment, as a rollout would, and fakes its services."""

import asyncio
import contextlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from tinsmith.core.rows import Row
from tinsmith.envs.registry import EnvironmentRegistry, EnvironmentSettings


def row(truth="42", question="What is it?", env_class=None, **extras):
    spec = {} if truth is None else {"reward_spec": {"ground_truth": truth}}
    return Row(
        [{"role": "user", "content": question}], {**spec, **extras}, env_class, "train.csv, line 3"
    )


@dataclass
class Played:
    episode: object
    steps: list
    metrics: dict

    @property
    def rewards(self):
        return [step.reward for step in self.steps]


def environments(**settings):
    return contextlib.closing(
        EnvironmentRegistry(EnvironmentSettings.parse(settings, "environment"))
    )


async def play_in(envs, episode_row, *replies):
    episode = await envs.open(episode_row)
    steps = []
    try:
        for reply in replies:
            assert not (steps and steps[-1].done), "the episode ended early"
            steps.append(await episode.step(reply))
    finally:
        metrics = await episode.close()
    return Played(episode, steps, metrics)


def play_all(games, **settings):
    """Checks the rows and plays the games, each of which is a row followed by its replies."""

    async def run():
        with environments(**settings) as envs:
            await envs.check([game[0] for game in games])
            return [await play_in(envs, *game) for game in games]

    return asyncio.run(run())


def play(episode_row, *replies, **settings):
    return play_all([(episode_row, *replies)], **settings)[0]


def scores(pairs, **settings):
    """Returns the reward for each pair of a ground truth and a reply."""
    return [
        played.rewards[0]
        for played in play_all([(row(truth), reply) for truth, reply in pairs], **settings)
    ]


def worker_processes():
    """Returns the workers of every `WorkerPool` in this process."""
    return [
        child
        for child in psutil.Process().children()
        if "tinsmith.envs.worker_pool" in child.cmdline()
    ]


def chat_response(content, finish_reason="stop"):
    """Returns the status and the body of a chat completion, as `json_server` takes them."""
    message = {"role": "assistant", "content": content}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}


@contextlib.contextmanager
def json_server(answer):
    """Yields a loopback server's URL and its requests.

    `answer(body)` gives a status and a body, or None to hang.
    """
    requests = []
    stopped = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers, body))
            response = answer(body)
            if response is None:
                stopped.wait()
                return
            status, content, *headers = response
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            stopped.set()
            server.shutdown()
