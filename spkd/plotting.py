"""Plots why a file got its verdict: the waveform, frame LLRs, running score, decisions and speakers."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from msgspec.structs import replace

from spkd.audio.files import open_audio
from spkd.audio.format import AudioFormat
from spkd.audio.framing import DELTA_CONTEXT_FRAMES, HOP_SECONDS
from spkd.audio.pcm import MonoConverter
from spkd.decision.trial import Trial
from spkd.diarization.identification import identify_stream
from spkd.diarization.recording import RecordedStream
from spkd.engine import score_stream
from spkd.evaluation.runner import DecisionChange
from spkd.results import Turn, Verdict
from spkd.scoring.batch_result import BatchResult, BlockResult
from spkd.scoring.context import ScoringContext
from spkd.utils.arrays import BoolArray, FloatArray

DECISION_COLORS = {"accept": "#1b9e77", "reject": "#d95f02", "undecided": "#d9d9d9"}
FOREGROUND_COLOR, MUTED_COLOR, GATED_COLOR = "#27496d", "#b8b8b8", "#c51b7d"
ENVELOPE_HOP_SECONDS = 0.005
LANE_INCHES = 0.28
MAX_WAVEFORM_POINT_COUNT = 4000
MAX_SEGMENT_COUNT = 5000
"""More bars would be thinner than a pixel, so they are subsampled."""


class SegmentScore(NamedTuple):
    start_seconds: float
    duration_seconds: float
    llr: float  # nats, of its representative frame
    is_gated: bool


class ScorePoint(NamedTuple):
    """The decider's state after one block."""

    audio_seconds: float
    score: float  # NaN between turns
    accept_threshold: float
    reject_threshold: float


