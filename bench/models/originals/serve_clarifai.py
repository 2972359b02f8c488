"""What the SDK's `start_servicer` builds, but on loopback: that one listens on every interface."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from clarifai.runners.models.model_servicer import ModelServicer
from clarifai_grpc.grpc.api import service_pb2_grpc
from clarifai_protocol.utils.grpc_server import GRPCServer
from shout import Shout

parser = argparse.ArgumentParser()
parser.add_argument("--grpc-port")
parser.add_argument("--threads", type=int)
arguments, _ = parser.parse_known_args()
# The queue has room for every client. At the SDK's default of 10, some would be refused.
server = GRPCServer(ThreadPoolExecutor(arguments.threads), 1 << 30, 1000)
server.add_port_to_server(f"127.0.0.1:{arguments.grpc_port}", False)
service_pb2_grpc.add_V2Servicer_to_server(ModelServicer(Shout()), server)
server.start()
server.wait_for_termination()
