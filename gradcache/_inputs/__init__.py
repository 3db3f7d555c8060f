"""Micro-batches: how they are cut, read, kept for the replay and moved to the device."""
