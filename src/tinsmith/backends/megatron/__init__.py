"""Training on megatron-core, with tensor, pipeline and expert parallelism."""

import warnings

# It says so many times as it is imported, and we need neither.
warnings.filterwarnings(
    "ignore", ".*(Apex|Transformer Engine).* not installed", module=r"megatron\."
)
# It calls two collectives by names that newer versions of torch have replaced.
warnings.filterwarnings(
    "ignore", ".*(all_gather_into|reduce_scatter)_tensor` is deprecated", FutureWarning
)
