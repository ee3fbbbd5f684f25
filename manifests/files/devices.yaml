# Field for field the shape of Koordinator's Device, so that either project's CRD serves both.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: devices.scheduling.koordinator.sh
spec:
  group: scheduling.koordinator.sh
  scope: Cluster
  names: {kind: Device, listKind: DeviceList, plural: devices, singular: device}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The cards of the node with the same name.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                devices:
                  type: array
                  items:
                    type: object
                    required: [health]
                    properties:
                      type: {type: string, description: "gpuslice reads only entries of type gpu."}
                      id: {type: string, description: The card's UUID.}
                      minor: {type: integer, format: int32, description: The N of /dev/nvidiaN.}
                      moduleID: {type: integer, format: int32}
                      health: {type: boolean, default: false}
                      labels: {type: object, additionalProperties: {type: string}}
                      resources:
                        description: What the card offers when idle.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          anyOf: [{type: integer}, {type: string}]
                          pattern: '^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                      topology:
                        type: object
                        required: [socketID, nodeID, pcieID]
                        properties:
                          socketID: {type: integer, format: int32}
                          nodeID: {type: integer, format: int32, description: NUMA node or -1.}
                          pcieID: {type: string}
                          busID: {type: string}
                      vfGroups:
                        type: array
                        items:
                          type: object
                          properties:
                            labels: {type: object, additionalProperties: {type: string}}
                            vfs:
                              type: array
                              items:
                                type: object
                                required: [minor]
                                properties:
                                  minor: {type: integer, format: int32}
                                  busID: {type: string}
                      conditions:
                        type: array
                        items:
                          type: object
                          required: [type, status, reason, message, lastTransitionTime]
                          properties:
                            type: {type: string, maxLength: 316}
                            status: {type: string, enum: ["True", "False", "Unknown"]}
                            reason: {type: string, minLength: 1, maxLength: 1024}
                            message: {type: string, maxLength: 32768}
                            lastTransitionTime: {type: string, format: date-time}
                            observedGeneration: {type: integer, format: int64, minimum: 0}
            status:
              type: object
              properties:
                allocations:
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      entries:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            namespace: {type: string}
                            uuid: {type: string}
                            minors: {type: array, items: {type: integer, format: int32}}
