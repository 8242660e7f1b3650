# Two GPUs of 24 GB or more: one for each guidance branch.
# It has never run on a GPU. Check it with: reelserve plan THIS_FILE --gpus 2 --gpu-memory 22
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: reelserve
    route_prefix: /
    import_path: reelserve.app:build
    args:
      models:
        - source: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
          cfg_parallel: 2
      vlm: {source: Qwen/Qwen3.5-2B}

    deployments:
      - name: TextEncoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
      - name: Denoiser
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 2}
      - name: VaeDecoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
