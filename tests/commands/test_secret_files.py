"""The bridges' password and token files."""

import pytest

from spkd.commands.bridge import _read_secret
from spkd.errors import SpkdError


@pytest.mark.parametrize("content", ["pass word", "\ufeffpass word\r\n", "pass word \n", "\npass word\n  \n"])
def test_whitespace_and_a_byte_order_mark_are_not_part_of_the_secret(tmp_path, content):
    (path := tmp_path / "secret").write_bytes(content.encode())
    assert _read_secret(path, "UNUSED") == "pass word"


@pytest.mark.parametrize("content", [b" \n", b"# broker\nhunter2\n", "hunter2".encode("utf-16")])
def test_a_file_without_exactly_one_line_of_text_is_refused(tmp_path, content):
    (path := tmp_path / "secret").write_bytes(content)
    with pytest.raises(SpkdError, match="on one line") as error_info:
        _read_secret(path, "UNUSED")
    assert "hunter2" not in str(error_info.value)
