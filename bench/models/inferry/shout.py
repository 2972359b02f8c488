import inferry


@inferry.batched
def predict(text: list[str]) -> list[str]:
    return [each.upper() for each in text]
