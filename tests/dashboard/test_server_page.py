"""The dashboard of a real server with keys, after a script on the bare SDK."""

import concurrent.futures
import re
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import tinker

from tests import needs, serving
from tinsmith.store.keys import KeyStore

needs.modules("playwright")
from playwright.sync_api import expect  # noqa: E402

# Of their 24 tokens, the first 6 are computed once instead of three times.
SEQUENCES = [[1, 2, 3, 4, 5, 6, start, 8, 9] for start in (10, 11, 12)]


def train_with_sdk(server, key):
    losses = []
    norms = []
    inputs = [{"target_tokens": each[1:], "weights": [2.0] * 8} for each in SEQUENCES]
    data = [
        tinker.Datum(tinker.ModelInput.from_ints(each[:-1]), given)
        for each, given in zip(SEQUENCES, inputs, strict=True)
    ]
    with tinker.ServiceClient(base_url=server.url, api_key=key) as service:
        trainer = service.create_lora_training_client(
            server.model, rank=4, user_metadata={"name": "<i>mine"}
        ).result()
        for _ in range(3):
            outputs = trainer.forward_backward(data, "cross_entropy").result().loss_fn_outputs
            losses.append(-np.mean([each["logprobs"].tolist() for each in outputs]))
            step = trainer.optim_step(tinker.AdamParams(learning_rate=0.05)).result()
            norms.append(step.metrics["unclipped_grad_l2:mean"])
        path = trainer.save_weights_for_sampler("tuned").result().path
    return SimpleNamespace(model_id=trainer.model_id, losses=losses, norms=norms, path=path)


@pytest.fixture(scope="module")
def served(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    keys = {user: KeyStore(folder).create(user)[1] for user in ("ada", "bob")}
    with (
        serving.serve(model_folder, folder) as server,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        # The browser's driver runs an event loop on this thread, so the SDK needs another.
        trained = threads.submit(train_with_sdk, server, keys["ada"]).result()
        with httpx.Client(base_url=server.url, headers={"X-Api-Key": keys["ada"]}) as http:
            yield SimpleNamespace(
                url=server.url, model=server.model, keys=keys, http=http, **vars(trained)
            )
        assert "Traceback" not in server.log.read_text()


def sign_in(page, key):
    # A chart's label mentions its arrow keys, so only the form is searched.
    field = page.locator("form.sign-in").get_by_label("Key", exact=True)
    field.fill(key)
    field.press("Enter")


def test_a_script_gets_its_curves_with_no_logging_code(served):
    curves = served.http.get(f"/dashboard/data/runs/{served.model_id}").json()["tables"]["metrics"]
    assert (curves["step"], curves["tokens"], curves["grad_norm"]) == (
        [1, 2, 3],
        [24] * 3,
        served.norms,
    )
    assert curves["loss"] == pytest.approx(served.losses, rel=1e-5)
    assert np.multiply(curves["tokens_per_second"][1:], curves["time/step"][1:]) == pytest.approx(
        [24, 24]
    )


def test_a_program_gets_what_it_always_did_at_the_root(served):
    assert httpx.get(served.url).status_code == 401
    assert served.http.get("/").json() == {"detail": "GET / is not offered by this server"}


def test_another_user_gets_no_curves_and_no_names(served):
    def get(path):
        return served.http.get(f"/dashboard/data/{path}", headers={"X-Api-Key": served.keys["bob"]})

    assert (get("runs").json(), get(f"runs/{served.model_id}").status_code) == ([], 404)
    assert not re.search(f'"ada"|mine|{served.model_id[:8]}:', get("server").text)


def test_each_user_sees_their_own_and_can_ask_a_checkpoint(page, served):
    page.goto(served.url)
    sign_in(page, "tml-wrong")
    expect(page.get_by_text("That key is not this server's")).to_be_visible()
    sign_in(page, served.keys["bob"])
    expect(page.get_by_text("None yet")).to_have_count(2)
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, served.keys["ada"])
    expect(page.locator(".tiles div", has_text="prefix sharing").locator(".figure")).to_have_text(
        "50%"
    )
    expect(page.locator(".path")).to_have_text(served.path)

    page.get_by_role("button", name=f"Ask {served.path}").click()
    page.get_by_label("Most tokens", exact=True).fill("8")
    prompt = page.get_by_label("Prompt", exact=True)
    prompt.press_sequentially("Hello")
    prompt.press("Control+Enter")
    expect(page.locator(".reply [role=status]")).to_have_text([re.compile(r"\d+ token")] * 2)
    chat = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 8}
    replies = [
        served.http.post("/v1/chat/completions", json=chat | {"model": each})
        for each in (served.model, served.path)
    ]
    texts = [each.json()["choices"][0]["message"]["content"] for each in replies]
    assert page.locator(".reply .text").all_text_contents() == texts
    assert texts[0] != texts[1]

    page.get_by_role("link", name="<i>mine").click()
    expect(page.locator(".chart:has(canvas) h3")).to_have_text(
        ["Loss", "Gradient norm", "Throughput"]
    )
