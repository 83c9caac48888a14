"""Where a model comes from: the hub, a folder's config.json, and its safetensors files."""
