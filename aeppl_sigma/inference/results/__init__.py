"""What an engine returns: a `Result`, with its marginals, its draws and its plan."""
