"""What streams are scored against."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spkd.models.bundle import ModelBundle
from spkd.models.calibration import Calibration
from spkd.models.gallery import SpeakerGallery
from spkd.models.speaker_cache import SpeakerCache
from spkd.scoring.embedding_scores import EmbeddingScorer
from spkd.scoring.pipeline import ScoringMode
from spkd.scoring.search import get_exhaustive_limit
from spkd.settings import DecisionConfig


class SearchScope(NamedTuple):
    """The tags that one stream uses."""

    tag: str | None = None  # identification considers only its speakers
    watchlist: str | None = None  # its speakers raise alerts

    def get_searched_tags(self, searches_speakers: bool) -> tuple[str | None, ...]:
        """searches_speakers: whether the stream's own trial is a search too."""
        return (self.tag,) * searches_speakers + (self.watchlist,) * (self.watchlist is not None)


NO_TAGS = SearchScope()


@dataclass(frozen=True)
class ScoringContext:
    """Everything that a verdict depends on, besides the audio."""

    bundle: ModelBundle
    calibration: Calibration
    gallery: SpeakerGallery
    config: DecisionConfig = DecisionConfig()  # noqa: RUF009 (it is immutable)
    embedding_scorer: EmbeddingScorer | None = None
    cache: SpeakerCache | None = None
    """The owner of `gallery`. Without one, the gallery holds everybody and nobody has a tag."""
    scope: SearchScope = NO_TAGS
    """For `score_stream`. In an engine, each stream has its own."""

    def get_speaker_names(self, tag: str | None = None) -> Collection[str]:
        return self.cache.index.get_names(tag) if self.cache else self.gallery.indices.keys()

    def select_mode(self, claims: Sequence[str | None], scope: SearchScope) -> ScoringMode:
        """A watch list is a last trial beside the claim, so an identification beside it is a search too."""
        is_identification, has_watchlist = None in claims, scope.watchlist is not None
        max_count = get_exhaustive_limit(is_neural=self.embedding_scorer is not None)
        is_large = self.cache is not None and len(self.get_speaker_names(scope.tag)) > max_count
        is_search = is_identification and (has_watchlist or is_large)
        return ScoringMode(
            is_exhaustive=is_identification and not is_search,
            trials_per_stream=len(claims) + has_watchlist,
            searched_tags=scope.get_searched_tags(is_search),
        )
