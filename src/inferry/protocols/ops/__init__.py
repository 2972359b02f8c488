"""Routes for operators: the console, metrics, the OpenAPI document, and gRPC health and reflection."""
