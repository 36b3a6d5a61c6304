"""The configuration file, as people write and save it."""

import re
import tomllib

import msgspec
import pytest

from spkd import settings
from spkd.errors import SpkdError
from spkd.settings import MicrophoneSettings, load_store_location

from helpers.processes import run_cli
from helpers.resources import REPOSITORY_ROOT

MANUAL = (REPOSITORY_ROOT / "docs/settings.md").read_text()
SAMPLE = """lapse_seconds = 5
[microphones."küche"]
device = "USB"
claim = "zoë"
[microphones.hall]
device = 2
"""


def load_content(spkd_home, content):
    (spkd_home / "spkd.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return settings.load_settings()


@pytest.mark.parametrize("saved", [SAMPLE, "\ufeff" + SAMPLE, SAMPLE.replace("\n", "\r\n"), SAMPLE.rstrip()])
def test_a_file_means_the_same_however_it_was_saved(spkd_home, saved):
    loaded = load_content(spkd_home, saved)
    assert loaded.lapse_seconds == 5
    assert loaded.microphones == {"küche": MicrophoneSettings("USB", "zoë"), "hall": MicrophoneSettings(2)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lapse = 3", "unknown key 'lapse'; the keys there are false_accept_rate, "),
        ("[limits]\nlapse_seconds = 3", "'limits.lapse_seconds'; the keys there are message_bytes, streams"),
        ("[microphones.hall]\ndevise = 1", "'microphones.hall.devise'; the keys there are device, claim"),
        (
            "[microphones.hall]\ndevice = 1.5",
            "microphones.hall.device cannot be 1.5; give text in quotes or a whole",
        ),
        ('[microphones]\ndevice = "USB"', "give a table headed [microphones.device]"),
        ("[[microphones]]", "give tables headed [microphones.NAME]"),
        ('[microphones."a/b"]', "'a/b' cannot name a stream"),
        ('[microphones.hall]\nclaim = ""', "'' cannot name a speaker"),
        ("false_accept_rate = 1", "false_accept_rate cannot be 1; give a number from 1e-06 to 0.2"),
        ("false_accept_rate = nan", "false_accept_rate cannot be nan"),
        ('lapse_seconds = "10"', "lapse_seconds cannot be '10'; give a number from 0.5 to 3600"),
        ("[limits]\nstreams = 0", "limits.streams cannot be 0; give a whole number from 1 to"),
        ('[access]\nclients = "hall.key"', "access.clients cannot be 'hall.key'; give a list"),
        ('[access]\ngroup = "no"', "access.group cannot be 'no'; give true or false"),
        (
            "lapse_seconds = 2,5",
            "not valid TOML: Expected newline or end of document after a statement (at line 1",
        ),
        (SAMPLE.encode("utf-16"), "save it as UTF-8"),
        (SAMPLE.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(spkd_home, content, message):
    with pytest.raises(SpkdError, match=rf"spkd\.toml.*{re.escape(message)}"):
        load_content(spkd_home, content)


def test_only_an_explicit_file_must_exist(spkd_home):
    assert settings.load_settings() == settings.Settings()
    result = run_cli("serve", "--config", spkd_home / "missing.toml")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "missing.toml" in result.stderr


def test_a_neural_model_is_found_beside_the_file(spkd_home):
    assert load_content(spkd_home, 'neural = "model.onnx"').neural == f"{spkd_home}/model.onnx"


def test_keys_are_found_beside_the_file(spkd_home):
    access = load_content(
        spkd_home, '[access]\nsecret_key = "a"\nclients = ["/b", "~/c"]\noperators = ["d/e"]'
    ).access
    assert (access.secret_key, access.clients, access.operators) == (
        f"{spkd_home}/a",
        ["/b", "~/c"],
        [f"{spkd_home}/d/e"],
    )


@pytest.mark.parametrize(
    "table",
    [
        settings.Settings,
        settings.LimitSettings,
        settings.AccessSettings,
        settings.HistorySettings,
        MicrophoneSettings,
    ],
)
def test_the_manual_has_every_key_with_its_default(table):
    for field in msgspec.structs.fields(table):
        if isinstance(field.default, int | float):
            documented_value = re.search(rf"\| `{field.name}` \| (\S+) ", MANUAL)[1]
            assert tomllib.loads(f"value = {documented_value}")["value"] == field.default
        else:
            assert re.search(rf"[`\[]{field.name}[`.\]]", MANUAL)


def test_the_manuals_examples_load(spkd_home):
    examples = re.findall(
        r"```toml\n(.*?)```", MANUAL + (REPOSITORY_ROOT / "docs/service.md").read_text(), re.DOTALL
    )
    assert examples
    assert settings.Settings() not in [load_content(spkd_home, example) for example in examples]


def test_the_store_comes_from_the_environment_then_the_file_then_the_default(spkd_home, monkeypatch):
    assert load_store_location() == spkd_home / "speakers.db"
    (spkd_home / "spkd.toml").write_text('store = "stores/site.db"')
    assert load_store_location() == spkd_home / "stores/site.db"
    (spkd_home / "other.toml").write_text("")
    assert load_store_location(spkd_home / "other.toml") == spkd_home / "speakers.db"
    monkeypatch.setenv("SPKD_STORE", url := "postgresql://spkd:secret@[::1]:5432,standby/db?sslmode=require")
    assert (load_store_location().text, "secret" in repr(load_store_location())) == (url, False)


def test_a_url_of_the_wrong_type_is_not_shown(spkd_home):
    (spkd_home / "spkd.toml").write_text('store = ["postgresql://spkd:secret@host/db"]')
    with pytest.raises(SpkdError, match="store cannot be of type list;"):
        load_store_location()
