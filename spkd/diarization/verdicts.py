"""From the verdict on each voice to the turns and the verdict of the file."""

from collections.abc import Collection, Sequence
from itertools import count

import numpy as np
from msgspec.structs import replace

from spkd.diarization.segmentation import (
    LabelledTurns,
)
from spkd.results import Turn, Verdict, format_unknown_label
from spkd.utils.arrays import IntArray


def accept_partial_match(verdict: Verdict) -> Verdict:
    """A voice is one speaker, so its accepted turns need not cover most of it, as those of a file must."""
    decided_turns = [turn for turn in verdict.turns if turn.decision != "undecided"]
    speakers = {turn.speaker for turn in decided_turns}  # None for a reject
    if verdict.reason != "several_voices" or len(speakers) != 1 or None in speakers:
        return verdict
    return replace(verdict, decision="accept", speaker=speakers.pop(), reason="match")


def merge_accepted_voices(verdicts: Sequence[Verdict]) -> IntArray:
    """Returns (voices,): each voice's own index, or that of the best one accepted under the same name."""
    by_score = sorted(enumerate(verdicts), key=lambda entry: entry[1].score)
    best_indices = {verdict.accepted_speaker: index for index, verdict in by_score}
    return np.array(
        [best_indices[verdict.speaker] if verdict else index for index, verdict in enumerate(verdicts)]
    )


def reconcile_verdict(verdict: Verdict, voice_verdicts: Sequence[Verdict]) -> Verdict:
    """Withdraws a first-pass decision that the voices contradict. It never grants an accept."""
    decided_speakers = {each.accepted_speaker for each in voice_verdicts if each.decision != "undecided"}
    if verdict.decision != "undecided":
        decided_speakers.add(verdict.accepted_speaker)
    if len(decided_speakers) > 1:
        return replace(verdict, decision="undecided", speaker=None, reason="several_voices")
    return verdict


def build_turns(
    turns: LabelledTurns, verdicts: Sequence[Verdict], enrolled_names: Collection[str]
) -> list[Turn]:
    """verdicts: by label."""
    unknown_labels = (label for label in map(format_unknown_label, count(1)) if label not in enrolled_names)
    labels = {
        index: verdicts[index].accepted_speaker or next(unknown_labels)
        for index in dict.fromkeys(turns.labels.tolist())
    }
    return [
        Turn(
            start=round(start_seconds, 3),
            end=round(end_seconds, 3),
            decision=verdicts[index].decision,
            speaker=verdicts[index].speaker,
            score=verdicts[index].score,
            speech=round(speech_seconds, 2),
            label=labels[index],
        )
        for (start_seconds, end_seconds), speech_seconds, index in zip(
            turns.intervals.tolist(), turns.speech_seconds.tolist(), turns.labels.tolist(), strict=True
        )
    ]
