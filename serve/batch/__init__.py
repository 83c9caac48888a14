"""Offline jobs in OpenAI's batch format: a JSONL file of requests in, and one of results out."""
