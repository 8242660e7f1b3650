# An autoscaled cluster whose nodes have four GPUs of 48 GB or more: one denoiser group a node.
# Change `database` and `storage`. Their passwords go in every node's environment.
# It has never run on a GPU. Check it with: reelserve plan THIS_FILE --gpus 4,4 --gpu-memory 44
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
          # All the small shares fit beside one rank's, so the replicas may start in any order.
          gpus: {text_encoder: 0.01, denoiser: 0.95, vae_decoder: 0.01}
      vlm: {source: Qwen/Qwen3.5-2B, gpus: 0.01}
      wait_for_resources: true
      api_keys_env: REELSERVE_CLUSTER_KEYS # unlike the default variable, this one must be set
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
