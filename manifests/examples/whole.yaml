# A whole card, in NVIDIA's spelling.
apiVersion: v1
kind: Pod
metadata:
  name: whole
  labels:
    gpuslice.io/convert-nvidia-gpu: "true"
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls /dev/nvidia*; env | grep GPUSLICE; sleep 3600"]
      resources:
        limits:
          nvidia.com/gpu: 1
