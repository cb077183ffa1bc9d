"""`tinsmith dashboard` in a browser."""

import json
import math
import os
import re
import shutil

import numpy as np
import pytest

import tinsmith
from tests import needs
from tests.dashboard.run_folders import HEALTHY, RELEASED, dashboard, open_run_folder
from tests.trainer import user_code
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.rollout.trajectory import Failure, Group, Trajectory, Turn
from tinsmith.trainer.algorithms.objective import LossInputs
from tinsmith.trainer.tracking.trajectory_log import trajectory_records

needs.modules("playwright")
from playwright.sync_api import expect  # noqa: E402

MARKUP = '<img src=x onerror="document.title=1"><b>é'


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def url(root):
    with dashboard(root) as url:
        yield url


@pytest.fixture(autouse=True)
def _remove_earlier_runs(root):
    for each in root.iterdir():
        shutil.rmtree(each)


def chart(page, title):
    return page.get_by_role("region", name=title, exact=True)


def test_a_real_runs_curves_warnings_and_tokens(page, url, root, model_folder, caplog):
    def reward(reply, row):
        if int(row.answer) % 2:
            raise ValueError("no \x1b[2J grade")
        return user_code.letters(reply, row)

    config = {
        "model": str(model_folder),
        "device": "cpu",
        "run_dir": root / "real",
        "steps": 3,
        "batch_size": 2,
    }
    config |= {
        "data": {"train": user_code.ROWS, "shuffle": False},
        "environment": {"reward": reward},
    }
    run = tinsmith.train(
        config, rollout={"n_samples_per_prompt": 4, "max_tokens": 6}, progress=False
    )
    assert r"no \x1b[2J grade" in caplog.text
    assert "\x1b[2J" not in caplog.text

    page.goto(url)
    titles = [
        "Reward",
        "Loss",
        "Entropy",
        "Gradient norm",
        "Length",
        "Sampler–trainer gap",  # noqa: RUF001
        "Time by phase",
    ]
    expect(page.locator(".chart:has(canvas) h3")).to_have_text(titles)
    chart(page, "Entropy").get_by_role("group").press("Home")
    # The reward's chart follows the cursor of the entropy's.
    for title, name in (("Entropy", "entropy"), ("Reward", "reward/mean")):
        expect(chart(page, title).locator(".at")).to_have_text("step 1")
        assert float(chart(page, title).locator("b").inner_text()) == pytest.approx(
            run.metrics[0][name], rel=6e-3
        )
    expect(page.locator(".warning b")).to_have_text(
        ["Most samples are cut off", re.compile("keeps raising")]
    )
    for warning in page.locator(".warning").all():
        advice = warning.locator("p").inner_text().removesuffix(" See step 3")
        assert (
            f"{warning.locator('b').inner_text()}, in 3 of steps 1 to 3. {advice}"
            in caplog.messages
        )

    chart(page, "Reward").locator(".u-over").click()  # in the middle
    expect(page.get_by_label("Step", exact=True)).to_have_value("2")
    page.go_back()
    page.get_by_role("link", name="See step 3").first.click()
    lines = map(
        json.loads, (root / "real/trajectories/step-000003.jsonl").read_bytes().splitlines()
    )
    lines = sorted(
        (line for line in lines if "failure" not in line), key=lambda line: -line["reward"]
    )
    expect(page.locator(".attempt")).to_have_count(4)
    for line, attempt in zip(lines, page.locator(".attempt").all(), strict=True):
        advantage = line["reward"] - np.mean([each["reward"] for each in lines])
        (turn,) = line["turns"]
        assert "".join(turn["pieces"]).startswith(line["messages"][-1]["content"])
        kinds = set(
            attempt.locator(".token").evaluate_all("all => all.map(each => each.classList[1])")
        )
        direction = "up" if advantage > 0 else "down"
        assert kinds == {"untrained" if abs(advantage) < 1e-9 else direction}
    assert max(line["advantage"] or 0 for line in lines) > 0
    page.keyboard.press("j")
    expect(page.locator(".attempt")).to_contain_text(["ValueError: no"] * 4)
    page.keyboard.press("[")
    expect(page.get_by_label("Step", exact=True)).to_have_value("2")


