"""What fitting costs on the simulated card with its clock, against plain Gluon on a card that is large enough."""
