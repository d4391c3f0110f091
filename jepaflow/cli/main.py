"""The `jepaflow` command. Commands import what is heavy only once they run, so that help and errors come at once."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator

from cyclopts import App, CycloptsError, Parameter

from jepaflow.cli.result import BAD_INPUT, FAILED, FAILED_CHECKS, Result
from jepaflow.configs.errors import InputError, IntegrityError
from jepaflow.configs.files import strict_json

COMMANDS = {
    "shards": "jepaflow.cli.shards:app",
}

app = App(
    name="jepaflow",
    help="From unlabelled data to a verified, registered JEPA encoder. Add --json to any command for one JSON object.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
for _name, _target in COMMANDS.items():
    app.command(_target, name=_name)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the level of file descriptors, so that libraries and child processes cannot write into the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _failure(message: str, exit_code: int) -> Result:
    print(f"error: {message}", file=sys.stderr)
    return Result({"error": message}, None, exit_code)


def _execute(arguments: list[str]) -> Result:
    try:
        return app(arguments, exit_on_error=False, print_error=False) or Result({}, None)
    except (InputError, CycloptsError) as error:
        return _failure(str(error), BAD_INPUT)
    except IntegrityError as error:
        return _failure(str(error), FAILED_CHECKS)
    except KeyboardInterrupt:
        return _failure("interrupted", FAILED)
    except OSError as error:
        return _failure(str(error), FAILED)
    except Exception as error:
        traceback.print_exc()
        return _failure(f"{type(error).__name__}: {error}", FAILED)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    as_json = "--json" in sys.argv
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        result = _execute([argument for argument in sys.argv[1:] if argument != "--json"])
        if isinstance(result.text, str):
            print(result.text)
        elif result.text is not None:
            from rich.console import Console

            Console(markup=False, highlight=False, emoji=False).print(result.text)
    if as_json:
        print(strict_json(dict(result.data)))
    sys.exit(result.exit_code)
