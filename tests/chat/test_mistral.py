"""vLLM installs mistral_common, and transformers then prefers its tokenizer, which has no Jinja
template.
"""

import os
import subprocess
import sys

import transformers

from tests import needs
from tests.chat.vocabularies import byte_level
from tests.paths import ROOT

PACKAGES = ROOT / ".venv/mistral"
SCRIPT = """
import sys, transformers
from tinsmith.backends.common.tokenizer import load_tokenizer
print(type(transformers.AutoTokenizer.from_pretrained(sys.argv[1])).__name__)
print(load_tokenizer(sys.argv[1]).render_chat([{"role": "user", "content": "Hi"}]))
"""


def test_a_mistral_model_keeps_its_tokenizer_and_its_template_beside_mistral_common(tmp_path):
    if not PACKAGES.exists():
        needs.lacking("`make test` installs mistral_common")
    byte_level("[INST]{{ messages[0].content }}").save_pretrained(tmp_path)
    transformers.MistralConfig().save_pretrained(tmp_path)
    (tmp_path / "tekken.json").symlink_to(PACKAGES / "mistral_common/data/tekken_240911.json")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGES), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["MistralCommonBackend", "[INST]Hi"], done.stderr
