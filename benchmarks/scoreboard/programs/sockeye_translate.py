"""Sockeye's command `sockeye-translate`."""

from sockeye.translate import main

if __name__ == "__main__":
    main()
