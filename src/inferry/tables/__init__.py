"""Converts tables to a model's inputs, for `inferry batch` and for requests whose body is CSV or a workbook.

Every module except `layout` needs pyarrow, which comes with the `batch` extra.
"""
