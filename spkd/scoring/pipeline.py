"""The batched scoring pipeline: chunks of many streams in, one result per trial and block out.

All of a stream's state is one record of a structured array, which the caller owns. A file is a batch of one
stream with long chunks.
"""

from typing import NamedTuple

import numpy as np

from spkd.audio.buffer import AudioChunk
from spkd.audio.framing import BLOCK_SECONDS, FRAMES_PER_BLOCK, WIDEBAND_SAMPLE_RATE
from spkd.features.frame_selection import SelectedFrames
from spkd.features.frontend import FRONT_END_STATE_DTYPE
from spkd.features.mfcc import WIDEBAND
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import Calibration
from spkd.models.calibration_features import compute_calibration_features
from spkd.models.gallery import NO_SPEAKER, SpeakerGallery
from spkd.scoring import block_scores, search
from spkd.scoring.band_selection import select_bands
from spkd.scoring.batch_result import BandResult, BatchResult, merge_band_result
from spkd.scoring.trial_measures import SNORM_STATE_DTYPE, gather_trial_measures, update_test_cohort_scores
from spkd.scoring.voice_tracking import TrackerInput, VoiceTracker
from spkd.scoring.window_layout import WindowLayout
from spkd.scoring.windows import compute_window_scores
from spkd.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    StructuredArray,
    compute_decayed_sums,
    gather_records,
    scatter_records,
)


class ScoringMode(NamedTuple):
    """With no trials only the front end runs, which is how an enrollment's speech is counted."""

    is_exhaustive: bool  # one trial scores the whole gallery; otherwise each trial has one speaker
    trials_per_stream: int
    searched_tags: tuple[str | None, ...] = ()  # those of the last trials, whose speakers a search selects


