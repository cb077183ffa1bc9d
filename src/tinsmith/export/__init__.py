"""`tinsmith export`: turns a checkpoint into a folder that PEFT or `transformers` loads."""
