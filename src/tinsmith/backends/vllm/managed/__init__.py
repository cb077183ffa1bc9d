"""Managed vLLM servers: those that Tinsmith starts on Ray and keeps running.

`servers.py` starts them all. Each has a `supervisor.py` thread in this process, and a Ray actor
that holds its `server_process.py`.
"""
