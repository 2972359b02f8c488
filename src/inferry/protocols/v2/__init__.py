"""The Open Inference Protocol over HTTP (`/v2`) and gRPC, with its `/generate` extension."""
