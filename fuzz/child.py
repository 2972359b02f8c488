"""Fuzzes one target, in a process that libFuzzer ends: `python -m fuzz.child TARGET [LIBFUZZER ARGUMENT...]`."""

import sys

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["inferry"]):
        from fuzz.registry import load

        chosen = load()[sys.argv.pop(1)]
    atheris.Setup(sys.argv, chosen.run)
    atheris.Fuzz()
