"""The `search` environment, and the retriever that it shares with the `search` tool."""
