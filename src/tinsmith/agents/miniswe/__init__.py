"""The `miniswe` agent, in which the mini-swe-agent package fixes a repository."""
