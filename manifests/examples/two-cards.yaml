# 10Gi on each of two cards. Amounts are totals.
apiVersion: v1
kind: Pod
metadata:
  name: two-cards
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/nvidia*; env | grep GPUSLICE; sleep 3600"]
      resources:
        limits:
          koordinator.sh/gpu.shared: 2
          koordinator.sh/gpu-memory: 20Gi
