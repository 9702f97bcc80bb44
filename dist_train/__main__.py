"""What torchrun starts on every rank: `python -m dist_train [CONFIG] [key=value ...]`."""

import sys

from dist_train.arguments import parse
from dist_train.interrupts import exit_statuses


def main() -> None:
    if len(sys.argv) == 1 or {"-h", "--help"} & set(sys.argv):
        print(
            "usage: torchrun ... -m dist_train [CONFIG] [key=value ...]\n`softexposure keys` lists the keys."
        )
        return
    with exit_statuses():
        config = parse(sys.argv[1:])
        from dist_train.jobs import train

        train(config)


if __name__ == "__main__":
    main()
