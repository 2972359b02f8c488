"""Tells schemathesis of the refusals that no JSON Schema can foresee. Any other mismatch fails its run."""

import re

import schemathesis
from schemathesis.core.failures import ServerError
from schemathesis.openapi.checks import RejectedPositiveData

#: A request may ask to wait for no more than a microsecond.
OUT_OF_TIME = "Request timeout expired|cannot meet this request's deadline"
#: Patterns of a path and of an error.
BEYOND_SCHEMAS = [
    # To JSON Schema, 1.0 is a whole number.
    ("", r"expected a whole number.*, got [\d.e+]+$|Expected `int`, got `float`"),
    # A tensor's data must agree with its shape, its datatype and the other tensors.
    ("/infer", r"values for shape|at most \d+ elements|rows, as in|batch-size must be|got it twice|nested as"),
    # Lists must be even, and the elements of a tensor or a column must be of one type.
    ("/infer|anything|table|named", r"at element \d+$|lists of equal length|expected \w+, got BYTES"),
    # A tabular model reads a string as a number, and takes an unknown key beside an absent column for a misspelling.
    ("named:predict", "expected a number, got '|while the model's column"),
    # A string may have to hold a file, or JSON.
    ("picture", "expected an image|expected a file's bytes|URL"),
    ("tree/infer", r"(^|from 0\): )input '\w+': "),
    # A model that returns a dict names its outputs only when it runs.
    ("another", "unexpected inference output"),
]


@schemathesis.hook
def filter_failure(context, failure, case, response):
    if isinstance(failure, ServerError):
        return not (response.status_code in (503, 504) and re.search(OUT_OF_TIME, response.text))
    if isinstance(failure, RejectedPositiveData):
        error = response.json()["error"]
        return not any(re.search(path, case.path) and re.search(text, error) for path, text in BEYOND_SCHEMAS)
    return True
