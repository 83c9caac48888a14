"""Model configs, checkpoint reading, and the architectures as wiring of ops."""
