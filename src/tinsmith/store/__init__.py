"""Everything that outlives the process: the database, checkpoints, the journal and run folders."""
