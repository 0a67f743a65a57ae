"""The command line. Until `.venv` is entered, nothing here may import a package."""

import argparse
import io
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from appliance.launcher.data import DataFolder, default_data_dir
from appliance.launcher.errors import LaunchError
from appliance.launcher.virtualenv import ROOT, enter_venv

USAGE = """\
usage: python manage.py COMMAND [ARGUMENTS]

  up      start everything on this machine; see `up --help`
  test    run the tests; further arguments go to pytest
  web     run the API and the console alone, against DATABASE_URL and REDIS_URL
  worker  run one worker, likewise
  beat    run the housekeeping, likewise
  help    list Django's commands, such as changepassword and shell

Without DATABASE_URL, a command uses the servers of the `up` that is running; name
that one's folder with --data-dir if it is not the default."""

NEED_NO_DATABASE = {"check", "diffsettings", "help", "makemigrations", "version", "--version"}


def main(*, build_venv: bool = False) -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return 0
    # Before the install, so that a mistyped option costs no wait.
    options = _up_parser().parse_args(arguments) if command == "up" else None
    try:
        if options:
            _interrupt_on_signals()
        if build_venv:
            enter_venv(dev=command == "test")
        _prepare_environment()
        if command == "test":
            _test(arguments)
        from django.core.exceptions import ImproperlyConfigured
        from django.core.management import CommandError

        os.environ["DJANGO_SETTINGS_MODULE"] = "appliance.settings"
        try:
            if options:
                _up(options)
            _django(command, arguments)
        except (CommandError, ImproperlyConfigured) as error:
            raise LaunchError(error) from error
    except LaunchError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0 if command == "up" else 130  # a signal is how `up` is meant to end
    return 0


def _up_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python manage.py up",
        description="Start Postgres, Redis, web, beat and a worker per GPU, or one on the CPU.",
        allow_abbrev=False,
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--port", type=_port, default=8000, help="default: %(default)s; 0 picks a free one"
    )
    parser.add_argument(
        "--data-dir",
        help="default: MASKFALL_DATA_DIR, or ~/.local/share/maskfall",
    )
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 65535, not {text!r}")
    return int(text)


def _interrupt_on_signals() -> None:
    # SIGINT too, since a shell starts background commands with it ignored. nohup is respected.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _prepare_environment() -> None:
    """Lets children import our packages, and find programs that pip installed, such as ninja."""
    for variable, first in (("PYTHONPATH", ROOT), ("PATH", Path(sys.executable).parent)):
        os.environ[variable] = os.pathsep.join(filter(None, [str(first), os.environ.get(variable)]))


def _data_folder(given: str | None) -> DataFolder:
    if given:
        os.environ["MASKFALL_DATA_DIR"] = given
    path = default_data_dir()
    os.environ["MASKFALL_DATA_DIR"] = str(path)
    return DataFolder(path)


def _up(options: argparse.Namespace) -> NoReturn:
    from appliance.launcher.up import up

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Into a pipe too, and a model's answer may hold what the terminal cannot encode.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    up(_data_folder(options.data_dir), options.host, options.port)


def _test(arguments: list[str]) -> NoReturn:
    if not Path.cwd().is_relative_to(ROOT):
        os.chdir(ROOT)
    os.environ.pop("DJANGO_SETTINGS_MODULE", None)  # another project's would be set up at once
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments])


def _django(command: str, arguments: list[str]) -> None:
    import django
    from django.core.management import execute_from_command_line, get_commands

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data-dir")
    options, arguments = parser.parse_known_args(arguments)
    data = _data_folder(options.data_dir)
    if not os.environ.get("DATABASE_URL"):
        if running := data.running():
            os.environ.update(running["environment"])
        elif command not in NEED_NO_DATABASE and not {"-h", "--help"} & set(arguments):
            django.setup()
            if command in get_commands():  # or else Django suggests what was meant
                raise LaunchError(
                    f"`{command}` needs the database, but nothing is running on {data.path}. "
                    "Start `python manage.py up` first, name its folder with --data-dir, "
                    "or set DATABASE_URL and REDIS_URL."
                )
    execute_from_command_line(["manage.py", command, *arguments])
