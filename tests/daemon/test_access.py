"""Who can reach a daemon: socket files, locks and CURVE keys."""

import grp
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import zmq

from spkd.curve_keys import generate_key_pair, load_key_pair, load_public_key
from spkd.daemon.sockets import Sockets
from spkd.errors import SpkdError
from spkd.settings import AccessSettings, Settings

from helpers.daemon import TARGET_PCM, WORKER_COUNT, send_until_accepted, write_config
from helpers.processes import CLI_COMMAND, find_free_port, run_cli, wait_until
from helpers.resources import IMPOSTOR_CLIP
from helpers.store import UNUSUAL_NAME, list_names


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize(
    ("group", "socket_mode", "directory_mode"), [(False, 0o600, 0o700), (True, 0o660, 0o750)]
)
def test_socket_files_are_private_unless_the_group_is_allowed(
    spkd_home, monkeypatch, group, socket_mode, directory_mode
):
    monkeypatch.setenv("SPKD_HOME", str(directory := spkd_home / "new"))
    with Sockets(Settings(access=AccessSettings(group=group))):
        assert [get_mode(path) for path in (directory, *directory.glob("*.sock"))] == [
            directory_mode,
            *[socket_mode] * 2,
        ]


UNPRIVILEGED_CLIENT = """
import os, sys, zmq
socket = zmq.Context().socket(zmq.DEALER)
os.setgroups([os.getgid()]), os.setgid(int(sys.argv[2])), os.setuid(54321)
socket.connect(sys.argv[1])
for header in sys.argv[3:]:
    socket.send_string(header)
    assert socket.poll(60_000)
    print(socket.recv_json().get("error"))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_the_socket_group_reads_history_and_audio_only_if_in_the_operator_group(
    enrolled_alice, start_daemon, spkd_home
):
    def list_errors(group_id):
        endpoint = f"ipc://{spkd_home}/requests.sock"
        command = [sys.executable, "-c", UNPRIVILEGED_CLIENT, endpoint, str(group_id)]
        return subprocess.check_output([*command, *map(json.dumps, requests)], text=True).split()

    requests = [
        {"op": "speakers"},
        {"op": "history"},
        {"op": "history_groups"},
        {"op": "history_audio", "record": 1},
        {"op": "correct", "records": [1], "speaker": "bob"},
        {"op": "recording_audio", "speaker": "alice", "recording": "0"},
    ]
    operator_group = next(group for group in grp.getgrall() if group.gr_gid != os.getgid())
    write_config(spkd_home, f'[access]\ngroup = true\noperator_group = "{operator_group.gr_name}"')
    spkd_home.chmod(0o750)
    assert start_daemon().raw_client.send_request("history")["ok"]
    assert list_errors(os.getgid()) == ["None"] + ["forbidden"] * 5
    assert "forbidden" not in list_errors(operator_group.gr_gid)


def test_a_second_daemon_exits_2_and_leaves_the_first_in_place(enrolled_alice, start_daemon, spkd_home):
    first = start_daemon()
    sockets = {path: path.stat().st_ino for path in spkd_home.glob("*.sock")}
    result = run_cli("serve")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "already listening" in result.stderr
    with pytest.raises(SpkdError, match=r"already listening on .*events\.sock"):
        Sockets(Settings(requests=f"ipc://{spkd_home}/other.sock"))
    assert {path: path.stat().st_ino for path in spkd_home.glob("*.sock")} == sockets
    send_until_accepted(first.raw_client)


@pytest.mark.parametrize("socket", ["requests", "events"])
@pytest.mark.parametrize(
    ("endpoint", "message"),
    [
        ("tcp://127.0.0.1:{port}", "needs CURVE keys"),
        ("ipc://@spkd-test", "give ipc:///PATH"),
        ("udp://127.0.0.1:{port}", "give ipc:///PATH"),
        ("{home}/plain.sock", "give ipc:///PATH"),
        ("ipc://{home}/notes.txt", "is not a socket"),
        ("ipc://{home}/notes.txt/inside.sock", "choose another endpoint"),
        ("ipc://{home}/" + "x" * 120, "too long"),
    ],
)
def test_an_unsafe_or_impossible_endpoint_is_refused(spkd_home, socket, endpoint, message):
    (spkd_home / "notes.txt").write_text("mine")
    with pytest.raises(SpkdError, match=message):
        Sockets(Settings(**{socket: endpoint.format(home=spkd_home, port=find_free_port())}))
    assert (spkd_home / "notes.txt").read_text() == "mine"


def test_keygen_keeps_the_secret_private_and_overwrites_nothing(spkd_home):
    assert run_cli("keygen", spkd_home / "hall").returncode == 0
    public, secret = pair = load_key_pair(spkd_home / "hall.key_secret")
    assert load_public_key(spkd_home / "hall.key") == public == zmq.curve_public(secret)
    assert secret not in (spkd_home / "hall.key").read_bytes()
    assert get_mode(spkd_home / "hall.key_secret") == 0o600
    assert run_cli("keygen", spkd_home / "hall").returncode == 2
    assert load_key_pair(spkd_home / "hall.key_secret") == pair


@pytest.mark.parametrize("content", ["", "public-key", 'public-key = "short"', f'public-key = "{"a" * 40}"'])
def test_a_bad_secret_key_file_is_named(spkd_home, content):
    (spkd_home / "bad").write_text(content)
    with pytest.raises(SpkdError, match=f"{spkd_home}/bad"):
        load_key_pair(spkd_home / "bad")


class TcpDaemon(ExitStack):
    """A daemon on loopback TCP that lists the keys "client" and "operator", but not "unlisted"."""

    def __init__(self, spkd_home, worker_count=WORKER_COUNT):
        super().__init__()
        self.home = spkd_home
        self.requests, self.events = (f"tcp://127.0.0.1:{find_free_port()}" for _ in range(2))
        for name in ("daemon", "client", "operator", "unlisted"):
            generate_key_pair(spkd_home / name)
        write_config(
            spkd_home,
            f'workers = {worker_count}\n[access]\nsecret_key = "daemon.key_secret"\n'
            'clients = ["client.key"]\noperators = ["operator.key"]',
        )
        command = [*CLI_COMMAND, "serve", "--requests", self.requests, "--events", self.events]
        self.process = self.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self.callback(self.process.kill)
        assert "listening" in self.process.stderr.readline()

    def connect(self, kind, key, routing_id=None):
        socket = self.enter_context(zmq.Context.instance().socket(kind))
        socket.linger, socket.rcvtimeo = 0, 20_000
        if routing_id:
            socket.routing_id = routing_id
        if key:
            socket.curve_serverkey = load_public_key(self.home / "daemon.key")
            socket.curve_publickey, socket.curve_secretkey = load_key_pair(self.home / f"{key}.key_secret")
        if kind == zmq.SUB:
            socket.subscribe(b"")
        socket.connect(self.events if kind == zmq.SUB else self.requests)
        return socket


@pytest.fixture
def tcp_daemon(enrolled_alice, spkd_home):
    with TcpDaemon(spkd_home) as daemon:
        yield daemon


def build_audio_message(stream, **fields):
    return [json.dumps({"op": "audio", "stream": stream, "rate": 16000, **fields}).encode(), TARGET_PCM]


def test_only_listed_keys_can_send_or_subscribe(tcp_daemon):
    unlisted_sockets = [
        tcp_daemon.connect(kind, key) for kind in (zmq.DEALER, zmq.SUB) for key in ("unlisted", None)
    ]
    for dealer in unlisted_sockets[:2]:
        if dealer.poll(0, zmq.POLLOUT):
            dealer.send_multipart(build_audio_message("refused"), zmq.NOBLOCK)
    subscriber, client = tcp_daemon.connect(zmq.SUB, "client"), tcp_daemon.connect(zmq.DEALER, "client")
    assert [subscriber.recv_multipart()[0] for _ in range(2)] == [b"heartbeat/"] * 2
    client.send_multipart(build_audio_message("hall", claim="alice"))
    wait_until(lambda: json.loads(subscriber.recv_multipart()[1]).get("decision") == "accept")
    client.send_json({"op": "status"})
    assert [entry["stream"] for entry in client.recv_json()["streams"]] == ["hall"]
    assert not any(socket.poll(0) for socket in unlisted_sockets)
    assert load_public_key(tcp_daemon.home / "unlisted.key").decode() in tcp_daemon.process.stderr.readline()

    for frames in (
        [b'{"op": "speakers"}'],
        [b'{"op": "forget", "speaker": "alice"}'],
        build_audio_message("new", enroll="bob"),
    ):
        client.send_multipart(frames)
        assert client.recv_json()["error"] == "forbidden"
    tcp_daemon.process.terminate()
    assert (tcp_daemon.process.wait(20), list_names()) == (0, ["alice"])


def test_a_stream_belongs_to_its_key_whatever_the_routing_id(tcp_daemon):
    owner = tcp_daemon.connect(zmq.DEALER, "client", routing_id=b"same")
    owner.send_multipart(build_audio_message("hall", claim="alice"))
    owner.send_json({"op": "sync", "stream": "hall"})
    assert owner.recv_json()["decision"] == "accept"
    owner.close()
    with tcp_daemon.connect(zmq.DEALER, "operator", routing_id=b"same") as other:
        for frames in (build_audio_message("hall", claim="alice"), [b'{"op": "end", "stream": "hall"}']):
            other.send_multipart(frames)
            assert other.recv_json()["error"] == "stream_taken"
    reconnected = tcp_daemon.connect(zmq.DEALER, "client", routing_id=b"same")
    reconnected.send_json({"op": "end", "stream": "hall"})
    assert reconnected.recv_json()["decision"] == "accept"


def test_workers_know_each_senders_key_and_the_operators(enrolled_alice, spkd_home):
    with TcpDaemon(spkd_home, worker_count=2) as daemon:
        client, operator = (daemon.connect(zmq.DEALER, key) for key in ("client", "operator"))
        for stream in ("call0", "call4"):  # one for each worker
            client.send_multipart(build_audio_message(stream, enroll="bob"))
            assert client.recv_json()["error"] == "forbidden"
            operator.send_multipart(build_audio_message(stream, enroll="bob"))
            operator.send_json({"op": "sync", "stream": stream})
            assert operator.recv_json()["reason"] == "enrolling"


def test_an_operator_on_another_machine_can_enroll_list_and_forget(tcp_daemon, spkd_home, monkeypatch):
    def run_as_operator(*arguments):
        key_options = (
            "--server-key",
            spkd_home / "daemon.key",
            "--client-key",
            spkd_home / "operator.key_secret",
        )
        result = run_cli(*arguments, "--requests", tcp_daemon.requests, *key_options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    monkeypatch.setenv("SPKD_HOME", str(spkd_home / "laptop"))
    assert f"Enrolled {UNUSUAL_NAME} " in run_as_operator("enroll", UNUSUAL_NAME, IMPOSTOR_CLIP)
    run_as_operator("forget", "alice")
    assert [entry["name"] for entry in json.loads(run_as_operator("speakers", "--json"))] == [UNUSUAL_NAME]
    assert not (spkd_home / "laptop").exists()
