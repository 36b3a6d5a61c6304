"""Runs the neural check off the loop: rescoring on a thread pool, and enrollment embeddings on a thread."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from spkd.models.gallery import SpeakerGallery
from spkd.scoring.embedding_scores import EmbeddingScorer, RescoreRequest, RescoreResult
from spkd.utils.arrays import FloatArray

log = logging.getLogger(__name__)

MAX_BATCH_SIZE = 4
"""A batch delays its first request until its last is done, and a larger one is no faster on a CPU."""
MAX_BATCH_SEARCH_COUNT = 64

type _Embeddings = Future[Mapping[str, FloatArray]]


class _Job(NamedTuple):
    request: RescoreRequest
    gallery: SpeakerGallery
    result: weakref.ref[Future[RescoreResult]]  # dead once every trial that waited for it is gone


class BackgroundEmbeddingScorer(EmbeddingScorer):
    """A request waits for the embeddings that it needs, without occupying the rescoring thread."""

    def __init__(self, scorer: EmbeddingScorer, thread_count: int = 1) -> None:
        super().__init__(scorer.extractor, scorer.calibration, scorer.load_embeddings)
        self._rescoring_executor = ThreadPoolExecutor(thread_count, "rescoring")
        self._thread_count, self._jobs, self._jobs_lock = thread_count, list[_Job](), threading.Lock()
        self._embedding_executor = ThreadPoolExecutor(1, "embedding")
        self._embeddings: dict[str, _Embeddings] = {}
        self._usable_embeddings: dict[
            str, _Embeddings
        ] = {}  # the previous ones, while a speaker's are updated
        self._embedding_queue: deque[tuple[str, _Embeddings]] = deque()

    def close(self) -> None:
        self._embedding_executor.shutdown(wait=False, cancel_futures=True)
        self._rescoring_executor.shutdown(wait=False, cancel_futures=True)

    def add_speaker(self, name: str) -> None:
        """Starts to load or compute the embeddings of a new speaker, or of one with added recordings."""
        future: _Embeddings = Future()
        self._usable_embeddings[name] = (
            self._embeddings[name] if name in self._embeddings and self.is_ready(name) else future
        )
        self._embeddings[name] = future
        self._embedding_queue.append((name, future))
        self._embedding_executor.submit(self._load_next_embeddings)

    def remove_speaker(self, name: str) -> None:
        self._embeddings.pop(name, None)
        self._usable_embeddings.pop(name, None)

    def is_ready(self, name: str) -> bool:
        return self._embeddings[name].done() and not self.has_failed(name)

    def has_failed(self, name: str) -> bool:
        return self._embeddings[name].done() and self._embeddings[name].exception() is not None

    def get_unready_names(self) -> list[str]:
        return [name for name in self._embeddings if not self.is_ready(name)]

    def retain_speakers(self, names: Container[str]) -> None:
        """Releases the others' embeddings, and retries those of `names` that have failed."""
        for name in list(self._embeddings):
            if name not in names:
                self.remove_speaker(name)
            elif self.has_failed(name):
                self.add_speaker(name)

    def get_enrollment_embeddings(self, name: str, gallery: SpeakerGallery) -> Mapping[str, FloatArray]:
        future = self._get_embeddings_future(name)
        return future.result() if future and future.done() and not future.exception() else {}

    def submit_request(self, request: RescoreRequest, gallery: SpeakerGallery) -> Future[RescoreResult]:
        for name in (gallery.indices.keys() | gallery.site_models.keys()) - self._embeddings.keys():
            self.add_speaker(name)
        result: Future[RescoreResult] = Future()
        self._dispatch_job(_Job(request, gallery, weakref.ref(result)))
        return result

    def _get_embeddings_future(self, name: str) -> _Embeddings | None:
        future = self._embeddings.get(name)
        return future if future and future.done() else self._usable_embeddings.get(name)

    def _dispatch_job(self, job: _Job) -> None:
        claim = job.request.claim
        with suppress(RuntimeError):  # the executors have been shut down
            for name in reversed(job.gallery.names) if claim is None else [claim]:
                if (future := self._get_embeddings_future(name)) and not future.done():
                    if claim is not None:  # a claim need not wait for the rest of the store
                        self._embedding_queue.appendleft((name, future))
                        self._embedding_executor.submit(self._load_next_embeddings)
                    future.add_done_callback(lambda _: self._dispatch_job(job))
                    return
            with self._jobs_lock:
                self._jobs.append(job)
            self._rescoring_executor.submit(self._run_next_batch)

    def _pop_batch(self) -> list[_Job]:
        """The oldest job, and later ones of its length. It leaves a share for each other thread."""
        with self._jobs_lock:
            size = min(MAX_BATCH_SIZE, -(-len(self._jobs) // self._thread_count))
            lengths = [len(job.request.samples) for job in self._jobs[:MAX_BATCH_SEARCH_COUNT]]
            indices = [index for index, length in enumerate(lengths) if length == lengths[0]][:size]
            return [self._jobs.pop(index) for index in reversed(indices)]

    def _run_next_batch(self) -> None:
        jobs = {result: (job.request, job.gallery) for job in self._pop_batch() if (result := job.result())}
        try:
            results = self.score_requests([*jobs.values()])
        except Exception as error:  # onnxruntime's errors have no common base class
            log.error("the neural check failed: %r", error)
            results = [[] for _ in jobs]  # each stream stays undecided, and submits another request
        for future, scores in zip(jobs, results, strict=True):
            future.set_result(scores)

    def _load_next_embeddings(self) -> None:
        name, future = self._embedding_queue.popleft()
        if future.done():
            return
        try:
            future.set_result(self.load_embeddings(name))
        except Exception as error:
            log.error("cannot compute the neural embeddings of %r: %s", name, error)
            future.set_exception(error)
