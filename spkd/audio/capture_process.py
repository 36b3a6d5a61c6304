"""The child process that talks to PortAudio, which can hang indefinitely and must then be killed.

It writes one line of JSON: the input devices, or an error, or the opened device and its format. The last is
followed by packets of one period each, prefixed by a byte that says whether an overflow preceded them.
"""

import json
import os
import signal
import sys
from typing import Any

PERIOD_SECONDS = 0.24
"""One block, since every wake-up costs both processes far more than its audio does."""


def _write_header(header: object) -> None:
    print(json.dumps(header), flush=True)


def _list_input_devices(sounddevice: Any) -> list[dict[str, object]]:
    default_index = sounddevice.default.device[0]
    return [
        {
            "number": device["index"],
            "name": device["name"],
            "channels": device["max_input_channels"],
            "rate": round(device["default_samplerate"]),
            "default": device["index"] == default_index,
        }
        for device in sounddevice.query_devices()
        if device["max_input_channels"]
    ]


def _capture_audio(sounddevice: Any, device_query: str) -> None:
    device = sounddevice.query_devices(
        int(device_query) if device_query.isdecimal() else device_query or None, "input"
    )
    # Two channels where there are two: on many interfaces the first one is unconnected.
    stream_options = {
        "device": device["index"],
        "channels": min(2, device["max_input_channels"]),
        "dtype": "int16",
    }
    try:
        sounddevice.check_input_settings(samplerate=(rate := 16000), **stream_options)
    except sounddevice.PortAudioError:
        rate = round(device["default_samplerate"])
    period_frames = round(PERIOD_SECONDS * rate)
    with sounddevice.RawInputStream(
        rate, period_frames, latency=2 * PERIOD_SECONDS, **stream_options
    ) as stream:
        _write_header(
            {
                "device": device["name"],
                "rate": rate,
                "channels": stream_options["channels"],
                "period_frames": period_frames,
            }
        )
        while True:
            try:
                samples, overflowed = stream.read(period_frames)
                sys.stdout.buffer.write(bytes([overflowed]) + samples[:])
                sys.stdout.buffer.flush()
            except sounddevice.PortAudioError, OSError:
                os._exit(1)  # closing a broken stream may hang


def main(action: str, device: str = "") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    # Audio libraries print to stdout, which must not corrupt the samples.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        import sounddevice
    except OSError:
        return _write_header(
            {"error": "PortAudio is not installed; on Debian, run `apt install libportaudio2`"}
        )
    try:
        return (
            _write_header({"devices": _list_input_devices(sounddevice)})
            if action == "list"
            else _capture_audio(sounddevice, device)
        )
    except (sounddevice.PortAudioError, ValueError) as error:
        cause = " ".join(str(error).split())
        return _write_header(
            {"error": f"cannot open {device or 'the default microphone'} ({cause}); see `spkd devices`"}
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
