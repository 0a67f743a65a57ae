#!/usr/bin/env python3
"""Maskfall's command line. Run it with no arguments for the list of commands."""

# Old interpreters must be able to read this file, or they could not be told what is wrong.
import platform
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        found = sys.executable + " is " + platform.python_version()
        sys.exit("Maskfall needs Python 3.11 or newer, but " + found + ".")
    if platform.system() != "Linux":
        sys.exit("Maskfall runs on Linux only. On Windows, use WSL 2; on macOS, a container.")

    from appliance.launcher.cli import main

    sys.exit(main(build_venv=True))
