"""Loads the speakers that one of the library's verdicts needs. The daemon follows the store instead."""

from concurrent.futures import Future
from typing import NamedTuple

from spkd.audio.files import WarningReporter
from spkd.errors import SpkdError
from spkd.models.bundle import ModelBundle
from spkd.models.gallery import SpeakerGallery
from spkd.models.site_cohort import select_site_names
from spkd.models.speaker_cache import SpeakerCache
from spkd.models.speaker_model import MISSING_MODEL, SpeakerModel
from spkd.scoring.context import NO_TAGS, SearchScope
from spkd.scoring.search import get_exhaustive_limit
from spkd.storage.change_feed import read_changes
from spkd.storage.model_cache import load_speaker_models
from spkd.storage.speaker_store import (
    DamagedSpeakerError,
    SpeakerStore,
    StoreLocation,
    build_unknown_tag_error,
)
from spkd.storage.store_mirror import StoreMirror
from spkd.utils.progress import ProgressReporter


class LoadedSpeakers(NamedTuple):
    gallery: SpeakerGallery
    cache: SpeakerCache | None  # None unless a tag is given, or many speakers are identified


class GalleryLoader(NamedTuple):
    location: StoreLocation
    bundle: ModelBundle
    report_progress: ProgressReporter
    report_warning: WarningReporter

    def load_speakers(self, claim: str | None, scope: SearchScope) -> LoadedSpeakers:
        """A damaged speaker is left out with a warning, unless they are the claim or the only one."""
        with SpeakerStore(self.location) as store:
            names = list(store.get_versions())
            if scope == NO_TAGS and (
                claim is not None or len(names) <= get_exhaustive_limit(is_neural=False)
            ):
                if claim is not None:
                    names = list(dict.fromkeys([claim, *select_site_names(names)]))
                return LoadedSpeakers(
                    SpeakerGallery(self.bundle, self._load_models(store, names, claim)), None
                )
            if claim is not None:
                self._load_models(store, [claim], claim)
            cache = self._create_cache(store, claim, scope)
        return LoadedSpeakers(cache.gallery, cache)

    def _load_models(
        self, store: SpeakerStore, names: list[str], claim: str | None
    ) -> dict[str, SpeakerModel]:
        models, errors = load_speaker_models(store, self.bundle, names, self.report_progress)
        if errors and (not models or claim not in (None, *models)):
            raise errors[0]
        for error in errors if claim is None else ():
            self.report_warning(str(error))
        return models

    def _create_cache(self, store: SpeakerStore, claim: str | None, scope: SearchScope) -> SpeakerCache:
        mirror = StoreMirror(self.bundle, store)
        for tag in filter(None, scope):
            if not mirror.index.get_names(tag):
                raise build_unknown_tag_error(tag)
        searched_tags = scope.get_searched_tags(searches_speakers=claim is None)
        missing_names = [
            name
            for name in mirror.names_without_model
            if any(name in mirror.index.get_names(tag) for tag in searched_tags)
        ]
        for name in self.report_progress(missing_names, "Recomputing speaker models"):
            self._load_model(name)
        mirror.apply_changes(read_changes(store, self.bundle.model_id, mirror.initial_cursor))
        return SpeakerCache(self.bundle, mirror.index, self._load_model)

    def _load_model(self, name: str) -> Future[SpeakerModel]:
        future: Future[SpeakerModel] = Future()
        with SpeakerStore(self.location) as store:
            try:
                future.set_result(self._load_models(store, [name], name)[name])
            except SpkdError as error:
                if error.code != "unknown_speaker" and not isinstance(error, DamagedSpeakerError):
                    raise
                self.report_warning(str(error))
                future.set_result(MISSING_MODEL)
        return future
