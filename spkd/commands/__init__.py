"""The command line. Each command's module is imported only when it runs, which keeps start-up quick."""

import gc
import os
import sys
from importlib import import_module
from types import ModuleType
from typing import NoReturn

import click

from spkd import __version__
from spkd.errors import SpkdError
from spkd.utils.malloc import retain_freed_memory

# name: (module, summary)
COMMANDS = {
    "demo": ("demo", "Watch a daemon accept one voice and reject another."),
    "enroll": ("enroll", "Enroll a speaker from files or a microphone."),
    "speakers": ("speakers", "List who is enrolled."),
    "forget": ("speakers", "Erase a speaker's audio and voiceprint."),
    "rename": ("speakers", "Give a speaker another name."),
    "tag": ("speakers", "Add or remove a speaker's tags."),
    "history": ("history", "List past verdicts and enrollments."),
    "verify": ("verify", "Say whether a file holds the claimed speaker."),
    "identify": ("verify", "Say who speaks in a file."),
    "compare": ("verify", "Say whether two recordings are of one speaker."),
    "serve": ("serve", "Run the daemon."),
    "send": ("send", "Stream a file or a pipe to the daemon."),
    "watch": ("watch", "Show the daemon's streams, live."),
    "status": ("status", "Show the daemon's health and each stream's verdict."),
    "devices": ("devices", "List the microphones."),
    "bridge": ("bridge", "Connect the daemon to a browser, MQTT, Wyoming or telephony."),
    "export": ("transfer", "Write speakers to a file."),
    "import": ("transfer", "Read speakers from an exported file."),
    "keygen": ("keygen", "Generate a key pair for TCP."),
    "eval": ("evaluate", "Measure error rates on a trial set."),
    "calibrate": ("calibrate", "Fit the thresholds to your own audio."),
    "train": ("train", "Train a background model on your own audio."),
}


def _import_without_collection(name: str) -> ModuleType:
    """Imports create many objects and almost no garbage, so collecting among them only costs time."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = _import_without_collection(f"{__name__}.{COMMANDS[cmd_name][0]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__)
def spkd() -> None:
    """Know who is talking now. Start with `spkd demo`."""


def main() -> NoReturn:
    # Batches are small: more BLAS threads only busy-wait. This must precede numpy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    retain_freed_memory()
    try:
        sys.exit(spkd.main(prog_name="spkd", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        sys.exit(0)
    except click.UsageError as error:
        _exit_with_error(
            f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'spkd'} --help`."
        )
    except click.Abort:
        sys.exit(130)
    except SpkdError as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(
            f"{error.filename}: {error.strerror}; check the path" if error.filename else str(error)
        )
    except Exception as error:
        # Python's own exit status, 1, would read as "reject".
        if os.environ.get("SPKD_DEBUG"):
            raise
        _exit_with_error(f"unexpected {error!r}; set SPKD_DEBUG=1 for a traceback, and please report it")


def escape_controls(text: str) -> str:
    """File names may hold newlines and terminal escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _exit_with_error(message: str) -> NoReturn:
    click.echo(f"spkd: {escape_controls(message)}", err=True)
    sys.exit(2)
