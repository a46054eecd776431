"""Variables, messages and links."""
