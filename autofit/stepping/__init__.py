"""Takes a step from trace to plan to execution, and back after a failure."""
