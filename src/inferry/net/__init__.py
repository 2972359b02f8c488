"""HTTP/1.1, HTTP/2 and gRPC framing behind one exchange interface. Knows no model."""
