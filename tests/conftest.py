import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.pop("SPKD_STORE", None)  # tests must never write to a real store

import shutil
import signal
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

from spkd.library import Voices
from spkd.models.loading import BUNDLED_MODEL_PATH, load_bundle

from helpers.daemon import Daemon, RawClient, wait_for_speaker_models
from helpers.microphone import VirtualMicrophone
from helpers.postgres import POSTGRES_BIN_DIRECTORY, PostgresServer
from helpers.resources import (
    ENROLLMENT_CLIP,
    NEURAL_MODEL_PATH,
    TARGET_CLIP,
    needs_neural_model,
    skip_unless_installed,
)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("quick")
# A shell's background job ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def spkd_home(monkeypatch):
    """An empty SPKD_HOME. pytest's own directories are too deep for a socket's path."""
    with TemporaryDirectory(prefix="spkd-") as directory:
        monkeypatch.setenv("SPKD_HOME", directory)
        yield Path(directory)


@pytest.fixture(scope="session")
def postgres_server():
    skip_unless_installed(POSTGRES_BIN_DIRECTORY, "PostgreSQL")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_store(postgres_server, monkeypatch):
    """Makes an empty PostgreSQL store the configured one."""
    monkeypatch.setenv("SPKD_STORE", postgres_server.url)
    postgres_server.reset_store()


@pytest.fixture(params=["sqlite", "postgres"])
def each_store(request):
    """Runs a test with an empty store of each dialect as the configured one."""
    if request.param == "postgres":
        request.getfixturevalue("postgres_store")


@pytest.fixture(scope="session")
def bundle():
    return load_bundle(BUNDLED_MODEL_PATH)


@pytest.fixture(scope="session")
def alice_store_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alice")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPKD_HOME", str(directory))
        Voices().enroll("alice", ENROLLMENT_CLIP)
    return directory / "speakers.db"


@pytest.fixture
def enrolled_alice(spkd_home, alice_store_path):
    """Enrolls the speaker of ENROLLMENT_CLIP and TARGET_CLIP as "alice"."""
    shutil.copy(alice_store_path, spkd_home)


@pytest.fixture
def start_daemon(spkd_home):
    """Starts a daemon with the given arguments, and waits for its first heartbeat."""
    daemons = []

    def start(*arguments):
        daemons.append(daemon := Daemon(spkd_home, *arguments))
        daemon.raw_client.wait_for(type="heartbeat")
        return daemon

    yield start
    for daemon in daemons:
        daemon.stop()


@pytest.fixture(scope="session")
def alice_neural_store_path(alice_store_path, tmp_path_factory):
    """The same store, with her neural embeddings cached."""
    path = Path(shutil.copy(alice_store_path, tmp_path_factory.mktemp("alice-neural")))
    Voices(path, neural=NEURAL_MODEL_PATH).verify("alice", TARGET_CLIP)
    return path


@pytest.fixture
def start_neural_daemon(enrolled_alice, alice_neural_store_path, start_daemon, spkd_home):
    def start(*arguments):
        daemon = start_daemon("--neural", NEURAL_MODEL_PATH, *arguments)
        wait_for_speaker_models(daemon.raw_client)
        return daemon

    shutil.copy(alice_neural_store_path, spkd_home)
    return start


@pytest.fixture(
    params=["start_daemon", pytest.param("start_neural_daemon", marks=needs_neural_model)],
    ids=["gmm", "neural"],
)
def start_each_daemon(request, enrolled_alice):
    """Runs a test without and with the neural check."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared_home(alice_store_path):
    with TemporaryDirectory(prefix="spkd-") as directory:
        shutil.copy(alice_store_path, directory)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SPKD_HOME", directory)
            daemon = Daemon(Path(directory))
        try:
            daemon.raw_client.wait_for(type="heartbeat")
            daemon.raw_client.close()
            yield Path(directory)
        finally:
            daemon.stop()


@pytest.fixture
def shared_daemon_client(spkd_home, shared_home, monkeypatch):
    """A RawClient of a daemon that knows alice. Tests share it, so they must end their streams."""
    monkeypatch.setenv("SPKD_HOME", str(shared_home))
    with closing(RawClient(shared_home)) as raw_client:
        yield raw_client


@pytest.fixture
def tag_alice(shared_daemon_client):
    """Gives the shared daemon's alice a tag for one test, and returns the tag."""
    assert shared_daemon_client.send_request("tag", speaker="alice", add=["fraud"])["ok"]
    yield "fraud"
    shared_daemon_client.send_request("tag", speaker="alice", remove=["fraud"])


@pytest.fixture
def microphone(monkeypatch):
    skip_unless_installed(shutil.which("pulseaudio"), "pulseaudio")
    with TemporaryDirectory(prefix="spkd-") as directory:
        virtual_microphone = VirtualMicrophone(Path(directory))
        for name, value in virtual_microphone.environment.items():
            monkeypatch.setenv(name, value)
        yield virtual_microphone
        virtual_microphone.stop()
