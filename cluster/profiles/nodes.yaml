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
          # Over a half keeps ranks apart, and the rest of each GPU is left for the other stages.
          gpus: {text_encoder: 0.25, denoiser: 0.55, vae_decoder: 0.25}
      vlm: {source: Qwen/Qwen3.5-2B, gpus: 0.25}
      wait_for_resources: true
      api_keys_env: REELSERVE_CLUSTER_KEYS # unlike the default variable, this one must be set
      database: postgresql://reelserve@postgres.example.com/reelserve
      storage: s3://example-bucket/reelserve

    deployments:
      - name: TextEncoder
        autoscaling_config: {min_replicas: 2, max_replicas: 4, target_ongoing_requests: 4}
      - name: Denoiser
        autoscaling_config: {min_replicas: 2, max_replicas: 4, target_ongoing_requests: 2}
      - name: VaeDecoder
        autoscaling_config: {min_replicas: 2, max_replicas: 4, target_ongoing_requests: 4}
      - name: Ingress
        num_replicas: 2
