"""What torchrun starts on every rank: `python -m dist_train [CONFIG] [key=value ...]`."""

import sys
from pathlib import Path


def main() -> None:
    if len(sys.argv) == 1 or {"-h", "--help"} & set(sys.argv):
        print(
            "usage: torchrun ... -m dist_train [CONFIG] [key=value ...]\n`softexposure keys` lists the keys."
        )
        return
    from dist_train.config.parsing import parse
    from dist_train.runtime.interrupts import exit_statuses
    from dist_train.runtime.logs import log_to_stdout

    log_to_stdout()
    with exit_statuses():
        config = parse(sys.argv[1:])
        from dist_train.training.jobs import train

        train(config)


if __name__ == "__main__":
    # `python -m` puts the current folder first, where a user's `sharding.py` would hide our package.
    if Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
        del sys.path[0]
    main()
