"""Tool calls: how model families write them, how to force them, and how to read them out of a stream of text."""
