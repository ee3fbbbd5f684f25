# As gpuslice scheduler-config prints it, but every pod of this scheduler goes to the extender.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  qps: 1000
  burst: 1000
leaderElection:
  leaderElect: true
  resourceNamespace: {{ .Release.Namespace | quote }}
  resourceName: gpuslice-scheduler
percentageOfNodesToScore: {{ dig "percentageOfNodesToScore" 8 .Values.scheduler }}
profiles:
- schedulerName: gpuslice
  plugins:
    score:
      disabled:
      - name: NodeResourcesFit
      - name: NodeResourcesBalancedAllocation
      - name: ImageLocality
  pluginConfig:
  - name: PodTopologySpread
    args:
      defaultingType: List
      defaultConstraints: []
extenders:
- urlPrefix: http://127.0.0.1:8888
  filterVerb: filter?pick=best
  prioritizeVerb: prioritize
  bindVerb: bind
  preemptVerb: preempt
  weight: 1
  nodeCacheCapable: true
  ignorable: false
  httpTimeout: 300s
