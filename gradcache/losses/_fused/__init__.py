"""The fast path of the built-in losses. Start at `formulas`."""
