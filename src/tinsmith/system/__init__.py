"""Helpers for the operating system and for asyncio: processes, sockets, files and plug-ins."""
