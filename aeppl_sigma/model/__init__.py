"""From an Aesara model to tables."""
