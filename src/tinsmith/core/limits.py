"""Bounds on a request. Each is set above real use, to turn an absurd value into a quick error."""

import numpy as np

FLOAT32_MAX = float(np.finfo(np.float32).max)

MAX_RANK = 1024
MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 1024
MAX_STOPS = 256
MAX_STOP_BYTES = 1024
MAX_IMAGE_PIXELS = 2**26
MAX_NAME_LENGTH = 200
MIN_TTL_SECONDS = 3600
MAX_TTL_SECONDS = 10 * 366 * 24 * 3600

# Cells of one input array, and of all in a request, with sparse ones made dense. A pass needs about 80 bytes for each.
MAX_ARRAY_ENTRIES = 2**24
MAX_REQUEST_ENTRIES = 2**26

MAX_REPLY_TOP_LOGPROBS = 2**26
