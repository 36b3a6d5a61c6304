"""Runs both passes over a file, and names its voices."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from spkd.audio.buffer import AudioBuffer
from spkd.audio.files import AudioSource
from spkd.decision.turns import MAX_TURN_COUNT
from spkd.diarization.embeddings import embed_turns, embed_units
from spkd.diarization.labelling import label_units
from spkd.diarization.recording import RecordedStream, RecordingBuffer, SpeechFrames
from spkd.diarization.segmentation import (
    Units,
    find_turn_starts,
    join_units,
    select_excerpts,
    split_units,
)
from spkd.diarization.statistics import Statistics
from spkd.diarization.verdicts import (
    accept_partial_match,
    build_turns,
    merge_accepted_voices,
    reconcile_verdict,
)
from spkd.engine import Stream, score_stream
from spkd.features.mfcc import WIDEBAND
from spkd.models.embedding import EmbeddingExtractor
from spkd.results import Verdict
from spkd.scoring.context import ScoringContext
from spkd.utils.arrays import IntArray


def identify_source(context: ScoringContext, source: AudioSource) -> Verdict:
    """The verdict on the whole audio, with the second pass's turns."""
    return identify_stream(context, RecordedStream(source.format), source.chunks)


def identify_stream(context: ScoringContext, stream: RecordedStream, chunks: Iterable[bytes]) -> Verdict:
    (verdict,) = score_stream(context, stream, [None], chunks)
    stream.buffer.record_tail()
    if not (frames := stream.take_frames()).batches:
        return verdict
    units = split_units(frames.intervals)
    labels = _find_voices(context, stream.buffer, frames, units)
    voice_verdicts = _identify_voices(context, stream.buffer, units, labels) if labels.any() else [verdict]
    labels = merge_accepted_voices(voice_verdicts)[labels]
    turns = join_units(units, labels, find_turn_starts(units, labels), stream.buffer.total_seconds)
    return replace(
        reconcile_verdict(verdict, voice_verdicts),
        turns=build_turns(turns, voice_verdicts, context.get_speaker_names()),
        warnings=verdict.warnings if len(verdict.turns) < MAX_TURN_COUNT else [],  # these turns omit nothing
    )


def _find_voices(
    context: ScoringContext, buffer: RecordingBuffer, frames: SpeechFrames, units: Units
) -> IntArray:
    is_wideband = bool(frames.is_wideband.mean() > 0.5)
    band_model = next(
        model for model in context.bundle.band_models if (model.band is WIDEBAND) == is_wideband
    )
    scorer = context.embedding_scorer
    embed_neural = partial(_embed_clusters, scorer.extractor, buffer, units, is_wideband) if scorer else None
    return label_units(units, embed_units(band_model, frames.batches, units), embed_neural)


def _embed_clusters(
    extractor: EmbeddingExtractor, buffer: RecordingBuffer, units: Units, is_wideband: bool, labels: IntArray
) -> Statistics:
    excerpts = select_excerpts(units, labels, buffer.total_seconds)
    return embed_turns(extractor, buffer, excerpts, is_wideband).sum_by_label(excerpts.labels)


def _identify_voices(
    context: ScoringContext, buffer: RecordingBuffer, units: Units, labels: IntArray
) -> list[Verdict]:
    """Each voice is one ordinary stream, so the false-accept rate holds for each."""
    excerpts, verdicts = select_excerpts(units, labels, buffer.total_seconds), []
    for label in range(labels.max() + 1):
        audio = buffer.read_intervals(excerpts.intervals[excerpts.labels == label])
        verdicts += score_stream(context, Stream(AudioBuffer(buffer.recording_format)), [None], [audio])
    return [accept_partial_match(verdict) for verdict in verdicts]
