from datetime import datetime
from typing import get_args

import click
from msgspec.structs import replace

from spkd import protocol
from spkd.address import Address
from spkd.commands import options, output
from spkd.commands.operator_requests import execute_request
from spkd.results import Decision, HistoryRecord, validate_name

DEFAULT_TABLE_ROW_COUNT = 50
COLUMNS = (
    "id",
    "time",
    "stream",
    "result",
    "speaker",
    "reason",
    "best match",
    "threshold",
    "speech",
    "audio",
)


@click.command()
@click.argument("record_ids", metavar="[ID]...", nargs=-1, type=click.IntRange(1))
@click.option("--stream", metavar="ID", help="Only this stream's records.")
@click.option("--speaker", metavar="NAME", help="Only those that are, or may be, about this speaker.")
@click.option("--decision", type=click.Choice(get_args(Decision.__value__)), help="Only these verdicts.")
@click.option(
    "--limit", type=click.IntRange(1), help=f"[default: {DEFAULT_TABLE_ROW_COUNT}; with --json, all]"
)
@click.option("--groups", is_flag=True, help="Instead, group the unlabelled audio by voice.")
@click.option("--undo", is_flag=True, help="Instead, undo the corrections of the records ID...")
@options.as_json
@options.address
def history(
    record_ids: tuple[int, ...],
    stream: str | None,
    speaker: str | None,
    decision: Decision | None,
    limit: int | None,
    groups: bool,
    undo: bool,
    as_json: bool,
    address: Address,
) -> None:
    """List what the daemon has recorded, newest first: locally or, with --requests, at that daemon.

    `spkd enroll NAME --from-history ID...` corrects records.
    """
    if undo != bool(record_ids):
        raise click.UsageError("Give --undo and record ids together.")
    if (groups or undo) and (stream or speaker or decision or limit or (groups and undo)):
        raise click.UsageError("--groups and --undo each take no filter, and exclude each other.")
    if undo:
        execute_request(address, protocol.UndoCorrectionRequest(list(record_ids)), object)
        click.echo(f"Undid the correction of {', '.join(map(str, record_ids))}.")
    elif groups:
        _print_groups(address, as_json)
    else:
        request = protocol.HistoryRequest(
            stream=stream and validate_name(stream, "stream"),
            speaker=speaker and validate_name(speaker, "speaker"),
            decision=decision,
        )
        _print_records(
            _fetch_records(address, request, limit or (None if as_json else DEFAULT_TABLE_ROW_COUNT)), as_json
        )


def _fetch_records(
    address: Address, request: protocol.HistoryRequest, limit: int | None
) -> protocol.HistoryPage:
    records: list[HistoryRecord] = []
    while True:
        page_size = min(
            protocol.MAX_HISTORY_PAGE_SIZE, limit - len(records) if limit else protocol.MAX_HISTORY_PAGE_SIZE
        )
        page_request = replace(request, limit=page_size, before=records[-1].id if records else None)
        page = execute_request(address, page_request, protocol.HistoryPage)
        records += page.records
        if len(page.records) < page_size or len(records) == limit:
            return replace(page, records=records)


def _print_records(page: protocol.HistoryPage, as_json: bool) -> None:
    if as_json:
        output.print_json(page.records)
    elif page.records:
        output.print_table(COLUMNS, map(_format_row, page.records))
    elif page.days:
        click.echo("There are no such records.")
    else:
        click.echo("The history is off. Set `days` under [history] in spkd.toml, and restart the daemon.")


def _print_groups(address: Address, as_json: bool) -> None:
    groups = execute_request(address, protocol.HistoryGroupsRequest(), protocol.HistoryGroups).groups
    if as_json:
        output.print_json(groups)
    elif groups:
        rows = (
            (
                number,
                f"{sum(record.speech for record in group):.1f} s",
                " ".join(str(record.id) for record in group),
            )
            for number, group in enumerate(groups, 1)
        )
        output.print_table(("voice", "speech", "ids"), rows)
    else:
        click.echo("The history has no unlabelled audio.")


def _format_row(record: HistoryRecord) -> tuple[object, ...]:
    is_verdict = record.kind in ("stream", "turn")
    best_match = record.alerts[0] if record.kind == "alert" and record.alerts else record.best_match
    return (
        record.id,
        f"{datetime.fromisoformat(record.time).astimezone():%Y-%m-%d %H:%M:%S}",
        record.stream,
        record.decision if is_verdict else record.kind,
        f"{record.corrected} (corrected)" if record.corrected else record.speaker,
        record.reason if is_verdict else record.previous_name and f"was {record.previous_name}",
        best_match and f"{best_match.speaker} {best_match.score:+.1f}",
        None if record.threshold is None or not is_verdict else f"{record.threshold:+.1f}",
        f"{record.speech:.1f} s" if record.speech else None,
        f"{record.audio:.1f} s" if record.audio else None,
    )
