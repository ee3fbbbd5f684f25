# What gpuslice knows of each release of kube-scheduler.

# A later one may have new filters, so the extender then leaves every node to its judgement.
filtersKnownUntil: "1.36"

# The rest are the entries of scheduler.featureGates that are not passed to it.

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
