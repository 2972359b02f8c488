"""The route table, access control and middleware. Every HTTP request and gRPC call passes through here."""
