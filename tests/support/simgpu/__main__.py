"""`python -m tests.support.simgpu [COMMAND...]` sets up the simulated card, and runs the command on it."""

import os
import sys

from . import environment

variables = {**os.environ, **environment()}
if command := sys.argv[1:]:
    os.execvpe(command[0], command, variables)
