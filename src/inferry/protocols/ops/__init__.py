"""Routes for operators: metrics, the OpenAPI document, and gRPC health and reflection."""
