# 30% of one card's compute and memory.
apiVersion: v1
kind: Pod
metadata:
  name: share
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "env | grep -e NVIDIA -e GPUSLICE; sleep 3600"]
      resources:
        limits:
          koordinator.sh/gpu: 30
