"""The plantwatch application: inputs, monitoring, storage, services, stream processing, reports, web and CLI."""
