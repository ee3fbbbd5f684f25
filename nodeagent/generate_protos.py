"""Regenerate the gRPC messages and stubs from their .proto files. Needs the dev extra."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PROTOS = ROOT / "gpuslice_nodeagent" / "rpc"

if __name__ == "__main__":
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}"]
    outputs = [f"--python_out={ROOT}", f"--pyi_out={ROOT}", f"--grpc_python_out={ROOT}"]
    subprocess.run([*protoc, *outputs, *PROTOS.glob("*.proto")], check=True)
    for stub in PROTOS.glob("*_pb2.pyi"):
        # protoc leaves this generic bare, which strict mypy rejects.
        stub.write_text(stub.read_text().replace("_Mapping]", "_Mapping[str, object]]"))