def test_runs_are_overlaid_and_followed_live(page, url, root):
    page.goto(url)
    expect(page.get_by_text("No runs yet")).to_be_visible()
    # The page is polling, so the run must not appear before it is whole. Hidden folders are
    # skipped.
    shutil.copytree(RELEASED, root / ".old").rename(root / "old")
    with open_run_folder(root / "new") as folder:
        folder.log("metrics", {"step": 1, "reward/mean": 0.25, **HEALTHY})
        expect(chart(page, "Reward").locator(".name")).to_have_text(["new", "old", "held out"])
        folder.log("metrics", {"step": 2, "reward/mean": 0.75, MARKUP: 1, **HEALTHY})
    with (root / "old" / "metrics.jsonl").open("a") as file:
        file.write("oops\n")
    expect(chart(page, "Reward").locator("b").first).to_have_text("0.75")
    expect(page.locator(".problem")).to_contain_text("metrics.jsonl: one line is left out")
    page.get_by_text("more metrics").click()
    expect(chart(page, MARKUP).locator("h3")).to_have_text(MARKUP)
    page.get_by_text("Settings that differ").click()
    expect(page.get_by_role("row", name="steps 100 2")).to_be_visible()

    page.get_by_role("checkbox", name="new").press("Space")
    page.get_by_role("button", name="Dark theme").press("Enter")
    page.reload()
    expect(chart(page, "Reward").locator(".name")).to_have_text(["old", "held out"])
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 23)")
    shutil.rmtree(root / "new")
    page.get_by_role("link", name="Trajectories", exact=True).click()
    expect(page.locator(".attempt .sampled")).to_have_count(4)
    expect(page.get_by_text("saved without the probabilities")).to_be_visible()


def test_runs_share_a_warning_which_stays_folded_while_they_go_on(page, url, root):
    truncating = HEALTHY | {"truncated": 1}
    with open_run_folder(root / "one") as one, open_run_folder(root / "two") as two:
        for step in (1, 2, 3):
            one.log("metrics", {"step": step, **truncating}, [{"row": 0}])
            two.log("metrics", {"step": step, **truncating}, [{"row": 0}])
        page.goto(url)
        expect(page.locator(".warning a")).to_have_text(["See step 3 of one", "See step 3 of two"])
        expect(page.locator(".warning")).to_have_count(1)
        page.get_by_text("Most samples are cut off").click()
        two.log("metrics", {"step": 4, **truncating})
    expect(page.locator(".case")).to_have_text(["one, 3 of steps 1 to 3", "two, 4 of steps 1 to 4"])
    expect(page.locator(".warning p")).to_be_hidden()

    page.get_by_role("checkbox", name="two").uncheck()
    page.get_by_role("link", name="Trajectories", exact=True).click()
    expect(page.get_by_role("combobox", name="Run").locator(":checked")).to_have_text("one")


def test_a_drag_zooms_and_an_unsteady_click_opens_a_step(page, url, root):
    shutil.copytree(RELEASED, root / "old")
    page.goto(url)
    plot = chart(page, "Reward").locator(".u-over")

    def slide(pixels):
        plot.hover()
        box = plot.bounding_box()
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"] + box["height"] / 2, steps=2)
        page.mouse.up()

    slide(100)
    page.get_by_role("button", name="Show all steps").click()
    slide(3)
    expect(page.get_by_label("Step", exact=True)).to_have_value("1")


def test_one_of_many_runs_is_found_and_a_question_followed_across_steps_and_runs(page, url, root):
    for name in "abcdefghi":
        with open_run_folder(root / f"run-{name}") as folder:
            for step in (1, 2, 3):
                asked = [[{"role": "user", "content": f"{name} {step} {row}"}] for row in (0, 1)]
                folder.log(
                    "eval", {"step": step}, [{"row": row, "messages": asked[row]} for row in (0, 1)]
                )
        os.utime(folder.path / "metrics.jsonl", (0, ord(name)))  # so that the last is the newest
    page.goto(url)
    page.get_by_label("Filter runs").fill("N-C")
    expect(page.locator(".runs b")).to_have_text(["run-c"])

    page.get_by_role("link", name="Trajectories", exact=True).click()
    prompt = page.get_by_role("region", name="Prompt", exact=True).locator(".text")
    for key, shown in (("j", "i 3 0"), ("[", "i 3 1")):
        expect(prompt).to_have_text(shown)
        page.keyboard.press(key)
    expect(prompt).to_have_text("i 2 1")
    page.get_by_role("combobox", name="Run").select_option(label="run-a")
    expect(prompt).to_have_text("a 2 1")


def test_a_view_that_is_being_left_does_not_undo_the_navigation(page, url, root):
    shutil.copytree(RELEASED, root / "old")
    page.goto(f"{url}#trajectories")
    expect(page.locator(".attempt")).to_have_count(2)
    # In one task, so that the old view opens a group before the browser announces the new URL.
    page.evaluate(
        "() => { location.hash = 'runs'; document.querySelector('.groups button').click(); }"
    )
    assert page.evaluate("location.hash") == "#runs"
    expect(page).to_have_title("Runs · Tinsmith")


