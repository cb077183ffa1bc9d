"""The recording proxy: an OpenAI-compatible server through which outside harnesses are trained."""
