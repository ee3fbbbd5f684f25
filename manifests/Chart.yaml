apiVersion: v2
name: gpuslice
description: Fractional GPU scheduling for Kubernetes
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.31.0-0"
