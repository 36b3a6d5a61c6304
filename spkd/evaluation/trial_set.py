"""Trials given as two directories: every test clip against every enrolled speaker."""

from collections.abc import Iterator
from functools import cache
from itertools import chain, product
from pathlib import Path

import numpy as np

from spkd.audio.files import load_waveform
from spkd.enrollment.embeddings import compute_enrollment_embeddings
from spkd.errors import SpkdError
from spkd.evaluation.corpus import Clip, find_clips, fold_name, group_by_speaker
from spkd.evaluation.duplicates import DuplicateDetector
from spkd.evaluation.runner import ClipResult, score_file
from spkd.evaluation.trial_list import TrialList
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import Calibration
from spkd.models.embedding import EmbeddingExtractor
from spkd.scoring.context import ScoringContext
from spkd.scoring.embedding_scores import EmbeddingScorer
from spkd.utils.arrays import FloatArray
from spkd.utils.progress import ProgressReporter


class TrialSet:
    """A clip of an enrolled speaker has that speaker's name, spelled as in `enrollments`."""

    def __init__(self, enrollment_directory: Path, test_directory: Path) -> None:
        self._test_directory = test_directory
        self.enrollments = group_by_speaker(enrollment_directory)
        enrolled_spellings = {fold_name(speaker): speaker for speaker in self.enrollments}
        self.clips = [
            Clip(speaker=enrolled_spellings.get(fold_name(clip.speaker), clip.speaker), path=clip.path)
            for clip in find_clips(test_directory)
        ]
        test_speakers = {clip.speaker for clip in self.clips}
        if test_speakers.isdisjoint(self.enrollments):
            raise SpkdError(
                f"there are no target trials: no speaker in {test_directory} is enrolled in "
                f"{enrollment_directory}; use the same speaker names in both"
            )
        if len(test_speakers | self.enrollments.keys()) < 2:
            raise SpkdError(
                f"there are no impostor trials: {self.clips[0].speaker!r} is the only speaker; add another"
            )
        self._validate_disjoint_audio()

    def build_trial_list(self) -> TrialList:
        speaker_names = [*self.enrollments, *(clip.speaker for clip in self.clips)]
        speaker_indices = np.unique(speaker_names, return_inverse=True)[1]
        enrolled_speakers, clip_speakers = np.split(speaker_indices, [len(self.enrollments)])
        test_indices, enrollment_indices = np.indices((len(self.clips), len(self.enrollments))).reshape(2, -1)
        return TrialList(
            enrollments=self.enrollments,
            tests={clip.path.relative_to(self._test_directory).as_posix(): clip.path for clip in self.clips},
            enrollment_indices=enrollment_indices,
            test_indices=test_indices,
            is_target=enrolled_speakers[enrollment_indices] == clip_speakers[test_indices],
            claimed_speakers=enrolled_speakers[enrollment_indices],
            test_speakers=clip_speakers[test_indices],
        )

    def create_embedding_scorer(
        self, extractor: EmbeddingExtractor, bundle: ModelBundle, calibration: Calibration
    ) -> EmbeddingScorer:
        @cache
        def load_embeddings(name: str) -> dict[str, FloatArray]:
            recordings = [load_waveform(path) for path in self.enrollments[name]]
            return compute_enrollment_embeddings(extractor, bundle.front_end, recordings)

        return EmbeddingScorer(extractor, calibration, load_embeddings)

    def score_clips(self, context: ScoringContext, report_progress: ProgressReporter) -> Iterator[ClipResult]:
        """Yields each clip's results against the whole of `context.gallery`."""
        for clip in report_progress(self.clips, "Scoring"):
            yield score_file(context, context.gallery.names, clip.path)

    def _validate_disjoint_audio(self) -> None:
        detector = DuplicateDetector()
        for clip, enrollment_path in product(self.clips, chain.from_iterable(self.enrollments.values())):
            if detector.is_same_audio(clip.path, enrollment_path):
                raise SpkdError(
                    f"test clip {clip.path} has the same audio as enrollment file {enrollment_path}, "
                    "which would understate the error rates; test on other recordings"
                )
