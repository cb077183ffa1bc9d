"""`tinsmith check`, which shows what a run would make of its config without loading weights."""
