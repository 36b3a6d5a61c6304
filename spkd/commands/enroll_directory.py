"""`spkd enroll --from`: enrolls a directory of speakers, in one process for each core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import click

from spkd.commands import escape_controls, output
from spkd.enrollment_rules import ExistingPolicy
from spkd.errors import SpkdError
from spkd.evaluation.corpus import find_audio_files
from spkd.library import Voices
from spkd.results import normalize_speaker_name
from spkd.storage.speaker_store import NOT_ENROLLED, DamagedSpeakerError, SpeakerStore
from spkd.utils.malloc import retain_freed_memory

QUEUED_SPEAKERS_PER_WORKER = 16
STORE_ERRORS = ("busy", "store")
"""These would recur for every speaker, so they end the run."""


class EnrollmentOptions(NamedTuple):
    existing: ExistingPolicy
    channel: int | None
    force: bool = False
    tags: Sequence[str] = ()


class _Outcome(NamedTuple):
    refusal: str | None
    warnings: list[str]


def enroll_directory(directory: Path, options: EnrollmentOptions) -> int:
    """Returns the exit status. Each speaker is one transaction, so another run resumes an interrupted one."""
    paths_by_name = _group_by_name(directory)
    with SpeakerStore() as store:
        names = [
            name for name in paths_by_name if options.existing != "refuse" or not _is_enrolled(store, name)
        ]
    worker_count = os.process_cpu_count() or 1
    executor = ProcessPoolExecutor(worker_count, initializer=_initialize_worker)
    outcomes: dict[str, _Outcome] = {}
    try:
        pending_outcomes = executor.map(
            partial(_enroll_speaker, options),
            names,
            map(paths_by_name.get, names),
            buffersize=QUEUED_SPEAKERS_PER_WORKER * worker_count,
        )
        for name in output.report_progress(names, "Enrolling"):
            outcomes[name] = next(pending_outcomes)
    finally:
        executor.terminate_workers()
        _print_problems(outcomes)
    refused_count = sum(outcome.refusal is not None for outcome in outcomes.values())
    click.echo(
        f"Enrolled {len(names) - refused_count}, refused {refused_count}, "
        f"skipped {len(paths_by_name) - len(names)} already enrolled."
    )
    return 1 if refused_count else 0


def _group_by_name(directory: Path) -> dict[str, list[Path]]:
    """Unlike a corpus, this keeps names that differ in case apart, and invalid ones for their refusal."""
    paths_by_name: dict[str, list[Path]] = {
        normalize_speaker_name(path.name): []
        for path in directory.iterdir()
        if path.is_dir() and not path.name.startswith(".")
    }
    for path in find_audio_files(directory):
        name = path.stem if path.parent == directory else path.relative_to(directory).parts[0]
        paths_by_name.setdefault(normalize_speaker_name(name), []).append(path)
    if not any(paths_by_name.values()):
        raise SpkdError(f"--from {directory} has no audio files; expected NAME.wav or NAME/RECORDING.wav")
    return dict(sorted(paths_by_name.items()))


def _is_enrolled(store: SpeakerStore, name: str) -> bool:
    try:
        return store.get_revision(name) != NOT_ENROLLED
    except UnicodeEncodeError:  # a file name that is not UTF-8; its enrollment is refused with the reason
        return False


def _print_problems(outcomes: dict[str, _Outcome]) -> None:
    for name, outcome in outcomes.items():
        output.print_warnings(f"{name}: {warning}" for warning in outcome.warnings)
    for name, outcome in outcomes.items():
        if outcome.refusal is not None:
            click.echo(escape_controls(f"Refused {name}: {outcome.refusal}"))


def _initialize_worker() -> None:
    retain_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Otherwise the workers of a killed parent would wait on their queue forever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@cache
def _get_worker_voices() -> Voices:
    return Voices()


def _enroll_speaker(options: EnrollmentOptions, name: str, paths: list[Path]) -> _Outcome:
    if not paths:
        return _Outcome(refusal="the directory has no audio files", warnings=[])
    try:
        result = _get_worker_voices().enroll(
            name,
            *paths,
            existing=options.existing,
            channel=options.channel,
            force=options.force,
            tags=options.tags,
        )
    except SpkdError as error:
        if error.code in STORE_ERRORS and not isinstance(error, DamagedSpeakerError):
            raise
        return _Outcome(refusal=str(error), warnings=[])
    except OSError as error:
        return _Outcome(refusal=str(error), warnings=[])
    return _Outcome(refusal=None, warnings=result.warnings)
