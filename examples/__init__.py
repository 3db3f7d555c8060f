"""Runnable examples. A package, so that the tests can import them."""
