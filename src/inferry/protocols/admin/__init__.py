"""The management API, under `/admin/v1` and over gRPC."""
