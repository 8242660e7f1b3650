# For KubeRay 1.6 or later. It has never been applied to a cluster; docs/deploy.md has the steps.
# Change the image, and `database` and `storage`. serveConfigV2 is profiles/nodes.yaml.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: reelserve
spec:
  # After an upgrade the old cluster stays this long, so that its clips finish. KubeRay's default is 60.
  rayClusterDeletionDelaySeconds: 7200
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: reelserve
        route_prefix: /
        import_path: reelserve.app:build
        args:
          models:
            - source: Wan-AI/Wan2.2-TI2V-5B-Diffusers
              cfg_parallel: 2
              sequence_parallel: 2
              gpus: {text_encoder: 0.01, denoiser: 0.95, vae_decoder: 0.01}
          vlm: {source: Qwen/Qwen3.5-2B, gpus: 0.01}
          wait_for_resources: true
          api_keys_env: REELSERVE_CLUSTER_KEYS
          database: postgresql://reelserve@postgres.example.com/reelserve
          storage: s3://example-bucket/reelserve
        deployments:
          - name: TextEncoder
            max_replicas_per_node: 1
            autoscaling_config: {min_replicas: 2, max_replicas: 4, target_ongoing_requests: 4}
          - name: Denoiser
            autoscaling_config: {min_replicas: 2, max_replicas: 4, target_ongoing_requests: 2}
          - name: VaeDecoder
            max_replicas_per_node: 1
            autoscaling_config: {min_replicas: 2, max_replicas: 4, target_ongoing_requests: 4}
          - name: Ingress
            num_replicas: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 600} # a new node takes minutes to load a model
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # keeps replicas off the head
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/reelserve:0.2.0
              envFrom: &secrets [{secretRef: {name: reelserve}}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            # An evicted pod drains its replicas first. Ray's time-out, below, must end before this one.
            terminationGracePeriodSeconds: 7260
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "7200"}]
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "32", memory: 192Gi, nvidia.com/gpu: 4}
                  limits: {cpu: "32", memory: 192Gi, nvidia.com/gpu: 4}
                volumeMounts: [{name: cache, mountPath: /home/ray/.cache}]
            # With a claim that pods share instead, the weights are downloaded once.
            volumes: [{name: cache, emptyDir: {}}]
