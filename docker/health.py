#!/opt/farcall/bin/python
"""The image's health check. The health port has no TLS, so this needs no certificate."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

address = f"127.0.0.1:{os.environ['FARCALL_HEALTH_PORT']}"
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 3)
    except grpc.RpcError as error:
        sys.exit(error.details())
if reply.status != reply.SERVING:
    sys.exit("the server is shutting down")
