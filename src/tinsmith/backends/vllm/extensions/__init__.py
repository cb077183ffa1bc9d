"""Modules that run inside vLLM, which imports them by their bare names with this folder on its `PYTHONPATH`.

vLLM may have an environment of its own, so they import nothing of Tinsmith's.
"""

import os

FOLDER = os.path.dirname(os.path.abspath(__file__))
MIDDLEWARE = "tinsmith_auth.RequireKey"
WORKER_EXTENSION = "tinsmith_lm_head.LmHeadLoRA"
