"""The port that the image's health check and Kubernetes' probes use."""

import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import farcall
from tests.support.servers import Server


@pytest.mark.slow
def test_the_health_port_serves_health_and_nothing_else():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    address = f"127.0.0.1:{port}"
    with (
        Server(health_port=port),
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
        assert reply.status == reply.SERVING
        with pytest.raises(farcall.Unavailable, match="no farcall server"):
            farcall.connect(address)
