# The entries of scheduler.featureGates that are not passed to gpuslice's kube-scheduler.

# With these, kube-scheduler would place gangs itself, by trials that know nothing of cards.
# The extender reads the same PodGroups.
keptOff:
  - GenericWorkload
  # Those that depend on it.
  - CompositePodGroup
  - DRAWorkloadResourceClaims
  - GangScheduling
  - PodGroupPreemptionPolicy
  - TopologyAwareWorkloadScheduling
  - WorkloadAwarePreemption
  - WorkloadWithJob

# Kubernetes removes such a gate a few releases later, and then does not start if it is named.
lockedOnFrom:
  DRAAdminAccess: "1.36"
  DRAExtendedResource: "1.37"
  DRAPrioritizedList: "1.37"
  DRAResourceClaimDeviceStatus: "1.37"
  DynamicResourceAllocation: "1.35"
  InPlacePodVerticalScaling: "1.35"
  SchedulerQueueingHints: "1.34"
