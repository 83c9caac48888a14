"""Names to engines: one worker pool, one memory budget, loading and unloading."""
