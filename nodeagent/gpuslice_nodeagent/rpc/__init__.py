"""gRPC with the kubelet and the runtime. nodeagent/generate_protos.py writes the *_pb2* files."""
