"""Reading and scoring VoxCeleb and Kaldi trial lists."""

import tracemalloc
from copy import deepcopy
from unittest.mock import Mock

import pytest

from spkd.audio.files import load_waveform
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.errors import SpkdError
from spkd.evaluation import galleries, trial_scores
from spkd.evaluation.trial_list import read_trial_list
from spkd.settings import DecisionConfig

from helpers.resources import ENROLLMENT_CLIP
from helpers.trials import write_noise_files

AUDIO_FILES = ("id1/v1/1.wav", "id1/v2/a.wav", "id2/v3/1.wav", "id2/v4/Zoe\u0308, take 2.wav")
FIRST, SECOND, THIRD, FOURTH = AUDIO_FILES


@pytest.fixture
def read_list(tmp_path):
    write_noise_files(tmp_path, *AUDIO_FILES)

    def write_and_read_list(content):
        (path := tmp_path / "trials").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trial_list(path, tmp_path)

    return write_and_read_list


def resolve_trials(trials, directory):
    """Returns (enrollment files, test file, is_target) for each trial, relative to `directory`."""
    enrollments = [
        [str(path.relative_to(directory)) for path in paths] for paths in trials.enrollments.values()
    ]
    tests = [str(path.relative_to(directory)) for path in trials.tests.values()]
    return [
        (enrollments[trials.enrollment_indices[index]], tests[trials.test_indices[index]], is_target)
        for index, is_target in enumerate(trials.is_target)
    ]


EQUIVALENT_LISTS = {
    "voxceleb": f"1 {FIRST} {SECOND}\n0 {FIRST} {THIRD}\n",
    "kaldi": "id1-v1-1 id1-v2-a target\nid1-v1-1 id2-v3-1 nontarget\n",
    "no suffix or directory": "id1/v1/1 a tgt\nid1/v1/1 id2/v3/1 imp\n",
    "converted corpus": "1 id1/v1/1.m4a id1/v2/a.m4a\n0 id1/v1/1.m4a id2/v3/1.m4a\n",
    "numeric label last": f"{FIRST} {SECOND} 1\n{FIRST} {THIRD} 0",
    "absolute paths": f"1 DIRECTORY/{FIRST} DIRECTORY/{SECOND}\n0 ./{FIRST} ./{THIRD}\n",
    "windows": f"\ufeff1 {FIRST} {SECOND}\r\n0 {FIRST} {THIRD}\r\n".replace("/", "\\"),
    "comments and alignment": f"# dev\n\n  1\t{FIRST}   {SECOND} \n0   {FIRST} {THIRD}\n\n",
    "csv with header": f'"label","enroll","test"\nTRUE,"{FIRST}",{SECOND}\nFALSE, {FIRST}, {THIRD}\n,,\n',
    "semicolons": f"{FIRST};{SECOND};Target;\n{FIRST};{THIRD};Non-target;\n",
    "test column first": f"test enroll label\n{SECOND} {FIRST} 1\n{THIRD} {FIRST} 0",
    "enrollment column last": f"label,probe,enrollment\n1,{SECOND},{FIRST}\n0,{THIRD},{FIRST}",
    "extra columns": f",Label,Enroll,Test,Notes\n0,1.0,{FIRST},{SECOND},\n1,0.0,{FIRST},{THIRD},a cold\n",
    "other column names": f"label,file1,file2\n#1,a,b\n1,{FIRST},{SECOND}\n0,{FIRST},{THIRD}",
}


@pytest.mark.parametrize("content", EQUIVALENT_LISTS.values(), ids=EQUIVALENT_LISTS)
def test_equivalent_lists_give_the_same_trials(read_list, tmp_path, content):
    trials = read_list(content.replace("DIRECTORY", str(tmp_path)))
    assert resolve_trials(trials, tmp_path) == [([FIRST], SECOND, True), ([FIRST], THIRD, False)]


@pytest.mark.parametrize("line", ["0\tid1\tZoë, take 2", '0 id1 "Zoë, take 2"', '0,id1,"Zoë, take 2"'])
def test_ids_may_name_directories_and_contain_delimiters_and_accents(read_list, tmp_path, line):
    trials = read_list(f'{line}\n1 {THIRD} "{FOURTH}"')
    assert resolve_trials(trials, tmp_path) == [([FIRST, SECOND], FOURTH, False), ([THIRD], FOURTH, True)]


