import click

from spkd.client import Address, Client
from spkd.commands import options, output


@click.command()
@options.as_json
@options.address
def status(as_json: bool, address: Address) -> None:
    """Show the daemon's load and each stream's live decision."""
    with Client(address, timeout=3) as client:
        daemon_status = client.status()
    if as_json:
        output.print_json(daemon_status)
        return
    load = f"load {daemon_status.load:.0%}" + (" (overloaded)" if daemon_status.overloaded else "")
    enrolled = f"{daemon_status.speakers} enrolled" + (
        f" ({daemon_status.deriving} not ready)" if daemon_status.deriving else ""
    )
    click.echo(
        f"spkd {daemon_status.version}, up {daemon_status.uptime:.0f} s, model {daemon_status.model}, "
        f"{enrolled}, {len(daemon_status.streams)} streams, {load}, {daemon_status.dropped} drops"
    )
    if not daemon_status.store_current:
        click.echo("The speaker store cannot be read, so nobody is accepted; see the daemon's log.")
    if daemon_status.streams:
        columns = (
            "stream",
            "state",
            "decision",
            "speaker",
            "reason",
            "score",
            "speech",
            "lag",
            "dropped",
            "device",
            "trouble",
        )
        output.print_table(
            columns, ([getattr(stream, column) for column in columns] for stream in daemon_status.streams)
        )
