# Wan2.2 A14B on four GPUs of 24 GB. Each holds a quarter of both experts, so the denoiser is not offloaded.
# It has never run on a GPU. Check it with: reelserve plan THIS_FILE --gpus 4 --gpu-memory 23
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: reelserve
    route_prefix: /
    import_path: reelserve.app:build
    args:
      models:
        - source: Wan-AI/Wan2.2-T2V-A14B-Diffusers
          sequence_parallel: 4
          shard_weights: true
          vae_tiling: true # auto would rather decode whole frames, and offload one expert to make room
      vlm: null

    deployments:
      - name: TextEncoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
      - name: Denoiser
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 2}
      - name: VaeDecoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
