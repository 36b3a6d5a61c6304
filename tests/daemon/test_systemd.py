"""The units: checked, and then installed by the manual's own lines under a real manager."""

import json
import re
import socket

import pytest

from spkd.daemon.systemd import extend_timeout_on_progress
from spkd.utils.progress import report_no_progress

from helpers.daemon import write_config
from helpers.processes import CLI_COMMAND, CapturedProcess, run_cli, wait_until
from helpers.resources import HAS_ONNXRUNTIME
from helpers.systemd import (
    SYSTEM_UNIT,
    USER_UNIT,
    needs_analyze,
    read_documented_commands,
    run_systemd_analyze,
    start_systemd,
)

DEMO_DIRECTORY = "spkd/data/demo"
SYSTEM_SOCKETS = (
    "export SPKD_REQUESTS=ipc:///run/spkd/requests.sock SPKD_EVENTS=ipc:///run/spkd/events.sock\n"
)


@needs_analyze
@pytest.mark.parametrize(("unit", "scope"), [(SYSTEM_UNIT, "--system"), (USER_UNIT, "--user")])
def test_the_units_verify(spkd_home, unit, scope):
    assert run_systemd_analyze(spkd_home, scope, "verify", "--recursive-errors=no", unit) == ""


@needs_analyze
def test_the_system_unit_is_hardened(spkd_home):
    report = run_systemd_analyze(spkd_home, "security", "--offline=true", SYSTEM_UNIT)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0


def test_the_daemon_reports_ready_alive_and_stopping(start_daemon, spkd_home, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(spkd_home / "notify"))
        manager.settimeout(20)
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        daemon = start_daemon()
        assert [manager.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        assert daemon.stop() == 0
        assert (
            next(state for state in iter(lambda: manager.recv(99), 0) if b"WATCHDOG" not in state)
            == b"STOPPING=1"
        )


@pytest.mark.parametrize(
    "unit", sorted(SYSTEM_UNIT.parent.rglob("*.service")), ids=lambda unit: unit.parent.name
)
def test_no_unit_restarts_without_limit(unit):
    settings = dict(re.findall(r"^(\w+)=(.*)", unit.read_text(), re.MULTILINE))
    interval_seconds = 60 * int(settings["StartLimitIntervalSec"].removesuffix("min"))
    seconds_per_attempt = int(settings["RestartSec"]) + 10
    assert int(settings["StartLimitBurst"]) * seconds_per_attempt < interval_seconds


@pytest.mark.parametrize("unit", [SYSTEM_UNIT, USER_UNIT])
def test_a_bad_setting_exits_with_the_status_that_prevents_a_restart(spkd_home, unit):
    write_config(spkd_home, "lapse_seconds = 0")
    assert f"\nRestartPreventExitStatus={run_cli('serve').returncode}\n" in unit.read_text()


@pytest.mark.skipif(not HAS_ONNXRUNTIME, reason="without onnxruntime, nothing is downloaded")
def test_the_model_download_extends_the_start_timeout(spkd_home, monkeypatch):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        socket.create_server(("127.0.0.1", 0)) as unresponsive_hub,
    ):
        manager.bind(address := str(spkd_home / "notify"))
        manager.settimeout(20)
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unresponsive_hub.getsockname()[1]}")
        with CapturedProcess(*CLI_COMMAND, "serve", "--neural"):
            assert manager.recv(99).startswith(b"EXTEND_TIMEOUT_USEC=")
        for _ in extend_timeout_on_progress(report_no_progress)(range(2), "Downloading"):
            assert manager.recv(99).startswith(b"EXTEND_TIMEOUT_USEC=")


@pytest.fixture
def manager(tmp_path):
    with start_systemd(tmp_path) as systemd_manager:
        systemd_manager.run("install -d -o tester /home/tester")
        yield systemd_manager


def check_service(manager, scope, user, prologue=""):
    """Enrolls, verifies, and sees the watchdog replace a frozen daemon that then does the same."""
    owner = "tester" if scope == "--user" else "root"

    def run_json_command(command):
        return json.loads(manager.run(f"{prologue}spkd {command} --json", user).stdout)

    def get_property(name):
        return manager.run(f"systemctl {scope} show --value -p {name} spkd", owner).stdout.strip()

    manager.run(f"{prologue}spkd enroll alice {DEMO_DIRECTORY}/enroll.flac", user)
    before = run_json_command("status")
    assert (before["speakers"], get_property("NRestarts")) == (1, "0")
    manager.run(f"kill -STOP {get_property('MainPID')}")
    wait_until(
        lambda: get_property("NRestarts") == "1" and get_property("ActiveState") == "active", timeout=60
    )
    assert run_json_command("status")["instance"] != before["instance"]
    assert run_json_command(f"send {DEMO_DIRECTORY}/owner.flac --claim alice")["decision"] == "accept"
    manager.run(f"systemctl {scope} stop spkd", owner)
    assert get_property("Result") == "success"
    return before


def test_the_system_service_serves_its_group_and_is_restarted_when_frozen(manager):
    manager.run(f"USER=root\n{read_documented_commands(SYSTEM_UNIT)}")
    assert "no daemon" in manager.run(f"{SYSTEM_SOCKETS}spkd status", "tester", check=False).stderr
    manager.run("usermod -aG spkd tester")
    assert manager.run("ls /var/lib/spkd", "tester", check=False).returncode
    check_service(manager, "--system", "tester", SYSTEM_SOCKETS)
    assert "listening on ipc:///run/spkd/requests.sock" in manager.read_journal()


def test_the_system_service_can_use_tcp_metrics_and_workers(manager):
    settings = (
        'requests = "tcp://127.0.0.1:5570"\nmetrics = "127.0.0.1:9464"\nworkers = 2\n'
        '[access]\nsecret_key = "daemon.key_secret"\noperators = ["admin.key"]'
    )
    manager.run(f"""
        systemd-sysusers $PWD/systemd/sysusers.conf; cp systemd/spkd.service /etc/systemd/system
        mkdir /etc/spkd; cd /etc/spkd; echo '{settings}' > spkd.toml
        spkd keygen daemon; spkd keygen admin; chown spkd daemon.key_secret
        systemctl start spkd""")
    keys = "--server-key /etc/spkd/daemon.key --client-key /etc/spkd/admin.key_secret"
    assert manager.run(f"spkd speakers --json --requests tcp://127.0.0.1:5570 {keys}").stdout == "[]\n"
    manager.run("systemctl stop spkd")
    assert manager.run("systemctl show --value -p Result spkd").stdout == "success\n"


def test_the_user_service_shares_the_shells_speakers_and_is_restarted_when_frozen(manager):
    manager.run("systemctl start tester")
    manager.run(read_documented_commands(USER_UNIT), "tester")
    (microphone,) = check_service(manager, "--user", "tester")["streams"]
    assert microphone["stream"] == "mic"
    warnings = manager.run("journalctl --no-pager -o cat -p warning -t spkd").stdout
    assert warnings.startswith("microphone 'mic': ")
    assert "listening" not in warnings
