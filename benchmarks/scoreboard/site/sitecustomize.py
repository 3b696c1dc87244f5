"""Starts the probe when the script parses its arguments.

By then the script has imported MXNet, after setting whatever variables it wants MXNet to read, and has built nothing.
"""

import argparse
import json
import os
import sys

_settings = json.loads(os.environ["SCOREBOARD"])
_parse = argparse.ArgumentParser.parse_args


def _start_and_parse(*args, **kwargs):
    from benchmarks.scoreboard import probe

    argparse.ArgumentParser.parse_args = _parse
    probe.start(**_settings["probe"])
    return _parse(*args, **kwargs)


if sys.argv[0] == _settings["script"]:
    argparse.ArgumentParser.parse_args = _start_and_parse
