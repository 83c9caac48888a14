"""Per-op profiles: recording real steps, dumping them, and saying where the time went."""
