"""The console in Chromium, against a real daemon, with a WAV file as the microphone."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import soundfile
from playwright.sync_api import expect

from spkd.client import Audio, Client
from spkd.library import Voices
from spkd.storage.speaker_store import SpeakerStore

from helpers.console import launch_chromium, run_console
from helpers.daemon import BYTES_PER_SECOND, TARGET_PCM, stream_in_realtime, write_config
from helpers.history import HISTORY_CONFIG, list_records, record_commands
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, TARGET_CLIP, load_samples
from helpers.store import list_names

HTML_NAME = """<img src=x onerror="alert(1)"><b>&amp;'"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    path = tmp_path_factory.mktemp("microphone") / "microphone.wav"
    soundfile.write(path, load_samples(TARGET_CLIP), 16000)
    with launch_chromium(path) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on an uncaught exception, a script's dialog or a violation of the security policy."""
    problems = []
    with browser.new_context() as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on(
            "console", lambda message: "Security Policy" in message.text and problems.append(message.text)
        )
        yield page
    assert problems == []


@pytest.fixture
def daemon(browser, spkd_home, start_daemon):
    write_config(spkd_home, HISTORY_CONFIG)
    return start_daemon()


@contextmanager
def serve_foreign_page(directory):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def open_page(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def count_recordings(name):
    with SpeakerStore() as store:
        return len(store.list_recordings(name))


def test_enroll_accept_withdraw_correct_and_forget(daemon, page, spkd_home):
    with run_console() as url, Client(timeout=30) as client:
        requested_urls, dialog = [], page.get_by_role("dialog")
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(url)
        open_page(page, "Go to Speakers")
        assert "token" not in page.url

        page.get_by_role("button", name="Enroll a speaker").press("Enter")
        page.keyboard.type("alice")
        click_button(dialog, "Record")
        expect(dialog).to_contain_text("dB")
        expect(dialog).to_contain_text("more is best")
        page.keyboard.press("Enter")  # Finish has the focus
        expect(page.get_by_text("alice is enrolled")).to_be_visible()

        open_page(page, "Live")
        card = page.get_by_role("article", name="hall")
        with stream_in_realtime(spkd_home, "hall"):
            expect(card).to_contain_text("alice is talking")
            expect(card).to_contain_text("Accept above")
            expect(card).to_contain_text("dB")
        expect(card).to_contain_text("No audio")
        expect(card).not_to_contain_text("is talking")

        (record,) = record_commands(
            client, "kitchen", [TARGET_PCM[BYTES_PER_SECOND : BYTES_PER_SECOND * 18 // 10]]
        )
        open_page(page, "History")
        page.get_by_label("Stream").select_option("kitchen")
        row = page.get_by_role("main").get_by_role("listitem").filter(has_text="kitchen")
        click_button(row, f"Play record {record.id}")
        row.get_by_role("button", name="Too short").click()
        expect(row).to_contain_text("Too little speech")
        click_button(row, "Who was this?")
        click_button(dialog, "That was alice")
        expect(row).to_contain_text("Corrected")
        assert count_recordings("alice") == 2
        click_button(page, "Undo")
        expect(row).to_contain_text("Too short")
        assert count_recordings("alice") == 1

        open_page(page, "Speakers")
        page.locator("summary").click()
        click_button(page, "Play recording 1")
        expect(page.get_by_role("button", name="Play recording 1", pressed=True)).to_be_visible()
        click_button(page, "Forget")
        page.keyboard.press("Enter")  # Cancel has the focus
        assert list_names() == ["alice"]
        click_button(page, "Forget")
        click_button(dialog, "Forget")
        expect(page.get_by_text("Nobody is enrolled yet")).to_be_visible()
        assert list_names() == list_records(client, speaker="alice") == []

        daemon.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("no daemon answers", ignore_case=True)
        origin = url.partition("/#")[0]
        assert all(requested.removeprefix("blob:").startswith(origin) for requested in requested_urls)


def test_a_tag_from_the_console_raises_an_alert_in_live_and_history(enrolled_alice, daemon, page):
    with run_console() as url, Client(timeout=30) as client:
        page.goto(url)
        open_page(page, "Speakers")
        page.locator("summary").click()
        click_button(page, "Tags")
        page.get_by_label("Tags, one on each line").fill("fraud\n\n<b>")
        click_button(page, "Save")
        expect(page.locator("summary .tag")).to_have_text(["<b>", "fraud"])

        client.send(Audio("call", rate=16000, watchlist="fraud"), load_samples(ENROLLMENT_CLIP)[:160_000])
        client.sync("call")
        open_page(page, "Live")
        expect(page.get_by_role("article", name="call")).to_contain_text("Watch list: alice")
        open_page(page, "History")
        expect(page.get_by_role("listitem").filter(has_text="Watch list: alice")).to_contain_text("call")


def test_html_names_a_missing_token_and_a_foreign_origin_do_no_harm(enrolled_alice, daemon, page, tmp_path):
    Voices().enroll("alice", TARGET_CLIP, existing="add")  # so that the microphone is accepted quickly
    with run_console() as url, Client(timeout=30) as client, serve_foreign_page(tmp_path) as foreign_url:
        base_url, _, token = url.partition("#token=")
        dialog = page.get_by_role("dialog")

        # Even with the token, another origin can neither read nor change anything.
        page.goto(foreign_url)
        outcomes = page.evaluate(
            """([url, token]) => Promise.allSettled(["cors", "no-cors"].map((mode) => fetch(url, {
                method: "POST", mode, headers: {Authorization: `Bearer ${token}`},
                body: JSON.stringify({op: "forget", speaker: "alice"}),
            }))).then((results) => results.map((result) => result.status))""",
            [f"{base_url}api/request", token],
        )
        assert (outcomes, list_names()) == (["rejected"] * 2, ["alice"])

        page.goto(f"{base_url}#speakers")
        page.get_by_label("Access token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("The token is wrong")).to_be_visible()
        assert "alice" not in page.content()
        page.get_by_label("Access token").fill(token)
        page.keyboard.press("Enter")

        page.locator("summary").click()
        click_button(page, "Rename")
        dialog.get_by_label("Name").fill(HTML_NAME)
        page.keyboard.press("Enter")
        expect(page.locator("summary")).to_contain_text(HTML_NAME)

        click_button(page, "Enroll a speaker")
        dialog.get_by_label("Name").fill(HTML_NAME)
        for file, message in ((__file__, "cannot decode"), (IMPOSTOR_CLIP, "is already enrolled")):
            dialog.locator("[type=file]").set_input_files(file)
            expect(dialog.get_by_role("alert")).to_contain_text(message)
        dialog.get_by_label("Name").fill("bob")
        dialog.locator("[type=file]").set_input_files(IMPOSTOR_CLIP)
        expect(page.get_by_text("bob is enrolled")).to_be_visible()

        click_button(page, "Try a voice")
        click_button(dialog, "Record")
        expect(dialog.locator("strong")).to_have_text(HTML_NAME)
        page.keyboard.press("Escape")

        page.locator("summary").first.click()
        click_button(page.locator("details", has_text="onerror").first, "Add a recording")
        dialog.locator("[type=file]").set_input_files(IMPOSTOR_CLIP)
        expect(page.get_by_role("dialog", name="Is this all one person?")).to_contain_text(
            "Nothing was stored"
        )
        assert count_recordings(HTML_NAME) == 2
        record_commands(client, HTML_NAME, [TARGET_PCM])
        click_button(page, "Enroll anyway")
        expect(page.locator("summary").first).to_contain_text("3\u00a0recordings")

        open_page(page, "History")
        expect(page.get_by_role("listitem").get_by_text(HTML_NAME, exact=True).first).to_be_visible()
        assert page.locator("main img, main b").count() == 0