def test_a_view_that_opens_while_the_server_is_down_fills_when_it_is_back(page, url, root):
    shutil.copytree(RELEASED, root / "old")
    page.goto(url)
    expect(chart(page, "Reward")).to_be_visible()
    page.route("**/data/**", lambda route: route.abort())
    page.get_by_role("link", name="Trajectories", exact=True).click()
    expect(page.get_by_role("alert")).to_have_text("The server does not answer.")
    page.unroute("**/data/**")
    expect(page.locator(".attempt")).to_have_count(2)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_axis_tells_close_values_apart_and_gives_zeros_a_small_scale(page, url, root):
    with open_run_folder(root / "flat") as folder:
        for step, entropy in enumerate((5.461, 5.464), 1):
            folder.log("metrics", {"step": step, "entropy": entropy, "grad_norm": 0})
    page.add_init_script(
        "window.written = []; CanvasRenderingContext2D.prototype.fillText = (text) => "
        "written.push(text)"
    )
    page.goto(url)
    expect(chart(page, "Entropy").locator("canvas")).to_be_visible()
    expect(chart(page, "Gradient norm").locator("canvas")).to_be_visible()
    # A canvas is visible before its axes are sampled.
    page.wait_for_function(
        "() => written.includes('0') && written.some((text) => /^5\\./.test(text))"
    )
    written = set(page.evaluate("written"))
    assert {"5.462", "5.463"} & written
    assert max(map(float, filter(None, written))) < 6


def test_turns_and_tool_calls_are_laid_out_and_stay_text(page, url, root, model_folder):
    tokenizer = load_tokenizer(str(model_folder), None)
    valid_call = json.dumps({"name": "look", "arguments": {"for": MARKUP}})
    call = f"<tool_call>{valid_call}</tool_call><tool_call>{{"
    texts = {"user": MARKUP, "assistant": call, "tool": MARKUP}
    messages = [
        *({"role": role, "content": text} for role, text in texts.items()),
        {"role": "assistant", "content": MARKUP},
    ]
    sampled = [np.array(tokenizer.encode(text)) for text in (call, MARKUP)]
    episode = Trajectory(
        [Turn(np.zeros(1), each, np.full(len(each), math.log(0.5)), "stop", 1) for each in sampled],
        messages,
    )
    loss_inputs = LossInputs(
        np.ones(len(episode)), np.arange(len(episode)) != len(sampled[0]), None, None
    )
    group = Group(tinsmith.Row(messages[:1], {"answer": MARKUP}), [episode], [Failure(MARKUP)])
    with open_run_folder(root / "agent") as folder:
        folder.log(
            "metrics",
            {"step": 1},
            trajectory_records(group, tokenizer, {episode: loss_inputs}, row=0),
        )

    policy = page.goto(f"{url}/#trajectories").headers["content-security-policy"]
    attempt = page.get_by_role("article", name="Attempt 1", exact=True)
    expect(attempt.locator(".text")).to_have_text([call, MARKUP, MARKUP])
    expect(attempt.locator(".call")).to_have_text(f"calls lookfor{MARKUP}")
    expect(attempt.locator(".problem")).to_contain_text("Broken tool call invalid JSON")
    last = attempt.locator(".sampled").last
    last.press("Home")
    expect(page.locator(".tip")).to_have_text('"<" 50% log p -0.693 not trained')
    last.press("End")
    expect(page.locator(".tip")).to_have_text('"é" 25% log p -1.39 trained')  # of two tokens
    assert page.locator("main img").count() == 0
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_a_failed_attempt_that_was_trained_shows_its_reward_its_reply_and_its_cause(
    page, url, root, model_folder
):
    tokenizer = load_tokenizer(str(model_folder), None)
    messages = [{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": "four"}]
    tokens = np.array(tokenizer.encode("four"))
    failure = Failure("ValueError: no number", left_out=False)
    episode = Trajectory(
        [Turn(np.zeros(1), tokens, np.zeros(len(tokens)), "stop", -1)], messages, failure=failure
    )
    group = Group(tinsmith.Row(messages[:1]), [episode], [failure])
    with open_run_folder(root / "failed") as folder:
        folder.log("metrics", {"step": 1}, trajectory_records(group, tokenizer, {}, row=0))

    page.goto(f"{url}/#trajectories")
    attempt = page.get_by_role("article", name="Attempt 1", exact=True)
    expect(attempt.locator(".reward")).to_have_text("-1")
    expect(attempt.locator(".problem")).to_have_text("ValueError: no number")
    expect(attempt.locator(".text")).to_have_text("four")
    expect(page.get_by_text("With failures")).to_be_visible()
