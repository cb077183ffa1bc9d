"""Training on megatron-core, with tensor, pipeline and expert parallelism."""

import warnings

# It says so many times as it is imported, and we need neither.
warnings.filterwarnings("ignore", ".*(Apex|Transformer Engine).* not installed", module=r"megatron\.")
