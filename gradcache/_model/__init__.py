"""What can be learnt about a model from its objects and its graphs, without changing it."""
