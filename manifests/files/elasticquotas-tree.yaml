# The kind that Koordinator uses, so that either project's copy serves. Like theirs, it has no
# status subresource.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticquotas.scheduling.sigs.k8s.io
  annotations:
    # The API server asks this of every group under k8s.io.
    api-approved.kubernetes.io: https://github.com/kubernetes-sigs/scheduler-plugins/pull/52
spec:
  group: scheduling.sigs.k8s.io
  scope: Namespaced
  names:
    kind: ElasticQuota
    listKind: ElasticQuotaList
    plural: elasticquotas
    singular: elasticquota
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: '.metadata.labels.quota\.scheduling\.koordinator\.sh/parent'}
        - {name: Used, type: string, jsonPath: .status.used}
        - {name: Min, type: string, jsonPath: .spec.min}
        - {name: Max, type: string, jsonPath: .spec.max}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The GPUs that a team or a department is guaranteed, and may borrow up to.
          type: object
          properties:
            spec:
              type: object
              properties:
                min:
                  description: What the team can take back from those that borrow it.
                  type: object
                  additionalProperties: {x-kubernetes-int-or-string: true}
                max:
                  description: What the team never exceeds. A resource that is left out has no limit.
                  type: object
                  additionalProperties: {x-kubernetes-int-or-string: true}
            status:
              type: object
              properties:
                used:
                  description: What the bound pods of the team, or of those under it, have.
                  type: object
                  additionalProperties: {x-kubernetes-int-or-string: true}
