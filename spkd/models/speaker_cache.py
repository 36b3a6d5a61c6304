"""The full models of the speakers who are being scored, loaded on demand into one gallery."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, wait

from spkd.models.bundle import ModelBundle
from spkd.models.gallery import SpeakerGallery
from spkd.models.speaker_index import SpeakerIndex
from spkd.models.speaker_model import SpeakerModel

MAX_UNPINNED_COUNT = 256
"""A model takes about 200 kB."""

type LoadModel = Callable[[str], Future[SpeakerModel]]


class SpeakerCache:
    """A pinned speaker keeps their gallery index. The others are evicted, least recently pinned first."""

    def __init__(self, bundle: ModelBundle, index: SpeakerIndex, load_model: LoadModel) -> None:
        self.index, self.gallery = index, SpeakerGallery(bundle, {})
        self._load_model = load_model
        self._pin_counts = Counter[str]()
        self._unpinned_names: dict[str, None] = {}  # in the gallery or loading, oldest first
        self._loads: dict[str, Future[SpeakerModel]] = {}
        self._site_loads: dict[str, Future[SpeakerModel]] = {}  # finished ones too
        self._is_site_loading = False
        self.reload_speakers(())

    @property
    def is_loading(self) -> bool:
        return self._is_site_loading or bool(self._loads)

    def are_loaded(self, names: Iterable[str | None]) -> bool:
        """Whether nothing that these pinned speakers' scores depend on is still being loaded."""
        return not self._is_site_loading and self._loads.keys().isdisjoint(filter(None, names))

    def lacks_model(self, name: str) -> bool:
        """Whether this speaker's load gave MISSING_MODEL, or may yet do so."""
        speaker_model = self.gallery.speaker_models.get(name)
        return not speaker_model.profiles if speaker_model else name in self._loads

    def pin_speakers(self, names: Iterable[str | None]) -> None:
        """A name that is not enrolled is loaded as soon as it is."""
        for name in filter(None, names):
            self._pin_counts[name] += 1
            self._unpinned_names.pop(name, None)
            if name not in self.gallery.indices and name not in self._loads:
                self._start_load(name)

    def unpin_speakers(self, names: Iterable[str | None]) -> None:
        for name in filter(None, names):
            self._pin_counts[name] -= 1
            if not self._pin_counts[name]:
                del self._pin_counts[name]
                self._unpinned_names[name] = None
        while len(self._unpinned_names) > MAX_UNPINNED_COUNT:
            self._evict_speaker(next(iter(self._unpinned_names)))

    def reload_speakers(self, names: Collection[str]) -> None:
        """Call this after changing the index. names: whose models have changed, appeared or disappeared."""
        for name in names:
            self._evict_speaker(name)
            if name in self._pin_counts:
                self._start_load(name)
        site_loads = {
            name: self._site_loads[name]
            if name in self._site_loads and name not in names
            else self._load_model(name)
            for name in self.index.get_site_names()
        }
        self._is_site_loading |= site_loads != self._site_loads
        self._site_loads = site_loads

    def collect_models(self, timeout_seconds: float | None) -> None:
        """Waits up to the timeout for all loads, and moves the finished ones into the gallery."""
        wait([*self._loads.values(), *self._site_loads.values()], timeout_seconds)
        if self._is_site_loading and all(load.done() for load in self._site_loads.values()):
            self._is_site_loading = False
            self.gallery.set_site({name: load.result() for name, load in self._site_loads.items()})
        for name in [name for name, load in self._loads.items() if load.done()]:
            self.gallery.add_speaker(name, self._loads.pop(name).result())

    def _start_load(self, name: str) -> None:
        if name in self.index.get_names():
            self._loads[name] = self._load_model(name)

    def _evict_speaker(self, name: str) -> None:
        self._unpinned_names.pop(name, None)
        if load := self._loads.pop(name, None):
            load.cancel()
        if name in self.gallery.indices:
            self.gallery.remove_speaker(name)
