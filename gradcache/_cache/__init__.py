"""The outputs of the first pass: stored, joined, given their gradient and compared again."""
