"""What would give a wrong gradient, and is refused."""
