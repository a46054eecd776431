"""From tables to a posterior."""
