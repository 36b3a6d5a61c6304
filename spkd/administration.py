"""Executes operators' requests on the stores: for the daemon, and for commands that run without one."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, assert_never

from msgspec import Struct

from spkd import protocol
from spkd.errors import SpkdError
from spkd.history.store import HistoryStore, has_history
from spkd.results import HistoryRecord, Verdict
from spkd.storage.speaker_store import SpeakerStore

if TYPE_CHECKING:
    from spkd.models.bundle import ModelBundle
    from spkd.models.embedding import EmbeddingExtractor

log = logging.getLogger(__name__)


def _load_default_bundle() -> ModelBundle:
    from spkd.models.loading import load_bundle

    return load_bundle()


class Administrator:
    """Any thread may call it, each with its own store. numpy and FFmpeg are imported only when needed."""

    def __init__(
        self,
        get_bundle: Callable[[], ModelBundle] = _load_default_bundle,
        extractor: EmbeddingExtractor | None = None,
    ) -> None:
        self._get_bundle, self._extractor = get_bundle, extractor

    def execute_request(
        self, request: protocol.OperatorRequest, store: SpeakerStore, client_key: str | None = None
    ) -> Struct | None:
        match request:
            case protocol.SpeakersRequest():
                return protocol.SpeakerList(store.list_speakers(request.tag))
            case protocol.TagRequest():
                return protocol.TagList(store.update_tags(request.speaker, request.add, request.remove))
            case protocol.RecordingsRequest():
                return protocol.RecordingList(store.list_recordings(request.speaker))
            case protocol.RecordingAudioRequest():
                return protocol.AudioReply(store.get_recording(request.speaker, request.recording).flac)
            case protocol.RenameRequest():
                with self.track_change(store, client_key, request.speaker):
                    store.rename_speaker(request.speaker, request.new_name)
            case protocol.ForgetRequest():
                with self.track_change(store, client_key, request.speaker, is_erasure=True):
                    store.forget_speaker(request.speaker)
            case protocol.ForgetRecordingRequest():
                self._forget_recording(request, store, client_key)
            case protocol.HistoryRequest():
                return self._list_history(request, store)
            case protocol.HistoryAudioRequest():
                return self._encode_record_audio(request.record, store)
            case protocol.HistoryGroupsRequest():
                return protocol.HistoryGroups(self._group_records(store))
            case protocol.CorrectRequest():
                return self._correct_records(request, store, client_key)
            case protocol.UndoCorrectionRequest():
                self._undo_corrections(request, store, client_key)
            case _:
                assert_never(request)
        return None

    def open_history(self, store: SpeakerStore) -> HistoryStore:
        if not has_history(store):
            raise SpkdError("there is no history; set history.days and restart the daemon", "unknown_record")
        with ExitStack() as cleanup:
            history = cleanup.enter_context(HistoryStore(store))
            if not history.is_synchronized():  # another host may have forgotten a speaker
                history.synchronize_speakers()
            cleanup.pop_all()
        return history

    @contextmanager
    def track_change(
        self, store: SpeakerStore, client_key: str | None, *names: str, is_erasure: bool = False
    ) -> Iterator[None]:
        """Applies the block's change of these speakers to the history, under the client's key.

        It does so after a failure too, so that repeating a `forget` completes its erasure.
        """
        if client_key is not None and has_history(store):
            # A failure must not prevent the change, and the synchronization below reports it.
            with suppress(SpkdError), HistoryStore(store) as history:
                history.announce_change(client_key, names)
        try:
            yield
        finally:
            try:
                if has_history(store):
                    with HistoryStore(store) as history:
                        history.synchronize_speakers(names)
            except SpkdError as error:
                if is_erasure:
                    raise SpkdError(f"the speaker's history is not erased yet: {error}", error.code) from None
                log.warning("the history lacks this change so far: %s", error)

    def _forget_recording(
        self, request: protocol.ForgetRecordingRequest, store: SpeakerStore, client_key: str | None
    ) -> None:
        from spkd.storage.recordings import forget_recordings

        store.get_recording(request.speaker, request.recording)  # raises for an unknown id
        with self.track_change(store, client_key, request.speaker):
            forget_recordings(store, self._get_bundle(), request.speaker, [request.recording])

    def _list_history(self, request: protocol.HistoryRequest, store: SpeakerStore) -> protocol.HistoryPage:
        if not has_history(store):
            return protocol.HistoryPage(records=[], days=0, audio=False)
        with self.open_history(store) as history:
            records = history.list_records(
                limit=request.limit,
                before=request.before,
                stream=request.stream,
                speaker=request.speaker,
                decision=request.decision,
            )
            settings = history.get_settings()
        return protocol.HistoryPage(records=records, days=settings.days, audio=settings.audio)

    def _encode_record_audio(self, record_id: int, store: SpeakerStore) -> protocol.AudioReply:
        from spkd.history.corrections import load_record_waveform
        from spkd.storage.enroll import encode_recording

        with self.open_history(store) as history:
            return protocol.AudioReply(encode_recording(load_record_waveform(history, record_id)))

    def _group_records(self, store: SpeakerStore) -> list[list[HistoryRecord]]:
        from spkd.history.grouping import group_records

        if not has_history(store):
            return []
        with self.open_history(store) as history:
            return group_records(history, self._get_bundle(), self._extractor)

    def _correct_records(
        self, request: protocol.CorrectRequest, store: SpeakerStore, client_key: str | None
    ) -> Verdict:
        from spkd.history.corrections import correct_records

        with self.open_history(store) as history, self.track_change(store, client_key, request.speaker):
            result = correct_records(
                history, self._get_bundle(), request.records, request.speaker, request.existing, request.force
            )
        return result.build_verdict()

    def _undo_corrections(
        self, request: protocol.UndoCorrectionRequest, store: SpeakerStore, client_key: str | None
    ) -> None:
        from spkd.history.corrections import undo_corrections

        with self.open_history(store) as history:
            names = {history.get_record(record_id).corrected or "" for record_id in request.records}
            with self.track_change(store, client_key, *names):
                undo_corrections(history, self._get_bundle(), request.records)
