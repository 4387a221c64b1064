"""SGLang's gRPC scheduler service. It needs the `grpc` extra."""
