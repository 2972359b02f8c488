"""HTTP/1.1, HTTP/2 and gRPC framing behind one `Exchange` interface. This package knows nothing about models."""
