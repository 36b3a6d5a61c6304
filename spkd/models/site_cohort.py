"""The site cohort: other enrolled speakers, as a sample of the impostors that a deployment meets.

Whatever they share with a test, such as a device, a room or a language, is no evidence for a claim.
Scoring is linear, so their models are summed into one, and the cost does not depend on their number.
"""

import heapq
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from spkd.models.bundle import BandModel
from spkd.models.compact_embedding import compute_channel_distance
from spkd.models.speaker_model import SpeakerModel
from spkd.models.speaker_profile import SpeakerProfile
from spkd.utils.arrays import FloatArray

MAX_MEMBER_COUNT = 32
MIN_OTHER_SPEAKER_COUNT = 2
HALF_WEIGHT_SPEAKER_COUNT = 2
SAME_VOICE_COSINE = 0.65
"""Two enrollments whose embeddings are this similar count as one voice."""
RELEVANT_CHANNEL_DISTANCES = (2.0, 4.0)
"""A member counts in full up to the first distance from a speaker's channel, and not beyond the second."""


class SiteMembers(NamedTuple):
    """One band's."""

    names: list[str]
    profiles: SpeakerProfile
    summed_weights: FloatArray  # (1, components, terms): their scoring weights


class SiteCohort(NamedTuple):
    """One band's. The speakers are those of a gallery, and each is compared with the other voices only."""

    member_names: list[str]
    summed_weights: FloatArray  # (1, components, terms): the members' scoring weights
    averaging_weights: FloatArray  # (speakers, members): average over a speaker's others
    sum_scales: FloatArray  # (speakers,): the same average is this times the summed model's score,
    own_scales: FloatArray  # (speakers,): less this times the speaker's own
    mean_embeddings: FloatArray  # (speakers, embedding size): of the others
    reliabilities: FloatArray  # (speakers,): from 0 towards 1 as the others grow in number

    @property
    def speaker_arrays(self) -> tuple[FloatArray, ...]:
        """The fields with an axis of speakers."""
        return self[2:]


def rank_site_name(name: str) -> tuple[int, str]:
    return zlib.crc32(name.encode()), name


def select_site_names(names: Iterable[str]) -> list[str]:
    """A pseudo-random sample, which one enrollment changes by at most one name."""
    return heapq.nsmallest(MAX_MEMBER_COUNT, names, key=rank_site_name)


def select_site_members(band_model: BandModel, site_models: Mapping[str, SpeakerModel]) -> SiteMembers:
    """Keeps one enrollment of each voice."""
    band_name = band_model.band.name
    profiles: dict[str, SpeakerProfile] = {}
    for name, model in site_models.items():
        if (profile := model.profiles.get(band_name)) and not any(
            profile.embedding @ member.embedding > SAME_VOICE_COSINE for member in profiles.values()
        ):
            profiles[name] = profile
    summed_weights = np.zeros(band_model.ubm.speaker_weights_shape, np.float32)
    for name in profiles:
        summed_weights += site_models[name].weights[band_name]
    stacked_profiles = SpeakerProfile.stack(band_model, list(profiles.values()))
    return SiteMembers(names=list(profiles), profiles=stacked_profiles, summed_weights=summed_weights[None])


def build_site_cohort(members: SiteMembers, speakers: SpeakerProfile) -> SiteCohort:
    """speakers: a gallery's profiles in the members' band."""
    cosines = speakers.embedding @ members.profiles.embedding.T
    is_other = cosines <= SAME_VOICE_COSINE
    # A member on an unrelated channel scores low on every test. Counted, it would lower the average and make
    # the site look safer than it is, so it stays in the sum and is left out of the count.
    distances = compute_channel_distance(speakers.channel[:, None], members.profiles.channel)
    counts = (np.interp(distances, RELEVANT_CHANNEL_DISTANCES, (1, 0)) * is_other).sum(
        axis=1, dtype=np.float32
    )
    counts *= is_other.sum(axis=1) >= MIN_OTHER_SPEAKER_COUNT
    sum_scales = (counts > 0) / np.maximum(counts, 1)
    averaging_weights = is_other * sum_scales[:, None]
    return SiteCohort(
        member_names=members.names,
        summed_weights=members.summed_weights,
        averaging_weights=averaging_weights,
        sum_scales=sum_scales,
        own_scales=(cosines * ~is_other).sum(axis=1) * sum_scales,
        mean_embeddings=averaging_weights @ members.profiles.embedding,
        reliabilities=counts / (counts + HALF_WEIGHT_SPEAKER_COUNT),
    )
