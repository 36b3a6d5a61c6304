"""`serve --workers N`: a parent that owns the sockets, and N processes that each run a core."""
