"""Log settings and formats, Prometheus metrics and OpenTelemetry traces."""
