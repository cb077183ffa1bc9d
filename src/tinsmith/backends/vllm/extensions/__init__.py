"""Modules that run inside vLLM, which has this folder on its `PYTHONPATH`.

vLLM imports them by their bare names. It may have an environment of its own, so they import
nothing of Tinsmith's.
"""

import os

FOLDER = os.path.dirname(os.path.abspath(__file__))
MIDDLEWARE = "tinsmith_auth.RequireKey"
WORKER_EXTENSION = "tinsmith_lm_head.LmHeadLoRA"
