"""OpenAI's wire format, which the server and the recording proxy both speak."""
