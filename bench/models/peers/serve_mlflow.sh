#!/bin/sh
# Takes a model's folder, and the flags that the benchmark gives to every server.
exec mlflow models serve --model-uri "$1" --env-manager local --host 127.0.0.1 --port "${2#--http-port=}"
