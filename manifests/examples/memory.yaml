# 8Gi of memory and a quarter of the compute, on an A100 or H100.
apiVersion: v1
kind: Pod
metadata:
  name: memory
  annotations:
    gpuslice.io/include-models: A100,H100
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/nvidia*; env | grep GPUSLICE; sleep 3600"]
      resources:
        limits:
          koordinator.sh/gpu-memory: 8Gi
          koordinator.sh/gpu-core: 25
