"""The oldest SDK that the server supports, run from its own environment."""

import json
import os
import subprocess

import peft
import pytest

from tests import reference, tiny
from tests.paths import ROOT
from tests.server.sdk import EXAMPLE_TOKENS, assert_same

PYTHON = ROOT / ".venv/sdk-0.25/bin/python"


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")
@pytest.mark.skipif(
    not PYTHON.exists() and os.environ.get("CI") != "true", reason="`make test` installs SDK 0.25.0"
)
def test_sdk_0_25_trains_samples_loads_into_a_live_model_lists_and_downloads(
    server, trainer, tmp_path
):
    external = trainer.save_weights_external("hidden").result().path
    line = [PYTHON, "-m", "tests.server.old_sdk_script", server.model, external, tmp_path]
    done = subprocess.run(
        line, cwd=ROOT, env=os.environ | server.environment, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()

    (config,) = tmp_path.glob("*/adapter_config.json")
    adapted = peft.PeftModel.from_pretrained(tiny.model(), config.parent)
    expected = json.loads((tmp_path / "logprobs.json").read_text())
    assert_same(
        reference.continuation_logprobs(adapted, EXAMPLE_TOKENS[:1], EXAMPLE_TOKENS[1:]), expected
    )
