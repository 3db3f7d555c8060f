"""How the ranks of a distributed job talk to each other, whichever wrapper the model has."""
