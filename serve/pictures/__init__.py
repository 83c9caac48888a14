"""Pictures on the engine's side: where their tokens lie, and how their rows are made, kept and shared."""
