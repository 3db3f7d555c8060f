"""Checks that refuse, or warn of, what would make the gradient wrong."""
