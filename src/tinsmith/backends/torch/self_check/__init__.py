"""Start-up checks, which compare each faster path with the plain code that it replaces."""
