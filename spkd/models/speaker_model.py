"""An enrolled speaker's model."""

from collections.abc import Mapping
from typing import NamedTuple

from spkd.models.speaker_profile import SpeakerProfile
from spkd.utils.arrays import FloatArray


class SpeakerModel(NamedTuple):
    """A voiceprint. The mappings are by band name, and a narrowband enrollment has no wideband entry."""

    weights: Mapping[str, FloatArray]  # (components, 2 * dimensions + 1), for linear scoring
    snr_db: float = 30.0  # of the enrollment audio
    profiles: Mapping[str, SpeakerProfile] = {}
    is_in_domain: bool = True  # if not, the audio is unlike the training speech, and no decision is made


MISSING_MODEL = SpeakerModel({})
"""Stands for a model that cannot be loaded yet. It is scored in no band."""
