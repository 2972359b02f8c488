"""GraphPipe: its routes, its FlatBuffers messages, and the client that `inferry.graphpipe` exports."""
