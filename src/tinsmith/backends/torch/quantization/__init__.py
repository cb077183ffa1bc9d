"""Base models whose matrices are held in 4 bits, and models that are published quantised.

`plan.py` says from a config which parameters are held in 4 bits. `loading.py` reads a model one
tensor at a time, through `stored.py` if its files are quantised. A 4-bit parameter is a
`QuantizedWeight` (`weight.py`), which `modules.py` attaches to its `transformers` module.
"""
