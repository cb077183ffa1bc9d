"""The training methods that the loop runs: reinforcement learning and supervised fine-tuning."""
