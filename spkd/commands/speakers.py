import click

from spkd import protocol
from spkd.address import Address
from spkd.commands import options, output
from spkd.commands.operator_requests import execute_request
from spkd.results import validate_name


@click.command()
@click.argument("name", required=False)
@click.option("--tag", metavar="TAG", help="List only the speakers with this tag.")
@options.as_json
@options.address
def speakers(name: str | None, tag: str | None, as_json: bool, address: Address) -> None:
    """List who is enrolled, or NAME's recordings: locally or, with --requests, at that daemon."""
    if name is not None:
        if tag is not None:
            raise click.UsageError("Give NAME or --tag, not both.")
        _print_recordings(validate_name(name, "speaker"), as_json, address)
        return
    enrolled_speakers = execute_request(address, protocol.SpeakersRequest(tag), protocol.SpeakerList).speakers
    if as_json:
        output.print_json(enrolled_speakers)
    elif enrolled_speakers:
        rows = (
            (
                speaker.name,
                f"{speaker.speech:.0f} s",
                speaker.recordings,
                speaker.band,
                speaker.enrolled[:10],
                ", ".join(speaker.tags),
            )
            for speaker in enrolled_speakers
        )
        output.print_table(("name", "speech", "recordings", "band", "enrolled", "tags"), rows)
    elif tag is not None:
        click.echo(f"Nobody has the tag {tag}.")
    else:
        click.echo("Nobody is enrolled. Try `spkd enroll NAME --mic`.")


@click.command("tag")
@click.argument("name")
@click.argument("tags", metavar="TAG...", nargs=-1, required=True)
@click.option("--remove", is_flag=True, help="Remove these tags, instead of adding them.")
@options.address
def update_tags(name: str, tags: tuple[str, ...], remove: bool, address: Address) -> None:
    """Give NAME each TAG: locally or, with --requests, at that daemon."""
    name = validate_name(name, "speaker")
    request = protocol.TagRequest(name, remove=[*tags]) if remove else protocol.TagRequest(name, add=[*tags])
    current_tags = execute_request(address, request, protocol.TagList).tags
    click.echo(f"Tags of {name}: {', '.join(current_tags) or 'none'}.")


@click.command()
@click.argument("name")
@click.option("--recording", metavar="ID", help="Erase only this one, from `spkd speakers NAME`.")
@options.address
def forget(name: str, recording: str | None, address: Address) -> None:
    """Erase NAME's audio, voiceprint and history: locally or, with --requests, at that daemon."""
    name = validate_name(name, "speaker")
    if recording is None:
        execute_request(address, protocol.ForgetRequest(name), object)
        click.echo(f"Forgot {name}.")
    else:
        execute_request(address, protocol.ForgetRecordingRequest(speaker=name, recording=recording), object)
        click.echo(f"Erased recording {recording} of {name}.")


@click.command()
@click.argument("old_name", metavar="OLD")
@click.argument("new_name", metavar="NEW")
@options.address
def rename(old_name: str, new_name: str, address: Address) -> None:
    """Rename a speaker, in the history too: locally or, with --requests, at that daemon."""
    old_name, new_name = validate_name(old_name, "speaker"), validate_name(new_name, "speaker")
    execute_request(address, protocol.RenameRequest(speaker=old_name, new_name=new_name), object)
    click.echo(f"Renamed {old_name} to {new_name}.")


def _print_recordings(name: str, as_json: bool, address: Address) -> None:
    recordings = execute_request(address, protocol.RecordingsRequest(name), protocol.RecordingList).recordings
    if as_json:
        output.print_json(recordings)
    else:
        output.print_table(
            ("id", "speech"), ((recording.id, f"{recording.speech:.1f} s") for recording in recordings)
        )
