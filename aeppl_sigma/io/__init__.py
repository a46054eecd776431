"""Reading networks and evidence from files."""
