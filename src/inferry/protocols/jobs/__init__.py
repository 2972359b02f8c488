"""The jobs API, over HTTP and gRPC."""
