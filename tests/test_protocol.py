"""The request parser, and the daemon behind it, on whatever a client might send.

SPKD_FUZZ=N runs each property on N examples.
"""

import json
import os
from typing import get_args

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spkd import protocol
from spkd.audio.format import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, Encoding
from spkd.errors import SpkdError
from spkd.protocol import (
    AbortRequest,
    Audio,
    ClockRequest,
    EndRequest,
    ForgetRequest,
    SpeakersRequest,
    StatusRequest,
    SyncRequest,
    parse_request,
)
from spkd.results import normalize_speaker_name, validate_name

fuzz = settings(max_examples=int(os.environ.get("SPKD_FUZZ", 100)), suppress_health_check=list(HealthCheck))

names = (
    st.text(
        st.characters(exclude_categories=("Cc", "Cs", "Zl", "Zp"), exclude_characters="/"),
        min_size=1,
        max_size=64,
    )
    .map(normalize_speaker_name)
    .filter(lambda name: len(name) <= 64)
)
rates = st.sampled_from((8000, 16000, 44100)) | st.integers(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)
formats = rates, st.sampled_from(get_args(Encoding.__value__)), st.integers(1, 2)
streams = st.sampled_from("ab") | names
request_ids = st.none() | st.integers() | st.text(st.characters(codec="utf-8"), max_size=64)
other_names = names.filter(lambda name: name != "alice")
record_ids = st.integers(1, 2**53)
REQUESTS = {
    Audio: st.builds(Audio, streams, *formats, claim=st.sampled_from((None, "alice")))
    | st.builds(Audio, streams, *formats, enroll=names),
    SyncRequest: st.builds(SyncRequest, streams, id=request_ids),
    EndRequest: st.builds(EndRequest, streams, id=request_ids),
    AbortRequest: st.builds(AbortRequest, streams, id=request_ids),
    ClockRequest: st.builds(ClockRequest, st.floats(allow_nan=False, allow_infinity=False)),
    StatusRequest: st.builds(StatusRequest, id=request_ids),
    SpeakersRequest: st.builds(SpeakersRequest, st.none() | names),
    protocol.TagRequest: st.builds(protocol.TagRequest, names, st.lists(names), st.lists(names)),
    ForgetRequest: st.builds(ForgetRequest, other_names),
    protocol.RenameRequest: st.builds(protocol.RenameRequest, other_names, names),
    protocol.RecordingsRequest: st.builds(protocol.RecordingsRequest, names),
    protocol.RecordingAudioRequest: st.builds(protocol.RecordingAudioRequest, st.just("alice"), names),
    protocol.ForgetRecordingRequest: st.builds(protocol.ForgetRecordingRequest, other_names, names),
    protocol.HistoryRequest: st.builds(protocol.HistoryRequest, streams, names, before=record_ids),
    protocol.HistoryAudioRequest: st.builds(protocol.HistoryAudioRequest, record_ids),
    protocol.HistoryGroupsRequest: st.builds(protocol.HistoryGroupsRequest),
    protocol.CorrectRequest: st.builds(protocol.CorrectRequest, st.lists(record_ids, min_size=1), names),
    protocol.UndoCorrectionRequest: st.builds(
        protocol.UndoCorrectionRequest, st.lists(record_ids, min_size=1)
    ),
}
requests = st.one_of(*REQUESTS.values())
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
keys = st.sampled_from(("op", "speaker", "id", "time", "other", *Audio.__struct_fields__))


@st.composite
def build_header_with_bad_fields(draw):
    fields = msgspec.to_builtins(draw(requests)) | draw(st.dictionaries(keys, json_values, max_size=2))
    fields.pop(draw(st.none() | keys), None)
    return json.dumps(fields).encode()


@st.composite
def build_header_with_bad_bytes(draw):
    header = msgspec.json.encode(draw(requests))
    start = draw(st.integers(0, len(header)))
    return header[:start] + draw(st.binary(max_size=4)) + header[start + draw(st.integers(0, 4)) :]


headers = build_header_with_bad_fields() | build_header_with_bad_bytes() | st.binary()


def collect_classes(type_info):
    if isinstance(type_info, msgspec.inspect.UnionType):
        return set().union(*map(collect_classes, type_info.types))
    return {type_info.cls}


def test_every_kind_of_request_is_generated():
    assert set(REQUESTS) == collect_classes(msgspec.inspect.type_info(protocol.Request))


@fuzz
@given(requests)
def test_a_request_survives_a_round_trip(request):
    assert parse_request(msgspec.json.encode(request)) == request


@fuzz
@given(headers)
def test_any_header_is_a_valid_request_or_an_error_reply_that_can_be_sent(header):
    try:
        request = parse_request(header)
    except SpkdError as error:
        error_reply = protocol.encode_reply(protocol.ErrorReply(error.code, str(error)), None, None)
        assert json.loads(error_reply)["error"] == "bad_request"
    else:
        assert protocol.build_topic("score", getattr(request, "stream", "any")).count(b"/") == 2
        assert not isinstance(request, Audio) or MIN_SAMPLE_RATE <= request.rate <= MAX_SAMPLE_RATE


def test_the_daemon_survives_any_messages(enrolled_alice, start_daemon):
    daemon = start_daemon()
    daemon.raw_client.subscriber.unsubscribe(b"")
    payloads = st.builds(bytes.__mul__, st.binary(max_size=16), st.sampled_from((1, 8, 8000)))
    messages = st.tuples(headers | requests.map(msgspec.json.encode), st.lists(payloads, max_size=2))

    @settings(fuzz, max_examples=fuzz.max_examples // 5)
    @given(st.lists(messages, min_size=5, max_size=30))
    def send_burst(burst):
        for header, frames in burst:
            daemon.raw_client.dealer.send_multipart([header, *frames])
        daemon.raw_client.dealer.send_json({"op": "sync", "stream": "end marker"})
        while (reply := daemon.raw_client.receive_reply()).get("stream") != "end marker":
            assert reply["ok"] or reply["error"] != "failed"

    send_burst()
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log.read_text()


@pytest.mark.parametrize(
    "name", ["", "x" * 65, "a/b", "a\nb", "a\tb", "\x1b[2J", "a\x9bb", "a\u2028b", "a\udc80"]
)
def test_a_name_that_could_inject_into_a_topic_log_or_terminal_is_refused(name):
    with pytest.raises(SpkdError, match="cannot name") as error:
        validate_name(name, "speaker")
    assert str(error.value).isprintable()
