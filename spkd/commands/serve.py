import logging
import os
import sys
from pathlib import Path

import click
from msgspec.structs import replace

from spkd import settings
from spkd.commands import options, output
from spkd.daemon import server
from spkd.daemon.systemd import configure_logging
from spkd.errors import SpkdError
from spkd.results import validate_name
from spkd.storage.database import StoreUnavailableError
from spkd.storage.speaker_store import SpeakerStore, build_unknown_speaker_error


@click.command()
@options.microphone
@click.option(
    "--claim", metavar="NAME", help="Verify this speaker on --mic, instead of identifying among all."
)
@options.neural
@options.requests
@options.events
@click.option(
    "--config", type=options.FILE, help="The settings. [default: spkd.toml in the configuration directory]"
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics there.")
@click.option(
    "--workers",
    type=click.IntRange(1, settings.MAX_WORKER_COUNT),
    metavar="N",
    help="Spread the streams over N processes, one for each core. [default: 1]",
)
@click.option("--group", is_flag=True, help="Let the daemon's Unix group use the ipc sockets.")
def serve(
    mic: str | None, claim: str | None, config: Path | None, group: bool, **overrides: str | int | None
) -> None:
    """Run the daemon until it is interrupted. It opens no microphone unless asked."""
    effective_settings = replace(
        settings.load_settings(config), **{name: value for name, value in overrides.items() if value}
    )
    settings.pin_store_location(config)
    if claim is not None:
        if mic is None:
            raise click.UsageError("--claim applies to --mic; senders state their own claims.")
        claim = validate_name(claim, "speaker")
    if mic is not None:
        configured = effective_settings.microphones.get("mic", settings.MicrophoneSettings())
        microphone = settings.MicrophoneSettings(mic or configured.device, claim or configured.claim)
        effective_settings = replace(
            effective_settings, microphones=effective_settings.microphones | {"mic": microphone}
        )
    if group:
        effective_settings = replace(
            effective_settings, access=replace(effective_settings.access, group=True)
        )
    configure_logging()
    # Status 2 means that the user must act, and systemd does not restart the daemon after it.
    try:
        if claim is not None:
            with SpeakerStore() as store:
                if store.get_speaker(claim) is None:
                    raise build_unknown_speaker_error(claim)
        server.prepare_process(effective_settings, output.report_progress)
        if effective_settings.workers == 1:
            server.serve(effective_settings)
        else:
            from spkd.daemon.workers.parent import serve_with_workers

            serve_with_workers(effective_settings)
    except SpkdError as error:
        if error.code != "busy" and not isinstance(error, StoreUnavailableError):
            raise
        logging.error("%s", error)
        sys.exit(os.EX_TEMPFAIL)
    except OSError:
        raise
    except Exception:
        logging.exception("the daemon failed")
        sys.exit(os.EX_SOFTWARE)
