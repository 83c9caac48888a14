"""GGUF files: their container, their block types, and their metadata as a config and a tokenizer."""
