"""Sockeye's command `sockeye-train`."""

from sockeye.train import main

if __name__ == "__main__":
    main()
