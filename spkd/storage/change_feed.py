"""What changed in the speaker store since a cursor, at a cost that does not depend on the store's size."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from spkd.storage.change_log import ChangeCursor, get_latest_cursor, is_cursor_logged
from spkd.storage.speaker_store import SpeakerStore

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from spkd.models.bundle import ModelBundle
    from spkd.models.speaker_model import SpeakerModel

_CHANGED_IDS_QUERY = "SELECT DISTINCT enrollment_id FROM changes WHERE sequence > ?"
_PAGE_END_QUERY = (
    "SELECT max(name) FROM (SELECT name FROM speakers WHERE name > ? ORDER BY name LIMIT 4000) AS page"
)


class SpeakerEntry(Struct, frozen=True, gc=False):
    """The numbers are random, so they also differ between stores."""

    name: str
    enrollment_id: int  # new after a replacement
    revision: int  # new whenever the recordings change
    tags: tuple[str, ...]  # sorted
    search_data: bytes | None  # None until the speaker model is computed; see `decode_search_data`
    speaker_id: int = 0  # kept by a replacement too, until the speaker is forgotten


class StoreChanges(NamedTuple):
    """Apply the removals first: a replacement removes one enrollment id, and adds another with its name."""

    cursor: ChangeCursor
    is_snapshot: bool  # if so, `entries` is everybody
    entries: list[SpeakerEntry]  # new, or changed in any way
    removed_enrollment_ids: list[int]  # also those that were both added and removed since the cursor


def read_changes(store: SpeakerStore, model_id: str | None, cursor: ChangeCursor | None) -> StoreChanges:
    """Returns a snapshot if `cursor` is None, or if the log lacks it: pruned, or restored from a backup.

    model_id: whose search data to read. None reads none.
    """
    database = store.database
    if cursor is not None and cursor == get_latest_cursor(database):
        return StoreChanges(cursor, is_snapshot=False, entries=[], removed_enrollment_ids=[])
    with database.read_transaction():
        latest_cursor = get_latest_cursor(database)
        if cursor is None or not is_cursor_logged(database, cursor):
            entries = _select_entries(store, model_id, "TRUE")
            return StoreChanges(latest_cursor, is_snapshot=True, entries=entries, removed_enrollment_ids=[])
        changed_ids = {
            enrollment_id for (enrollment_id,) in database.query(_CHANGED_IDS_QUERY, cursor.sequence)
        }
        entries = _select_entries(
            store, model_id, f"enrollment_id IN ({_CHANGED_IDS_QUERY})", cursor.sequence
        )
    removed_ids = sorted(changed_ids - {entry.enrollment_id for entry in entries})
    return StoreChanges(latest_cursor, is_snapshot=False, entries=entries, removed_enrollment_ids=removed_ids)


def iter_entry_pages(store: SpeakerStore, model_id: str) -> Iterator[list[SpeakerEntry]]:
    """Everybody, in bounded memory. The pages are no snapshot, so take a cursor before reading them."""
    last_name = ""
    while end_name := store.database.query_value(_PAGE_END_QUERY, last_name):
        with store.database.read_transaction():
            entries = _select_entries(store, model_id, "name > ? AND name <= ?", last_name, end_name)
        yield entries
        last_name = end_name


def _select_entries(
    store: SpeakerStore, model_id: str | None, condition: str, *parameters: object
) -> list[SpeakerEntry]:
    """In order of name."""
    tags = store.select_tags(condition, *parameters)
    rows = store.database.query(
        f"""SELECT name, enrollment_id, revision, data, speaker_id
        FROM speakers LEFT JOIN search_embeddings ON speaker = name AND model = ?
        WHERE {condition} ORDER BY name""",
        model_id,
        *parameters,
    )
    return [
        SpeakerEntry(name, enrollment_id, revision, tuple(tags.get(name, ())), data, speaker_id)
        for name, enrollment_id, revision, data, speaker_id in rows
    ]


# numpy is imported late: `forget` and `rename` read this feed for the history, and start faster without it.


def encode_search_data(bundle: ModelBundle, speaker_model: SpeakerModel) -> bytes:
    import numpy as np

    embeddings = np.zeros(bundle.search_shape, np.int8)
    for index, band_model in enumerate(bundle.band_models):
        if profile := speaker_model.profiles.get(band_model.band.name):
            peak = np.abs(profile.embedding).max(initial=1e-20)
            embeddings[index, : len(profile.embedding)] = np.round(profile.embedding / peak * 127)
    return embeddings.tobytes()


def decode_search_data(rows: Sequence[bytes]) -> NDArray[np.int8]:
    """Returns read-only embeddings, (speakers, bands, size). Without rows, the size is 0.

    Each is scaled to a peak of 127, or is zero in a band that the speaker lacks.
    """
    import numpy as np

    from spkd.features.mfcc import BANDS

    size = len(rows[0]) // len(BANDS) if rows else 0
    return np.frombuffer(b"".join(rows), np.int8).reshape(len(rows), len(BANDS), size)
