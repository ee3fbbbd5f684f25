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
      command: [sh, -c, "env | grep -e NVIDIA -e GPUSLICE; sleep 3600"]
      resources:
        limits:
          nvidia.com/gpu: 1