def test_numeric_ids_are_not_taken_for_labels(read_list, tmp_path):
    write_noise_files(tmp_path, "0.wav", "1.wav", "2.wav")
    trials = read_list("1 2 0\n2 0 1\n")
    assert resolve_trials(trials, tmp_path) == [(["1.wav"], "2.wav", False), (["2.wav"], "0.wav", True)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "has no trials"),
        (f"{FIRST} {SECOND}", r"line 1: got .*; expected `1\|0 ENROLLMENT TEST`"),
        (f"{FIRST} {SECOND} targte\n{FIRST} {THIRD} nontarget", "line 1: got .*'targte'"),
        (f"test other label\n{FIRST} {SECOND} 1", "line 1: got .*'test'"),
        (f"1,{FIRST},a\n#N/A,{FIRST},a\n0,{FIRST},{THIRD}", "line 2: got .*#N/A"),
        (f"label;enroll;test\n#REF!;{FIRST};a", "line 2: got .*#REF!"),
        (f"label,enroll,test,notes\n1,{FIRST},,a", r"line 2: got .*'', 'a'\]; expected the header's 4"),
        (f"label,enroll,test\n1,{FIRST},a,b", "line 2: got .*; expected the header's 3"),
        ("1 a 0\n0 a 1", "labels in both its first and its last column"),
        (f"1 {FIRST} a\n0 {FIRST} a", "line 2: .* opposite label"),
        (f"1 {FIRST} a\n\n0 {FIRST} b.wav", "line 3: 'b.wav' matches no audio file"),
        (f"1 {FIRST} a\n0 a 1.wav", f"line 2: '1.wav' matches both .*{FIRST} and .*{THIRD}"),
        (f"1 {FIRST} {SECOND}", "1 target and 0 impostor trials"),
        (f"1 {FIRST} {SECOND}".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_an_invalid_list_is_refused_with_its_cause(read_list, content, expected_message):
    with pytest.raises(SpkdError, match=expected_message):
        read_list(content)


def test_trials_with_the_same_audio_on_both_sides_are_omitted(read_list, tmp_path, caplog):
    (tmp_path / FIRST).copy(tmp_path / "copy.wav")
    trials = read_list(f"1 {FIRST} {SECOND}\n1 {FIRST} copy.wav\n1 id1 {SECOND}\n0 {FIRST} {THIRD}")
    assert resolve_trials(trials, tmp_path) == [([FIRST], SECOND, True), ([FIRST], THIRD, False)]
    assert "omitted 2 of 4 trials" in caplog.text


def test_files_connected_by_target_trials_are_one_speaker(read_list):
    trials = read_list(f'1 {FIRST} {SECOND}\n1 {THIRD} "{FOURTH}"\n0 {SECOND} {THIRD}')
    assert trials.claimed_speakers.tolist() == [0, 1, 0]
    assert trials.test_speakers.tolist() == [0, 1, 1]


@pytest.fixture
def adaptation_mock(bundle, monkeypatch):
    """Returns a real model's copy, since adapting hundreds of models would be slow."""
    speaker_model = adapt_speaker_model(bundle, [load_waveform(ENROLLMENT_CLIP)])
    mock = Mock(side_effect=lambda *_: deepcopy(speaker_model))
    mock.model_bytes = sum(weights.nbytes for weights in speaker_model.weights.values())
    monkeypatch.setattr(galleries, "adapt_speaker_model", mock)
    return mock


def build_ring_list(read_list, directory, file_count):
    """Each file is enrolled for two trials, and tested in two."""
    write_noise_files(directory, *(f"u{index}.wav" for index in range(file_count)))
    return read_list(
        "".join(
            f"{step % 2} u{index} u{(index + step) % file_count}\n"
            for step in (1, 2)
            for index in range(file_count)
        )
    )


def test_each_file_is_adapted_once_and_scored_once(bundle, read_list, tmp_path, adaptation_mock, monkeypatch):
    monkeypatch.setattr(trial_scores, "score_file", scoring_spy := Mock(wraps=trial_scores.score_file))
    results = trial_scores.score_trials(bundle, build_ring_list(read_list, tmp_path, 5), DecisionConfig())
    assert (len(results.scores), adaptation_mock.call_count, scoring_spy.call_count) == (10, 5, 5)


def test_speaker_models_do_not_accumulate_in_memory(bundle, read_list, tmp_path, adaptation_mock):
    trials = build_ring_list(read_list, tmp_path, 200)
    tracemalloc.start()
    try:
        group_count = sum(1 for _ in galleries.iter_trial_groups(bundle, trials))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert group_count == 200
    assert peak_bytes < 50 * adaptation_mock.model_bytes
