"""From a graph and a budget to a program: plain arithmetic, with no use of MXNet."""
