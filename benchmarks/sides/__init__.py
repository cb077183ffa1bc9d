"""The programs that are timed: Tinsmith (`served`, `direct`, `trainer`) and its peers (`plain`,
`skyrl`, `trl`).

`long_replies` is the peer of `benchmarks.gpu`.

A side is a class that is made from a `Setup`, in a process of its own. It has either `train` and
`sample`, or `grpo_step`. `close` returns its peak memory, and a side that compiles has
`compilations`, which counts them.
"""
