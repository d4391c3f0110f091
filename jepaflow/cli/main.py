"""The `jepaflow` command. Commands import what is heavy only once they run, so that help and errors come at once."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator

from cyclopts import App, CycloptsError, Parameter

from jepaflow.cli.result import BAD_INPUT, FAILED, FAILED_CHECKS, Result
from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.files import strict_json
from jepaflow.configs.support.text import printable
from jepaflow.configs.support.workspace import Workspace

COMMANDS = {
    "run": ("jepaflow.cli.run:run", "Train an encoder, verify it and register it."),
    "fit": ("jepaflow.cli.fit:fit", "Put new heads on a registered encoder, from new labels."),
    "runs": ("jepaflow.cli.runs:runs", "List recent runs."),
    "config": ("jepaflow.cli.run:config", "Check a config, and print it in full."),
    "embed": ("jepaflow.cli.inference:embed", "Embed images or recordings with a registered model."),
    "predict": ("jepaflow.cli.inference:predict", "Label images or recordings with a registered model."),
    "suggest": ("jepaflow.cli.suggest:suggest", "Choose which samples to label next."),
    "serve": ("jepaflow.cli.serve:serve", "Label uploaded files over HTTP, with a page to drop them on."),
    "export": ("jepaflow.cli.export:export", "Write a registered model as ONNX or safetensors."),
    "evaluate": ("jepaflow.cli.evaluate:evaluate", "Measure a registered model on some data."),
    "promote": ("jepaflow.cli.champion:promote", "Make a model version the champion."),
    "rollback": ("jepaflow.cli.champion:rollback", "Give the champion alias back to the version before."),
    "gc": ("jepaflow.cli.runs:gc", "Remove old runs that nothing needs."),
    "audit": ("jepaflow.cli.audit:audit", "Check what went into a run's weights."),
    "diagnose": ("jepaflow.cli.diagnose:diagnose", "Name what went wrong in a run, or in a watched loop."),
    "drill": ("jepaflow.cli.drill:drill", "Inject faults, and measure how often the diagnosis is right."),
    "check": ("jepaflow.cli.check:check", "Try optimizers on workloads for a step or so."),
    "sweep": ("jepaflow.cli.sweep:sweep", "Train over a grid or a search space, and compare."),
    "shards": ("jepaflow.cli.shards:app", "Split, verify, repair and join safetensors files."),
    "up": ("jepaflow.cli.up:up", "Serve the MLflow and Prefect UIs, and the files' schedules."),
    "site": ("jepaflow.cli.site:app", "Keep one site's data at home, for a remote coordinator."),
}

app = App(
    name="jepaflow",
    help="From unlabelled data to a verified, registered JEPA encoder. Add --json to any command for one JSON object.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for _place, (_name, (_target, _help)) in enumerate(COMMANDS.items()):
    app.command(_target, name=_name, help=_help, sort_key=_place)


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


def _shown(text: str) -> str:
    """Names of files and sites must not steer the terminal."""
    return "\n".join(map(printable, text.split("\n")))


def _failure(message: str, exit_code: int) -> Result:
    message = without_credentials(message)
    print(f"error: {_shown(message)}", file=sys.stderr)
    return Result({"error": message}, None, exit_code)


def _execute(arguments: list[str]) -> Result:
    try:
        os.environ.setdefault("MPLCONFIGDIR", str(Workspace.current().path / "matplotlib"))  # not the user's home
        return app(arguments, exit_on_error=False, print_error=False) or Result({}, None)
    except (InputError, CycloptsError) as error:
        return _failure(str(error), BAD_INPUT)
    except IntegrityError as error:
        return _failure(str(error), FAILED_CHECKS)
    except KeyboardInterrupt:
        return _failure("interrupted. Give the command again; `jepaflow run --resume last` goes on with a run.", FAILED)
    except OSError as error:
        return _failure(str(error), FAILED)
    except Exception as error:
        print(without_credentials(traceback.format_exc()), end="", file=sys.stderr)
        return _failure(f"{type(error).__name__}: {error}", FAILED)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    as_json = "--json" in sys.argv
    with _stdout_to_stderr() if as_json else contextlib.nullcontext():
        result = _execute([argument for argument in sys.argv[1:] if argument != "--json"])
        if isinstance(result.text, str):
            print(_shown(result.text))
        elif result.text is not None:
            from rich.console import Console

            # Off a terminal nothing is wrapped, so that paths and commands stay whole in a log.
            width = None if sys.stdout.isatty() else 10_000
            Console(markup=False, highlight=False, emoji=False, width=width).print(result.text)
    if as_json:
        print(strict_json(dict(result.data)))
    gc.freeze()  # or Python spends a second or two taking torch and MLflow apart
    sys.exit(result.exit_code)
