# A part of the RayService resource (ray.io/v1) of KubeRay, https://github.com/ray-project/kuberay, Apache-2.0.
# Field names, types and enums were transcribed from ray-operator/config/crd/bases/ray.io_rayservices.yaml
# and, for newer fields, docs/reference/api.md. Unknown fields are refused here; the API server drops them.
# Pod templates are left open: the tests check them against Kubernetes' own schema.
type: object
additionalProperties: false
required: [apiVersion, kind, metadata, spec]
properties:
  apiVersion: {const: ray.io/v1}
  kind: {const: RayService}
  metadata: {type: object}
  spec:
    type: object
    additionalProperties: false
    properties:
      serveConfigV2: {type: string}
      rayClusterDeletionDelaySeconds: {type: integer, minimum: 0}
      excludeHeadPodFromServeSvc: {type: boolean}
      rayClusterConfig:
        type: object
        additionalProperties: false
        properties:
          rayVersion: {type: string}
          enableInTreeAutoscaling: {type: boolean}
          authOptions:
            type: object
            additionalProperties: false
            properties:
              mode: {enum: [disabled, token]}
              secretName: {type: string}
          autoscalerOptions:
            type: object
            additionalProperties: false
            properties:
              idleTimeoutSeconds: {type: integer}
              image: {type: string}
              upscalingMode: {enum: [Default, Aggressive, Conservative]}
              version: {enum: [v1, v2]}
          headGroupSpec:
            type: object
            additionalProperties: false
            properties:
              enableIngress: {type: boolean}
              serviceType: {type: string}
              rayStartParams: &parameters {type: object, additionalProperties: {type: string}}
              template: {type: object}
          workerGroupSpecs:
            type: array
            items:
              type: object
              additionalProperties: false
              properties:
                groupName: {type: string}
                replicas: {type: integer}
                minReplicas: {type: integer}
                maxReplicas: {type: integer}
                numOfHosts: {type: integer}
                idleTimeoutSeconds: {type: integer}
                rayStartParams: *parameters
                template: {type: object}
