"""megatron-core still uses the private names that `internals.py` replaces."""

import importlib.util
from pathlib import Path

import pytest

from tests import needs


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("tensor_parallel/random.py", "def fork("),
        ("pipeline_parallel/schedules.py", 'torch.zeros([], dtype=torch.int, device="cuda")'),
        ("transformer/moe/token_dispatcher.py", "self.cuda_dtoh_stream"),
        ("transformer/moe/token_dispatcher.py", "self._maybe_dtoh_and_synchronize("),
        ("transformer/moe/token_dispatcher.py", "self.probs = probs"),
        ("transformer/moe/moe_utils.py", "te_general_gemm is not None"),
    ],
)
def test_megatron_has_the_code_that_is_patched(file, code):
    """This reads the source, since a patch to a name that has gone would raise no error."""
    needs.modules("megatron")
    (package,) = importlib.util.find_spec("megatron").submodule_search_locations
    assert code in Path(package, "core", file).read_text()
