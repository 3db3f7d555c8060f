"""Making micro-batches: by rows, by tokens, or as large as fit."""
