"""The periodic log line about the sampler."""

import logging

from tests.backends.torch import torch_helpers
from tests.backends.torch.test_sampler import request
from tinsmith.engine.sampler_log import SamplerLog


def test_a_line_now_and_then_says_what_the_sampler_has_done_since_the_last(caplog):
    model = torch_helpers.base()
    now = 0
    sampler = torch_helpers.sampler(model)
    log = SamplerLog(torch_helpers.backend(model), sampler, clock=lambda: now)
    caplog.set_level(logging.INFO, "tinsmith.engine")
    for count in (4, 1):
        torch_helpers.sample_all(sampler, (None, request(count=count)))
        log.log_if_due()
        now += 31
        log.log_if_due()
    first, second = caplog.messages
    assert (
        "tokens/s, prefix cache hit rate 75%, 0 preemptions, KV cache 4,096 tokens, peak memory"
        in first
    )
    assert "hit rate 98%" in second
