"""Factor graphs and their nodes."""
