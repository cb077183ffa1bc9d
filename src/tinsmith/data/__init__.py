"""Loads users' data sets as rows for RL and examples for supervised training.

A `DataSource` names the data. `readers` turns it into `Record`s, whose columns have no meaning yet.
`rl_rows` and `sft_examples` interpret those, with the help of `columns` and `conversations`.
"""
