"""The outputs of the first pass: stored, joined, checked and given their gradient."""
