"""Tables of users, as a model's inputs: for `inferry batch` and for a request whose body is CSV or a workbook.

All but `layout` need pyarrow, of the `batch` extra.
"""
