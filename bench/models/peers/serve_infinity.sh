#!/bin/sh
# Takes infinity's own flags as one argument, and the flags that the benchmark gives to every server.
exec infinity_emb v2 $1 --device cpu --no-model-warmup --log-level error --host 127.0.0.1 --port "${2#--http-port=}"
