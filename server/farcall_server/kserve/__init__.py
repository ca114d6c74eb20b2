"""The Open Inference Protocol (KServe v2), so that existing clients can call published models.

`inference` and `descriptions` do the work. The gRPC service here and the routes in `http` are
codecs over those two.
"""
