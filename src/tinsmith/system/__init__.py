"""Helpers for the operating system and for asyncio: processes, sockets, files and plug-ins.

The folder also has the attempt's clock and the hiding of secrets, which several layers above need.
"""
