"""`--backend megatron`: training on megatron-core, with tensor, pipeline and expert parallelism."""

import warnings

# Importing megatron-core warns many times that these are missing, but this backend needs neither.
warnings.filterwarnings(
    "ignore", ".*(Apex|Transformer Engine).* not installed", module=r"megatron\."
)
# megatron-core calls two collectives by names that newer versions of torch have deprecated.
warnings.filterwarnings(
    "ignore", ".*(all_gather_into|reduce_scatter)_tensor` is deprecated", FutureWarning
)
