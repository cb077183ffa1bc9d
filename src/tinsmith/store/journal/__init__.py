"""The files of the journal, from which a restarted server rebuilds its sessions and models."""
