# 30% of one card's compute and memory.
apiVersion: v1
kind: Pod
metadata:
  name: share
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/nvidia*; env | grep GPUSLICE; sleep 3600"]
      resources:
        limits:
          koordinator.sh/gpu: 30
