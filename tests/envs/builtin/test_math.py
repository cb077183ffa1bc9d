"""The `math` and `aime` environments, with their worker processes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.envs.helpers import environments, play_all, play_in, row, scores, worker_processes

CASES = [
    ("1/3", r"\boxed{\frac{1}{3}}", 1),
    ("1/3", r"\boxed{\frac{1}{4}}", 0),
    ("1/3", r"So the answer is $\dfrac13$ of it.", 1),
    ("42", "Final Answer: The final answer is $42$. I hope it is correct.", 1),
    ("25", "**Answer:** **025**", 1),
    ("0.5", r"\frac{1}{2}", 1),
    ("(x+1)^2", r"\boxed{x^2 + 2x + 1}", 1),
    ("(1,2]", r"\boxed{[1,2]}", 0),
    (r"Halve it to get $\boxed{2\sqrt{2}}$.", r"\boxed{\sqrt{8}}", 1),
    ("Add them.\n#### 1,000", "Answer: 1000 apples.", 1),
    (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1),
    (2.5e-05, r"\boxed{0.000025}", 1),
    ("2", r"\boxed{2}, or rather \boxed{3}", 0),
    ("2", "Answer: $2$ or $3$", 0),
    ("2", "First we take 2", 0),
    ("2", r"\boxed{\frac{}}", 0),
    ("2", "", 0),
    ("0.5", "The final answer is:\n$$\n\\frac{1}{2}\n$$", 1),
    ("5", "The answer is 5, since 2 + 3 = 5.", 1),
    ("5", "Answer: 5 million", 0),
    ("5", "Answer: 5 squared", 0),
    ("5", r"\boxed{5 \text{ million}}", 0),
    ("5", "Answer: 5 meters squared", 1),
    ("east", r"\boxed{seat}", 0),
    ("east", r"\boxed{\text{East}}", 1),
    ("ABC", r"\boxed{CAB}", 0),
    ("xy", r"\boxed{yx}", 1),
    ("0.0000001", r"\boxed{0.0000004}", 0),
    ("10^{-7}", r"\boxed{0.0}", 0),
    ("10^{-7}", r"\boxed{0.0000001}", 1),
    ("1/3", r"\boxed{0.333333}", 1),
    (r"\infty", r"\boxed{+\infty}", 1),
    (
        r"\begin{pmatrix} 0.5 \\ 2i \end{pmatrix}",
        r"\boxed{\begin{pmatrix} 1/2 \\ 2i \end{pmatrix}}",
        1,
    ),
]


def test_math_is_graded_by_value_and_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        rewards = pool.submit(scores, [case[:2] for case in CASES], env_class="math").result()
    assert [(*case[:2], reward) for case, reward in zip(CASES, rewards, strict=True)] == CASES
    assert not worker_processes()


def test_aime_agrees_with_skyrl_gym():
    replies = [
        "Answer: 540",
        "So:\nAnswer: $540$",
        r"Answer: \boxed{540}",
        "Answer: 54",
        "Answer: 1\nAnswer: 540",
        "Hm",
    ]
    games = [(row(None, reward_model={"ground_truth": "540"}), reply) for reply in replies]
    ours, theirs = (
        [each.rewards for each in play_all(games, env_class=name)]
        for name in ("aime", "skyrl_gym/aime")
    )
    assert ours == theirs == [[1], [1], [1], [-1], [1], [-1]]


def test_an_exploding_answer_times_out_and_is_not_scored():
    async def run():
        with environments(env_class="math", config={"math": {"timeout": 0.5}}) as envs:
            with pytest.raises(TimeoutError, match=r"more than 0\.5 s"):
                await play_in(envs, row(), r"\boxed{9^{9^{9^{9}}}}")
            assert not worker_processes()

    asyncio.run(run())
