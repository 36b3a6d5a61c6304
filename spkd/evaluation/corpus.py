"""Finds the audio files in a directory tree, and groups them by speaker."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from spkd.audio.files import open_audio
from spkd.errors import SpkdError
from spkd.results import validate_name

AUDIO_SUFFIXES = frozenset({
    ".3gp", ".aac", ".aif", ".aiff", ".alaw", ".amr", ".au", ".caf", ".flac", ".m4a", ".mka", ".mov", ".mp3",
    ".mp4", ".oga", ".ogg", ".opus", ".sln", ".sph", ".ulaw", ".wav", ".webm", ".wma",
})  # fmt: skip
"""These always count as audio, so that a damaged file is an error. Any other file counts if it decodes."""


class Clip(NamedTuple):
    speaker: str
    path: Path


def find_audio_files(directory: Path) -> list[Path]:
    """Sorted, at any depth, without hidden files."""
    paths = _iter_files(directory, ancestors=())
    return sorted(path for path in paths if path.suffix.lower() in AUDIO_SUFFIXES or _is_decodable(path))


def group_by_speaker(directory: Path) -> dict[str, list[Path]]:
    """Reads DIRECTORY/SPEAKER.* and DIRECTORY/SPEAKER/*. Names with equal `fold_name` are one speaker."""
    first_spellings: dict[str, str] = {}
    paths_by_speaker: dict[str, list[Path]] = {}
    for path in find_audio_files(directory):
        name = path.stem if path.parent == directory else path.relative_to(directory).parts[0]
        speaker = first_spellings.setdefault(fold_name(name), validate_name(name, "speaker"))
        paths_by_speaker.setdefault(speaker, []).append(path)
    if not paths_by_speaker:
        raise SpkdError(f"directory {directory} has no audio files; expected SPEAKER.wav or SPEAKER/CLIP.wav")
    return paths_by_speaker


def find_clips(directory: Path) -> list[Clip]:
    return [Clip(speaker, path) for speaker, paths in group_by_speaker(directory).items() for path in paths]


def fold_name(name: str) -> str:
    """Removes differences of case and Unicode form, which file systems do not all preserve."""
    return unicodedata.normalize("NFD", name).casefold()


def _iter_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Follows symbolic links, except those that lead back to one of `ancestors`, the resolved parents."""
    resolved_directory = directory.resolve()
    if any(ancestor.is_relative_to(resolved_directory) for ancestor in ancestors):
        return
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _iter_files(path, (*ancestors, resolved_directory))
        elif path.is_file() or not path.exists():  # a dangling link to audio must not be omitted silently
            yield path


def _is_decodable(path: Path) -> bool:
    try:
        with open_audio(path):
            return True
    except SpkdError, OSError:
        return False
