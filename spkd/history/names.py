"""Finds, renames and erases the speakers that a history record names."""

from collections.abc import Mapping

from msgspec.structs import replace

from spkd.results import Candidate, HistoryRecord

type NameChanges = Mapping[str, str | None]
"""The new name for each old one, or None for a forgotten speaker."""


def find_subjects(record: HistoryRecord) -> set[str]:
    """The speakers whom the record is about, or whose voice it may hold."""
    names = {record.speaker, record.corrected, *(turn.speaker for turn in record.turns)}
    names.update(alert.speaker for alert in record.alerts)
    if record.best_match and record.decision != "reject":
        names.add(record.best_match.speaker)
    return {name for name in names if name is not None}


def find_names(record: HistoryRecord) -> set[str]:
    candidates = (record.best_match, record.runner_up)
    return find_subjects(record) | {candidate.speaker for candidate in candidates if candidate}


def apply_name_changes(record: HistoryRecord, changes: NameChanges) -> HistoryRecord | None:
    """Returns None if a subject is forgotten. Any other forgotten speaker is only removed."""

    def change_name(name: str | None) -> str | None:
        return name and changes.get(name, name)

    def change_candidate(candidate: Candidate | None) -> Candidate | None:
        name = change_name(candidate.speaker) if candidate else None
        return replace(candidate, speaker=name) if candidate and name else None

    if not all(map(change_name, find_subjects(record))):
        return None
    return replace(
        record,
        speaker=change_name(record.speaker),
        corrected=change_name(record.corrected),
        best_match=change_candidate(record.best_match),
        runner_up=change_candidate(record.runner_up),
        alerts=[replace(alert, speaker=change_name(alert.speaker)) for alert in record.alerts],
        turns=[
            replace(turn, speaker=change_name(turn.speaker), label=change_name(turn.label))
            for turn in record.turns
        ],
    )
