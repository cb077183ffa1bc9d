import numpy as np
import pytest

from tests import tiny
from tinsmith.packing.prefix_tree import plan_packs


@pytest.mark.parametrize("seed", range(30))
def test_each_token_sees_exactly_its_own_prefix(seed):
    rng = np.random.default_rng(seed)
    sequences = tiny.forest(rng, 20, longest=rng.choice([4, 40, 150]))
    packs = list(plan_packs(sequences, budget=rng.choice([1, 50, 300, 10_000])))

    assert sorted(member for pack in packs for member in pack.members) == list(range(20))
    for pack in packs:
        sight = [pack.keys(block)[row] for block in pack.blocks for row in pack.visible(block)]
        assert len(sight) == len(pack.tokens)
        for member, path in zip(pack.members, pack.paths, strict=True):
            assert pack.tokens[path].tolist() == sequences[member].tolist()
            assert pack.positions[path].tolist() == list(range(len(path)))
            assert all(
                sight[node].tolist() == path[: depth + 1].tolist()
                for depth, node in enumerate(path)
            )
        for block in pack.blocks:
            causal = np.tri(
                block.stop - block.start, len(pack.keys(block)), len(block.context), dtype=bool
            )
            assert not block.is_chain or (pack.visible(block) == causal).all()


@pytest.mark.parametrize("seed", range(10))
def test_a_pack_holds_each_distinct_prefix_once(seed):
    sequences = tiny.forest(np.random.default_rng(seed), 20)
    (pack,) = plan_packs(sequences, budget=10_000)
    assert len(pack.tokens) == len(
        {tuple(each[: end + 1]) for each in sequences for end in range(len(each))}
    )


def test_packs_keep_to_the_budget_and_cut_between_groups():
    rng = np.random.default_rng(0)
    prompts = [np.r_[index, tiny.tokens(rng, 99)] for index in range(6)]
    sequences = [
        np.r_[prompt, reply, tiny.tokens(rng, 19)] for reply in range(5) for prompt in prompts
    ]
    assert [len(pack.tokens) for pack in plan_packs(sequences, budget=560)] == [400, 400, 400]


def test_attention_cost_grows_with_the_number_of_sequences_and_not_its_square():
    def cost(replies):
        rng = np.random.default_rng(0)
        prompt = tiny.tokens(rng, 100)
        (pack,) = plan_packs(
            [np.r_[prompt, tiny.tokens(rng, 20)] for _ in range(replies)], budget=10**6
        )
        return sum(pack.visible(block).size for block in pack.blocks)

    assert cost(1000) < 11 * cost(100)


@pytest.mark.parametrize("seed", range(10))
def test_packs_stretch_so_that_few_tokens_are_computed_twice_but_never_past_their_limit(seed):
    rng = np.random.default_rng(seed)
    history = tiny.tokens(rng, 3000)
    turns = [np.r_[history[:end], tiny.tokens(rng, 60)] for end in range(100, 3000, 100)]
    sequences = [*turns, *tiny.forest(rng, 30, longest=300)]
    distinct, cut, stretched, limited = (
        [len(pack.tokens) for pack in plan_packs(sequences, budget, stretch=stretch)]
        for budget, stretch in [(10**6, 0), (200, 0), (200, 10**6), (200, 3500)]
    )
    assert sum(stretched) <= 1.1 * sum(distinct) < sum(limited) < sum(cut)
    assert max(limited) <= 3500
