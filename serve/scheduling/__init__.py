"""Sequences, KV pages, capacity and the scheduler: bookkeeping with no device and no text."""
