"""Speaker models, stacked for scoring."""

import copy
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from spkd.models.bundle import ModelBundle
from spkd.models.site_cohort import build_site_cohort, select_site_members, select_site_names
from spkd.models.speaker_model import SpeakerModel
from spkd.models.speaker_profile import SpeakerProfile
from spkd.utils.arrays import IntArray

NO_SPEAKER = -1
"""The gallery index of a claim that is not enrolled, or of a missing best match."""


class SpeakerGallery:
    """Until a speaker is added or removed, their indices follow the order of `names`.

    The arrays end with a padding entry that is enrolled in no band. NO_SPEAKER indexes it.
    """

    def __init__(self, bundle: ModelBundle, speaker_models: Mapping[str, SpeakerModel]) -> None:
        self._band_models = bundle.band_models
        self.speaker_models = dict(speaker_models)
        self._set_names(speaker_models)
        size = self.padded_size
        self.is_enrolled = np.zeros((len(self._band_models), size), bool)  # (bands, speakers)
        self.snr_db, self.is_in_domain = np.zeros(size, np.float32), np.ones(size, bool)
        self.weights = [  # for each band, (speakers, components, terms)
            np.zeros((size, *model.ubm.speaker_weights_shape), np.float32) for model in self._band_models
        ]
        self.profiles = [SpeakerProfile.stack(model, [None] * size) for model in self._band_models]
        for index, speaker_model in enumerate(speaker_models.values()):
            self._write_entry(index, speaker_model)
        self.set_site(speaker_models)

    @property
    def names(self) -> list[str]:
        return list(self.indices)

    @property
    def padded_size(self) -> int:
        return len(self._names_by_index)

    def get_index(self, name: str | None) -> int:
        return NO_SPEAKER if name is None else self.indices.get(name, NO_SPEAKER)

    def get_names(self, indices: IntArray) -> list[str | None]:
        return list(map(self._names_by_index.__getitem__, indices.tolist()))

    def set_site(self, models: Mapping[str, SpeakerModel]) -> None:
        """Scores each speaker as if only `models` were enrolled beside them."""
        self.site_models = {
            name: models[name] for name in select_site_names(models) if models[name].is_in_domain
        }
        self._site_members = [select_site_members(model, self.site_models) for model in self._band_models]
        self._build_site_cohorts()

    def replace_site(self, models: Mapping[str, SpeakerModel]) -> Self:
        """`set_site` on a copy, which shares the speakers' arrays."""
        gallery = copy.copy(self)
        gallery.set_site(models)
        return gallery

    def select_speakers(self, names: Iterable[str]) -> Self:
        """An independent copy with the same site, and those of `names` who are in the gallery."""
        gallery = copy.copy(self)
        gallery.speaker_models = {name: self.speaker_models[name] for name in names if name in self.indices}
        gallery._set_names(gallery.speaker_models)
        gallery._take_entries([*map(self.get_index, gallery.indices), NO_SPEAKER])
        return gallery

    def is_selection(self, source: SpeakerGallery, names: list[str]) -> bool:
        """Whether `source.select_speakers(names)` would give the same gallery again."""
        return (
            self.site_models is source.site_models
            and self.names == names
            and all(self.speaker_models[name] is source.speaker_models.get(name) for name in names)
        )

    def add_speaker(self, name: str, speaker_model: SpeakerModel) -> None:
        """The other speakers keep their indices. To save memory, `speaker_models` omits these weights."""
        if len(self.indices) == (capacity := self.padded_size - 1):
            added_count = capacity // 4 + 8
            self._names_by_index += [None] * added_count
            self._take_entries([*range(capacity), *[NO_SPEAKER] * (added_count + 1)])
        self.indices[name] = index = self._names_by_index.index(None)
        self._names_by_index[index] = name
        self.speaker_models[name] = speaker_model._replace(weights={})
        self._write_entry(index, speaker_model)
        for site, members, profiles in zip(self.site_cohorts, self._site_members, self.profiles, strict=True):
            entry = build_site_cohort(members, profiles.select_speakers([index]))
            for array, values in zip(site.speaker_arrays, entry.speaker_arrays, strict=True):
                array[index] = values[0]

    def remove_speaker(self, name: str) -> None:
        index = self.indices.pop(name)
        del self.speaker_models[name]
        self._names_by_index[index], self.is_enrolled[:, index] = None, False

    def _set_names(self, names: Iterable[str]) -> None:
        self.indices = {name: index for index, name in enumerate(names)}
        self._names_by_index: list[str | None] = [*self.indices, None]

    def _write_entry(self, index: int, speaker_model: SpeakerModel) -> None:
        self.snr_db[index], self.is_in_domain[index] = speaker_model.snr_db, speaker_model.is_in_domain
        for band_index, band_model in enumerate(self._band_models):
            band_name = band_model.band.name
            self.is_enrolled[band_index, index] = band_name in speaker_model.weights
            self.weights[band_index][index] = speaker_model.weights.get(band_name, 0)
            self.profiles[band_index].set_speaker(index, speaker_model.profiles.get(band_name))

    def _take_entries(self, indices: list[int]) -> None:
        self.is_enrolled = self.is_enrolled[:, indices]
        self.snr_db, self.is_in_domain = self.snr_db[indices], self.is_in_domain[indices]
        self.weights = [weights[indices] for weights in self.weights]
        self.profiles = [profiles.select_speakers(indices) for profiles in self.profiles]
        self._build_site_cohorts()

    def _build_site_cohorts(self) -> None:
        self.site_cohorts = list(map(build_site_cohort, self._site_members, self.profiles, strict=True))
