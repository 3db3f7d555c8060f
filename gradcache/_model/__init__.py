"""Questions about a model, answered without changing it."""
