"""Models: the decoder as wiring of ops, the families that configure it, and the sources of its weights."""
