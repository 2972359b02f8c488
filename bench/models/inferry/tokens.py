from collections.abc import Iterator


def generate(prompt: str, count: int) -> Iterator[str]:
    for _ in range(count):
        yield prompt