class Timeline(RecordedStream):
    """A stream that records what the plot shows."""

    def __init__(self, audio_format: AudioFormat) -> None:
        super().__init__(audio_format)
        self.envelope_hop_length = round(ENVELOPE_HOP_SECONDS * audio_format.rate)
        self.envelope: list[FloatArray] = [np.zeros(1, np.float32)]
        self.is_speech: list[BoolArray] = []  # by frame, delayed by DELTA_CONTEXT_FRAMES
        self.segments: list[SegmentScore] = []
        self.points: list[ScorePoint] = []
        self.changes: list[DecisionChange] = []

    def record_envelope(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yields the chunks unchanged."""
        remainder, hop_length = np.zeros(0, np.float32), self.envelope_hop_length
        converter = MonoConverter(self.buffer.audio_format, create_resampler=None)
        for chunk in chunks:
            magnitudes = np.concatenate((remainder, np.abs(converter.convert_chunk(chunk))))
            magnitudes, remainder = np.split(magnitudes, [len(magnitudes) // hop_length * hop_length])
            self.envelope.append(magnitudes.reshape(-1, hop_length).max(axis=1))
            yield chunk

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        """The batch holds this stream alone, with one trial."""
        frames = batch.features.selected_frames
        blocks = frames.block_indices
        offsets = np.arange(len(blocks)) - np.searchsorted(blocks, blocks)
        starts = (frames.first_frames + self.frame_count - DELTA_CONTEXT_FRAMES) * HOP_SECONDS
        durations = (frames.last_frames - frames.first_frames + 1) * HOP_SECONDS
        columns = (
            starts,
            durations,
            batch.frame_llrs[0, blocks, offsets],
            batch.is_dropped[0, blocks, offsets],
        )
        self.segments += map(SegmentScore, *(column.tolist() for column in columns), strict=True)
        self.is_speech.append(batch.features.is_speech.ravel())
        super().on_batch(batch, stream_index, end_seconds)

    def on_block(self, trial: Trial, block: BlockResult, end_seconds: float) -> None:
        policy, turn_seconds = trial.decider.policy, trial.decider.turn_speech_seconds
        point = ScorePoint(
            audio_seconds=end_seconds,
            score=trial.decider.score if turn_seconds else np.nan,
            accept_threshold=policy.compute_accept_threshold(turn_seconds, block.is_wideband),
            reject_threshold=policy.compute_reject_threshold(turn_seconds),
        )
        self.points.append(point)

    def on_decision(self, trial: Trial, audio_seconds: float) -> None:
        self.changes.append(DecisionChange(audio_seconds, trial.decider.decision, trial.decider.speaker))


def plot_verdict(
    context: ScoringContext, claim: str | None, audio_path: Path, image_path: Path, channel: int | None = None
) -> Verdict:
    """Scores the file as `verify` does or, without a claim, as `identify` does."""
    file_warnings: list[str] = []
    with open_audio(audio_path, report_warning=file_warnings.append) as source:
        timeline = Timeline(source.format.select_channel(channel))
        chunks = timeline.record_envelope(source.chunks)
        if claim is None:
            verdict = identify_stream(context, timeline, chunks)
        else:
            (verdict,) = score_stream(context, timeline, [claim], chunks)
    panel_inches: dict[Callable[[Axes, Timeline], None], float] = {_draw_waveform: 1.7}
    if context.get_speaker_names():
        panel_inches |= {_draw_segments: 1.7, _draw_score: 2.2, _draw_decisions: 0.45}
    if claim is None and verdict.turns:
        lane_count = len({turn.label for turn in verdict.turns})
        panel_inches[partial(_draw_lanes, turns=verdict.turns)] = LANE_INCHES * (lane_count + 1)
    heights = list(panel_inches.values())
    figure = Figure(figsize=(10, sum(heights) + 0.8), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for draw, axes in zip(panel_inches, panels, strict=True):
        draw(axes, timeline)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set(xlabel="seconds", xlim=(0, max(timeline.buffer.total_seconds, HOP_SECONDS)))
    file_name = audio_path.name.encode(errors="replace").decode()
    title = f"{file_name}: {verdict.decision} {verdict.speaker or '(nobody)'} ({verdict.reason})"
    figure.suptitle(title, parse_math=False)
    # Glyphs that the font lacks are drawn as boxes, which needs no warning.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(image_path, dpi=100)
    return replace(verdict, warnings=file_warnings + verdict.warnings)


def _add_legend(axes: Axes, **colors: str) -> None:
    patches = [Patch(color=color, label=label.replace("_", " ")) for label, color in colors.items()]
    axes.legend(handles=patches or None, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _draw_waveform(axes: Axes, timeline: Timeline) -> None:
    envelope = np.concatenate(timeline.envelope)
    starts = np.arange(0, len(envelope), -(-len(envelope) // MAX_WAVEFORM_POINT_COUNT))
    heights = np.maximum.reduceat(envelope, starts)
    times = starts * timeline.envelope_hop_length / timeline.buffer.audio_format.rate
    frame_indices = (times / HOP_SECONDS).astype(int) + DELTA_CONTEXT_FRAMES
    speech_heights = heights * np.concatenate(timeline.is_speech).take(frame_indices, mode="clip")
    axes.fill_between(times, -heights, heights, color=MUTED_COLOR, linewidth=0)
    axes.axhline(0, color=MUTED_COLOR, linewidth=0.5, zorder=0)
    axes.fill_between(times, -speech_heights, speech_heights, color=FOREGROUND_COLOR, linewidth=0)
    axes.set(ylabel="waveform")
    _add_legend(axes, speech=FOREGROUND_COLOR, silence_or_noise=MUTED_COLOR)


def _draw_segments(axes: Axes, timeline: Timeline) -> None:
    segments = timeline.segments[:: len(timeline.segments) // MAX_SEGMENT_COUNT + 1]
    starts, durations, llrs, is_gated = np.array(segments, float).reshape(-1, len(SegmentScore._fields)).T
    axes.bar(starts, llrs, 0.8 * durations, align="edge", color=FOREGROUND_COLOR, snap=False)
    axes.plot(
        (starts + durations / 2)[is_gated > 0], llrs[is_gated > 0], "x", color=GATED_COLOR, markersize=4
    )
    axes.axhline(0, color=MUTED_COLOR, linewidth=0.5)
    axes.set(ylabel="frame LLR")
    _add_legend(axes, segment=FOREGROUND_COLOR, gated_frame=GATED_COLOR)


def _draw_score(axes: Axes, timeline: Timeline) -> None:
    times, scores, accept_thresholds, reject_thresholds = zip(*timeline.points, strict=True)
    axes.plot(times, accept_thresholds, "--", color=DECISION_COLORS["accept"], label="accept above")
    axes.plot(times, scores, color=FOREGROUND_COLOR, drawstyle="steps-post", label="running score")
    axes.plot(times, reject_thresholds, "--", color=DECISION_COLORS["reject"], label="reject below")
    axes.set(ylabel="score")
    _add_legend(axes)


def _format_label(change: DecisionChange) -> str:
    return f"accept {change.speaker}" if change.decision == "accept" else change.decision


def _draw_decisions(axes: Axes, timeline: Timeline) -> None:
    changes = [DecisionChange(0.0, "undecided", None), *timeline.changes]
    changes = [next(run) for _, run in groupby(changes, _format_label)]
    duration = timeline.buffer.total_seconds
    axes.set(yticks=[], ylabel="live")
    for change, end in zip(changes, [*(later.audio_seconds for later in changes[1:]), duration], strict=True):
        start, label = change.audio_seconds, _format_label(change)
        axes.axvspan(start, end, color=DECISION_COLORS[change.decision], linewidth=0)
        if end - start > len(label) * duration / 90:
            axes.text((start + end) / 2, 0.5, label, ha="center", va="center", parse_math=False)


def _draw_lanes(axes: Axes, _timeline: Timeline, turns: Sequence[Turn]) -> None:
    """One lane for each label, in order of first appearance."""
    labels = list(dict.fromkeys(turn.label for turn in turns))
    for index, label in enumerate(labels):
        lane_turns = [turn for turn in turns if turn.label == label]
        color = DECISION_COLORS["accept"] if lane_turns[0].decision == "accept" else FOREGROUND_COLOR
        spans = [(turn.start, turn.end - turn.start) for turn in lane_turns]
        axes.broken_barh(spans, (index - 0.35, 0.7), color=color, linewidth=0, snap=False)
    axes.set_yticks(range(len(labels)), [str(label) for label in labels], parse_math=False)
    axes.set(ylim=(len(labels) - 0.5, -0.5))
    _add_legend(axes, accepted=DECISION_COLORS["accept"], unknown=FOREGROUND_COLOR)
