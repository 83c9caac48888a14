"""Performance models: what an op costs, what a device can do at best, and the mock that predicts from both."""
