"""Records the calibration features of trials, block by block, through the daemon's own engine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from spkd.audio.files import open_audio
from spkd.audio.format import AudioFormat
from spkd.decision.policy import MIN_ACCEPT_SPEECH_SECONDS
from spkd.evaluation.corpus import Clip
from spkd.evaluation.runner import ClipResult, score_clip
from spkd.scoring.context import ScoringContext
from spkd.utils.arrays import BoolArray, FloatArray, IntArray, compute_decayed_sums

SITE_SIZES = (0, 2, 20, 0, 3)
"""The clips take turns at having this many other speakers enrolled, so that the rate holds for any number."""


class LabeledAudio(NamedTuple):
    speaker: str
    format: AudioFormat
    data: bytes


class CalibrationTrials(NamedTuple):
    """One condition's trials. A row is a block in which a trial could be decided."""

    features: FloatArray  # (rows, features)
    is_wideband: BoolArray  # (rows,)
    turn_speech_seconds: FloatArray  # (rows,)
    effective_speech_seconds: FloatArray  # (rows,)
    trial_indices: IntArray  # (rows,)
    is_target: BoolArray  # (trials,)
    test_speakers: np.ndarray  # (trials,): names

    def compute_maxima(self, values: FloatArray) -> FloatArray:
        """values: (rows,). Returns (trials,); a trial without rows gets the lowest float."""
        maxima = np.full(len(self.is_target), np.finfo(np.float32).min, float)
        np.maximum.at(maxima, self.trial_indices, values.astype(float))
        return maxima


def load_clips(clips: Iterable[Clip]) -> Iterator[LabeledAudio]:
    for clip in clips:
        with open_audio(clip.path) as (audio_format, chunks):
            yield LabeledAudio(clip.speaker, audio_format, b"".join(chunks))


def record_trials(context: ScoringContext, clips: Iterable[LabeledAudio]) -> CalibrationTrials:
    """Tries each clip against the whole gallery. Its own speaker is never in the site cohort."""
    gallery, rng = context.gallery, np.random.default_rng(0)
    parts = []
    for index, (clip, site_size) in enumerate(zip(clips, cycle(SITE_SIZES))):
        other_names = [name for name in rng.permutation(gallery.names).tolist() if name != clip.speaker]
        site_models = {name: gallery.speaker_models[name] for name in other_names[:site_size]}
        site_context = replace(context, gallery=gallery.replace_site(site_models))
        result = score_clip(site_context, gallery.names, clip.format, [clip.data])
        parts.append(_extract_rows(result, gallery.names, clip.speaker, index * len(gallery.names)))
    return CalibrationTrials._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))


def _extract_rows(
    result: ClipResult, claims: Sequence[str], speaker: str, first_trial_index: int
) -> CalibrationTrials:
    blocks = result.blocks
    is_same_turn = ~(blocks["has_speaker_changed"] | blocks["is_silence_timeout"])
    speech_seconds = blocks["speech_seconds"] * is_same_turn
    turn_seconds = compute_decayed_sums(speech_seconds[..., None], is_same_turn, np.zeros((len(claims), 1)))
    is_decidable = (speech_seconds > 0) & (blocks["effective_speech_seconds"] >= MIN_ACCEPT_SPEECH_SECONDS)
    is_decidable &= blocks["is_calibrated"]
    return CalibrationTrials(
        features=result.calibration_features[is_decidable],
        is_wideband=blocks["is_wideband"][is_decidable],
        turn_speech_seconds=turn_seconds[is_decidable, 0],
        effective_speech_seconds=blocks["effective_speech_seconds"][is_decidable],
        trial_indices=first_trial_index + np.nonzero(is_decidable)[0],
        is_target=np.array(claims) == speaker,
        test_speakers=np.full(len(claims), speaker),
    )