class Pipeline:
    def __init__(
        self,
        bundle: ModelBundle,
        calibration: Calibration,
        gallery: SpeakerGallery,
        mode: ScoringMode,
        silence_timeout_seconds: float,
    ) -> None:
        self.bundle, self.gallery, self.mode = bundle, gallery, mode
        self.searches_narrowband = False
        """Whether a search includes speakers without a wideband model."""
        self._calibration = calibration
        self._calibration_weights = [
            calibration.get_weight_vector(model.band) for model in bundle.band_models
        ]
        self._silence_timeout_seconds = silence_timeout_seconds
        searched_count = gallery.padded_size if mode.is_exhaustive else 0
        candidates_per_trial = gallery.padded_size if mode.is_exhaustive else 1
        self._layouts = [WindowLayout(model, candidates_per_trial) for model in bundle.band_models]
        fields: list[tuple[object, ...]] = [
            ("front_end", FRONT_END_STATE_DTYPE),
            ("claims", np.int64, (0 if mode.is_exhaustive else mode.trials_per_stream,)),
            ("silent_block_count", np.float32, (1,)),
        ]
        self._trackers = [
            VoiceTracker(model, layout)
            for model, layout in zip(bundle.band_models, self._layouts, strict=True)
        ]
        for model, tracker in zip(bundle.band_models, self._trackers, strict=True):
            trial_fields = [*tracker.state_fields, *search.STATE_FIELDS, ("snorm", SNORM_STATE_DTYPE)]
            trial_dtype = np.dtype(trial_fields, align=True)
            trials = ("trials", trial_dtype, (mode.trials_per_stream,))
            fields.append(
                (
                    model.band.name,
                    [("is_in_use", bool), *block_scores.get_state_fields(searched_count), trials],
                )
            )
        self.state_dtype = np.dtype(fields, align=True)
        self.search_state = search.SearchState(bundle.band_models, self._layouts)

    def process_chunk(self, chunk: AudioChunk, records: StructuredArray, slots: IntArray) -> BatchResult:
        """records: of `state_dtype`; slots: (streams,), the indices of those to update.

        A new record is zeros but for its claims. Records are large, so only the parts in use are copied.
        """
        front_end_state = gather_records(records["front_end"], slots)
        features = self.bundle.front_end.extract_features(chunk, front_end_state)
        scatter_records(records["front_end"], slots, front_end_state)
        batch = BatchResult.create_unscored(features, self.mode.trials_per_stream)
        if not self.mode.trials_per_stream:
            return batch
        is_silent = batch.speech_seconds == 0
        silent_counts = compute_decayed_sums(
            is_silent[..., None], is_silent, records["silent_block_count"][slots]
        )[..., 0]
        records["silent_block_count"][slots, 0] = silent_counts[:, -1]
        is_timeout = silent_counts * BLOCK_SECONDS >= self._silence_timeout_seconds
        batch.blocks["is_silence_timeout"] = is_timeout.repeat(self.mode.trials_per_stream, axis=0)

        is_timeout_start = is_timeout & ((silent_counts - 1) * BLOCK_SECONDS < self._silence_timeout_seconds)

        candidates = None if self.mode.is_exhaustive else records["claims"][slots]
        has_wideband_model, has_model = self.gallery.is_enrolled[:, candidates]
        in_wideband, in_narrowband = select_bands(
            features.is_wideband, has_wideband_model[:, None], has_model[:, None]
        )
        # Wideband scores accumulate from the start, while the bandwidth estimate is still uncertain.
        may_be_wideband = np.full(is_silent.shape, chunk.sample_rate == WIDEBAND_SAMPLE_RATE)
        needs_narrowband = in_narrowband.any(axis=2)
        if self.mode.searched_tags:  # a search needs the embedding before it has a speaker
            needs_narrowband |= ~features.is_wideband | self.searches_narrowband
        else:
            may_be_wideband &= has_wideband_model.any(axis=1)[:, None]
        bands = ((may_be_wideband, in_wideband), (needs_narrowband, in_narrowband))
        for band_index, (is_active, is_eligible) in enumerate(bands):
            speech_seconds = batch.speech_seconds * is_active
            is_active = is_active & (~is_timeout | is_timeout_start)
            self._score_band(band_index, batch, speech_seconds, is_active, is_eligible, records, slots)
        return batch

    def reset_scores(self, state: StructuredArray, stream_indices: IntArray | int) -> None:
        """Clears the accumulated scores, and keeps the front end's state."""
        for model in self.bundle.band_models:
            _reset_windows(state[model.band.name], stream_indices)
            state[model.band.name]["trials"]["stored_voices"]["expiry_block_index"][stream_indices] = 0

    def migrate_state(self, old_pipeline: Pipeline, old_state: StructuredArray) -> StructuredArray:
        """Converts exhaustive state to this pipeline's gallery. Only unchanged models keep their scores."""
        old_gallery, gallery = old_pipeline.gallery, self.gallery
        unchanged_names = [
            name
            for name, model in old_gallery.speaker_models.items()
            if gallery.speaker_models.get(name) is model
        ]
        old_indices = [old_gallery.indices[name] for name in unchanged_names]
        new_indices = [gallery.indices[name] for name in unchanged_names]
        state = np.zeros(len(old_state), self.state_dtype)
        state["front_end"], state["silent_block_count"] = (
            old_state["front_end"],
            old_state["silent_block_count"],
        )
        index_map = np.full(old_gallery.padded_size, NO_SPEAKER)
        index_map[old_indices] = new_indices
        for model, old_layout, layout in zip(
            self.bundle.band_models, old_pipeline._layouts, self._layouts, strict=True
        ):
            source, target = old_state[model.band.name], state[model.band.name]
            for field in ("is_in_use", "scored_frame_count"):
                target[field] = source[field]
            for field in ("voice_id", "last_voice_id", "is_in_doubt", "stored_voices", "snorm"):
                target["trials"][field] = source["trials"][field]
            old_windows, windows = source["trials"]["windows"], target["trials"]["windows"]
            windows[..., layout.speaker_independent] = old_windows[..., layout.speaker_independent]
            for old_columns, columns in zip(
                old_layout.candidate_columns, layout.candidate_columns, strict=True
            ):
                windows[..., columns][..., new_indices] = old_windows[..., old_columns][..., old_indices]
            voices = target["trials"]["stored_voices"]
            candidates = index_map[voices["top_candidate"]]
            voices["top_candidate"] = candidates % gallery.padded_size
            for field in ("expiry_block_index", "score"):
                voices[field][candidates == NO_SPEAKER] = 0
        return state

    def _score_band(
        self,
        band_index: int,
        batch: BatchResult,
        speech_seconds: FloatArray,
        is_active: BoolArray,
        is_eligible: BoolArray,
        records: StructuredArray,
        slots: IntArray,
    ) -> None:
        """speech_seconds, is_active: (streams, blocks); is_eligible: (streams, blocks, candidates)."""
        band_model, trial_count = self.bundle.band_models[band_index], self.mode.trials_per_stream
        all_band_state = records[band_model.band.name]
        uses_band = is_active.any(axis=1)
        if len(unused_slots := slots[all_band_state["is_in_use"][slots] & ~uses_band]):
            _reset_windows(all_band_state, unused_slots)
        if not len(streams := np.flatnonzero(uses_band)):
            return
        band_state = gather_records(all_band_state, slots := slots[streams])
        band_state["is_in_use"] = True
        frames = _select_active_frames(batch.features.selected_frames, is_active, uses_band)
        claims = None if self.mode.is_exhaustive else records["claims"][slots]
        speech_seconds, is_active, is_eligible = (
            speech_seconds[streams],
            is_active[streams],
            is_eligible[streams],
        )
        past_frame_counts = band_state["scored_frame_count"].repeat(trial_count)
        gallery_weights, site = self.gallery.weights[band_index], self.gallery.site_cohorts[band_index]
        embedded_frames = batch.embedded_frames[band_model.band.name] = band_model.embed_frames(
            frames.features
        )
        scores = block_scores.compute_block_scores(
            band_model, gallery_weights, site, claims, frames, embedded_frames, is_active, band_state
        )

        if trial_count > 1:
            scores, is_eligible = (
                scores.split_by_candidate(),
                block_scores.move_candidates_to_rows(is_eligible),
            )
            speech_seconds, is_active = (
                speech_seconds.repeat(trial_count, axis=0),
                is_active.repeat(trial_count, axis=0),
            )
        rows = (streams[:, None] * trial_count + np.arange(trial_count)).ravel()
        row_streams, layout = rows // trial_count, self._layouts[band_index]
        end_block_indices = (
            records["front_end"]["frame_count"][slots.repeat(trial_count), None] // FRAMES_PER_BLOCK
        )
        tracker_input = TrackerInput(
            packed=layout.pack_blocks(scores, speech_seconds),
            block_indices=end_block_indices + np.arange(-is_active.shape[1], 0),
            follows_pause=batch.features.follows_pause[row_streams],
            is_eligible=is_eligible,
            is_reset=~is_active,
            is_timeout=batch.blocks["is_silence_timeout"][rows] & is_active,
        )
        trial_state = band_state["trials"].reshape(-1)
        track = self._trackers[band_index].track_voices(tracker_input, trial_state)
        window_scores = compute_window_scores(band_model, layout, track, is_eligible)
        total_frame_counts = past_frame_counts[:, None] + scores.frame_counts.cumsum(axis=1)
        test_cohort_scores = update_test_cohort_scores(
            band_model.snorm_cohort, window_scores, total_frame_counts, trial_state["snorm"]
        )
        if not np.may_share_memory(trial_state, band_state):
            band_state["trials"] = trial_state.reshape(len(streams), trial_count)
        scatter_records(all_band_state, slots, band_state)

        top_speakers = window_scores.top_candidates
        if claims is not None:
            top_speakers = np.where(top_speakers == NO_SPEAKER, NO_SPEAKER, claims.reshape(-1, 1, 1))
        test_snr_db = batch.blocks["snr_db"][rows]
        measures = gather_trial_measures(
            band_model, self.gallery, band_index, top_speakers, window_scores, test_cohort_scores, test_snr_db
        )
        calibration_features = compute_calibration_features(measures)
        is_calibrated = (
            self._calibration.covers_band(band_model.band) & self.gallery.is_in_domain[top_speakers]
        )
        band_result = BandResult(
            is_wideband=band_model.band is WIDEBAND,
            batch_rows=rows,
            block_scores=scores,
            window_scores=window_scores,
            top_speakers=top_speakers,
            calibration_features=calibration_features[:, :, 0],
            calibrated_scores=calibration_features @ self._calibration_weights[band_index] * is_calibrated,
            is_calibrated=is_calibrated[..., 0],
        )
        merge_band_result(batch, band_result)


def _reset_windows(band_state: StructuredArray, streams: IntArray | int) -> None:
    band_state["is_in_use"][streams] = band_state["first_pass_scores"][streams] = 0
    band_state["trials"]["windows"][streams] = band_state["trials"]["snorm"][streams] = 0
    band_state["trials"]["searched_key"][streams] = 0


def _select_active_frames(
    frames: SelectedFrames, is_active: BoolArray, is_stream_kept: BoolArray
) -> SelectedFrames:
    """Keeps the frames of the active blocks, and renumbers the blocks over the kept streams."""
    if is_active.all():
        return frames
    block_count = is_active.shape[1]
    frames = frames.apply_mask(is_active.take(frames.block_indices))
    streams, blocks = np.divmod(frames.block_indices, block_count)
    return frames._replace(block_indices=(is_stream_kept.cumsum() - 1)[streams] * block_count + blocks)
