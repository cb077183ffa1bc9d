"""Times Tinsmith beside `transformers` + PEFT. docs/performance.md has the method and the current figures."""
