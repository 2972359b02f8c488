"""Reads, predicts and writes, as one would without Inferry: `score_file.py LIBRARY MODEL INPUT OUTPUT`."""

import sys

import joblib

library, file, source, target = sys.argv[1:]
model = joblib.load(file)
names = list(model.feature_names_in_)
if library == "pandas":
    import pandas as pd

    frame = pd.read_csv(source)
    pd.DataFrame({"id": frame["id"], "predict": model.predict(frame[names])}).to_csv(target, index=False)
else:
    import pyarrow.csv

    table = pyarrow.csv.read_csv(source)
    answers = model.predict(table.select(names).to_pandas())
    pyarrow.csv.write_csv(pyarrow.table({"id": table["id"], "predict": answers}), target)
