"""Decides what to compute and where to keep it. Plain Python and numpy: tensors only carry out the plan."""
