"""Live BatchNorm when memory is short: whether the result stays exact, and what that takes."""
