apiVersion: v2
name: gpuslice
description: Fractional GPU scheduling for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
