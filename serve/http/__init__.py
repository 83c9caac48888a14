"""OpenAI's HTTP API, as vLLM extends it."""
