"""Ask the regression over GraphPipe about five patients that it has not seen: `python client.py [URI]`."""

import sys

from train import split

from inferry import graphpipe


def main(uri="http://127.0.0.1:8000"):
    about = graphpipe.metadata(uri)
    for each in about.inputs:
        print(f"{about.name} takes {each.name}: {each.type}{each.shape}")

    _, patients, _, progress = split()
    for predicted, measured in zip(graphpipe.execute(uri, patients[-5:]), progress[-5:], strict=True):
        print(f"predicted {predicted:.1f}, measured {measured:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
