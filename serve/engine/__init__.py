"""The engine: loading a model, checking requests, the step, and the thread that runs it."""
