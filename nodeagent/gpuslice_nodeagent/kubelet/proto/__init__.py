"""The kubelet's gRPC messages. After editing a .proto file, run nodeagent/generate_protos.py."""
