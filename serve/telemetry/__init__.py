"""Timing, metrics and profiles. They listen to steps, and call nothing in the engine."""
