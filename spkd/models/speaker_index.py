"""Every enrolled speaker's name, tags and compact embeddings: a few hundred bytes each, and searchable."""

import bisect
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from spkd.models.bundle import ModelBundle
from spkd.models.site_cohort import MAX_MEMBER_COUNT, rank_site_name, select_site_names
from spkd.utils.arrays import FloatArray, IntArray

_ROWS_PER_TILE = 512
"""Converted to floats, this many embeddings fit in the processor's cache."""


class SpeakerIndex:
    """A tag of None stands for everybody. Adding or removing a speaker takes constant time on average."""

    def __init__(self, bundle: ModelBundle) -> None:
        band_count, embedding_size = bundle.search_shape
        self._embeddings = np.zeros((band_count, 0, embedding_size), np.int8)
        self._scales = np.zeros((band_count, 0), np.float32)  # to unit length; 0 for a missing embedding
        self._names: list[str] = []  # by row
        self._rows: dict[str, int] = {}
        self._tags: dict[str, Collection[str]] = {}  # by name, of the speakers who have any
        self._tagged_names: dict[str, dict[str, None]] = {}  # by tag
        self._searched_rows: dict[tuple[str | None, int], IntArray] = {}  # a cache, by tag and band
        self._site_names: list[str] | None = None  # a cache

    def get_names(self, tag: str | None = None) -> Collection[str]:
        return (self._rows if tag is None else self._tagged_names.get(tag, {})).keys()

    def get_site_names(self) -> list[str]:
        if self._site_names is None:
            self._site_names = select_site_names(self._rows)
        return self._site_names

    def has_narrowband_enrollments(self, tag: str | None) -> bool:
        return len(self._get_searched_rows(tag, 0)) < len(self._get_searched_rows(tag, 1))

    def add_speakers(
        self, names: Sequence[str], tags: Iterable[Collection[str]], embeddings: NDArray[np.int8]
    ) -> None:
        """embeddings: (speakers, bands, embedding size), at any scale, and zeros where one is missing."""
        start, stop = len(self._names), len(self._names) + len(names)
        if (missing_count := stop - self._scales.shape[1]) > 0:
            padding = (0, 0), (0, missing_count + stop // 8)
            self._embeddings = np.pad(self._embeddings, (*padding, (0, 0)))
            self._scales = np.pad(self._scales, padding)
        self._embeddings[:, start:stop] = embeddings.swapaxes(0, 1)
        norms = np.sqrt(np.einsum("sbe,sbe->bs", embeddings, embeddings, dtype=np.float32))
        self._scales[:, start:stop] = (norms > 0) / np.maximum(norms, 1)
        self._names += names
        self._rows.update(zip(names, range(start, stop), strict=True))
        for name, speaker_tags in zip(names, tags, strict=True):
            for tag in speaker_tags:
                self._tags[name] = speaker_tags
                self._tagged_names.setdefault(tag, {})[name] = None
        if self._site_names is not None:
            for name in names:
                bisect.insort(self._site_names, name, key=rank_site_name)
                del self._site_names[MAX_MEMBER_COUNT:]
        self._searched_rows.clear()

    def remove_speaker(self, name: str) -> None:
        row, last_row, last_name = self._rows[name], len(self._names) - 1, self._names[-1]
        self._names[row], self._rows[last_name] = last_name, row
        del self._names[last_row], self._rows[name]
        for array in (self._embeddings, self._scales):
            array[:, row] = array[:, last_row]
            array[:, last_row] = 0
        for tag in self._tags.pop(name, ()):
            del self._tagged_names[tag][name]
            if not self._tagged_names[tag]:
                del self._tagged_names[tag]
        if self._site_names and name in self._site_names:
            self._site_names = None
        self._searched_rows.clear()

    def find_nearest_speakers(
        self, tag: str | None, band_index: int, queries: FloatArray
    ) -> list[str | None]:
        """queries: (queries, embedding size). Returns the speaker with the highest cosine for each."""
        rows = self._get_searched_rows(tag, band_index)
        if not len(rows):
            return [None] * len(queries)
        best_rows, best_scores, query_indices = [], [], np.arange(len(queries))
        for start in range(0, len(rows), _ROWS_PER_TILE):
            tile = rows[start : start + _ROWS_PER_TILE]
            embeddings = self._embeddings[band_index].take(tile, axis=0)[:, : queries.shape[1]]
            scores = queries @ embeddings.astype(np.float32).T
            scores *= self._scales[band_index].take(tile)
            columns = scores.argmax(axis=1)
            best_rows.append(tile[columns])
            best_scores.append(scores[query_indices, columns])
        nearest_rows = np.array(best_rows)[np.argmax(best_scores, axis=0), query_indices]
        return [self._names[row] for row in nearest_rows]

    def _get_searched_rows(self, tag: str | None, band_index: int) -> IntArray:
        """Those of the tag's speakers who have an embedding in the band."""
        if (rows := self._searched_rows.get((tag, band_index))) is None:
            if tag is None:
                rows = np.arange(len(self._names))
            else:
                rows = np.fromiter(map(self._rows.__getitem__, self.get_names(tag)), int)
            self._searched_rows[tag, band_index] = rows = rows[self._scales[band_index, rows] > 0]
        return rows
