"""Ordinary scripts run on while the server is killed at random.

Set TINSMITH_KILLS for more rounds.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tinker

from tests import tiny
from tests.engine.journal.restarting import RestartableServer, until
from tests.server import sdk
from tinsmith.store.keys import KeyStore

KILLS = int(os.environ.get("TINSMITH_KILLS", "6"))
MODELS = [{"rank": 8, "seed": 1}, {"rank": 4, "seed": 2, "train_mlp": False}, {"rank": 0}]


def script(server, options, progress, is_done):
    """Runs RL in which every kind of request shapes the next.

    Returns the metrics of all its calls, and its last weights' scores.
    """
    rng = np.random.default_rng(options["rank"])
    metrics = []
    with server.connect() as service:
        trainer = service.create_lora_training_client(server.model, **options).result()
        older = moving = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
        while not is_done(len(progress)):
            step = len(progress)
            newest = trainer.save_weights_and_get_sampling_client().result()
            prompt = tiny.tokens(rng, 12).tolist()
            samples = [
                sdk.sample(each, prompt, 2, seed=step, stop=[]) for each in (newest, older, moving)
            ]
            groups = [
                [sdk.datum(prompt + each.tokens) for each in reply.result().sequences]
                for reply in samples
            ]
            if step % 2:
                trainer.save_state("latest", overwrite=True)  # and nobody waits for it
            passes = [trainer.forward_backward(data, "cross_entropy") for data in groups]
            stepped = trainer.optim_step(tinker.AdamParams(learning_rate=1e-3))
            metrics += [each.result().metrics["loss:sum"] for each in passes]
            metrics.append(stepped.result().metrics["unclipped_grad_l2:mean"])
            if step % 3 == 0:
                older = newest
                trainer.save_weights_and_get_sampling_client(kind="inflight").result()
            if step % 7 == 3:
                older = service.create_sampling_client(
                    trainer.save_weights_for_sampler(f"{step}").result().path
                ).result()
            if step % 11 == 5:
                path = trainer.save_state("latest", overwrite=True).result().path
                trainer = service.create_training_client_from_state_with_optimizer(path).result()
                tinker.RestClient(
                    base_url=server.url, api_key=server.key
                ).delete_checkpoint_from_tinker_path(path)
                moving = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
            progress.append(step)
        return metrics, sdk.trainer_logprobs(trainer)


def test_scripts_end_with_the_weights_of_an_undisturbed_run(model_folder, tmp_path):
    rng = np.random.default_rng(0)
    progress = [[] for _ in MODELS]
    over = []
    with (
        RestartableServer(model_folder, tmp_path, "--snapshot-interval-sec", "0.2") as server,
        ThreadPoolExecutor() as pool,
    ):
        server.key = KeyStore(server.data).create("team-a")[1]
        runs = [
            pool.submit(script, server, *each, lambda _: over)
            for each in zip(MODELS, progress, strict=True)
        ]
        try:
            for _ in range(KILLS):
                # The SDK backs off, so wait until all are at work again.
                before = list(map(len, progress))
                until(
                    lambda b=before: all(
                        len(p) > n or run.done()
                        for p, n, run in zip(progress, b, runs, strict=True)
                    )
                )
                time.sleep(rng.uniform(0, 0.8))
                server.kill()
                if rng.random() < 0.25:  # again, while it starts or replays
                    server.start(wait=False)
                    time.sleep(rng.uniform(0.1, 1.0))
                    server.kill()
                server.start()
        finally:
            over.append(True)
        disturbed = [run.result() for run in runs]
        assert "Traceback" not in server.log.read_text()

        again = [
            (options, [], len(done).__le__) for options, done in zip(MODELS, progress, strict=True)
        ]
        undisturbed = list(pool.map(lambda each: script(server, *each), again))
    for (metrics, scores), (expected_metrics, expected_scores) in zip(
        disturbed, undisturbed, strict=True
    ):
        np.testing.assert_allclose(metrics, expected_metrics, rtol=1e-5)
        sdk.assert_same(scores, expected_scores)
    worst = max(
        np.abs(one[1] - other[1]).max() for one, other in zip(disturbed, undisturbed, strict=True)
    )
    print(f"{server.starts - 1} kills, {sum(map(len, progress))} steps, largest difference {worst}")
