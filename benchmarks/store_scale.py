"""Times the commands that change one speaker, on a small store and on a large one.

    python benchmarks/store_scale.py SMALL LARGE [--count 100000] [--repeats 7]

SMALL and LARGE are files or PostgreSQL URLs. They are filled to 100 and to --count speakers by
`synthetic_store.py`, at 200 kB each, and kept for the next run.
"""

import argparse
import os
from collections import defaultdict
from statistics import median

from load_generator import CLI_COMMAND, time_command, use_temporary_home
from synthetic_store import adapt_source_models, fill_store

from spkd import paths
from spkd.models.loading import load_bundle
from spkd.storage.speaker_store import SpeakerStore

SMALL_SPEAKER_COUNT = 100
DEMO_DIRECTORY = paths.BUNDLED_DIRECTORY / "demo"
COMMANDS = (
    ("enroll", "benchmark", DEMO_DIRECTORY / "enroll.flac", "--replace"),
    ("speakers", "benchmark"),
    ("rename", "benchmark", "benchmark-renamed"),
    ("forget", "benchmark-renamed"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("small")
    parser.add_argument("large")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=7)
    arguments, bundle = parser.parse_args(), load_bundle()
    stores = {SMALL_SPEAKER_COUNT: arguments.small, arguments.count: arguments.large}
    sources = adapt_source_models(bundle, [DEMO_DIRECTORY / "stranger.flac"])
    for count, location in stores.items():
        with SpeakerStore(paths.parse_store_location(location)) as store:
            fill_store(store, bundle, sources, count)

    timings = defaultdict(list)
    for _ in range(arguments.repeats):
        for count, location in stores.items():  # interleaved, so that other load affects both
            os.environ["SPKD_STORE"] = location
            for command in COMMANDS:
                timings[command[0], count].append(time_command((*CLI_COMMAND, *command)))
    print(f"Medians at {SMALL_SPEAKER_COUNT} and {arguments.count:,} speakers, and their ratio")
    for name, *_ in COMMANDS:
        for index, clock in enumerate(("wall", "CPU")):
            small, large = (median(timing[index] for timing in timings[name, count]) for count in stores)
            print(f"{name:9}{clock:5}{small:7.2f} s{large:7.2f} s{large / small:7.2f}")


if __name__ == "__main__":
    with use_temporary_home():
        main()
