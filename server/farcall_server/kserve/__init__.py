"""The Open Inference Protocol (KServe v2), so that existing clients can call published models."""
