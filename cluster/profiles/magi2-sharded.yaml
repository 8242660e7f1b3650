# MAGI-2 Preview on eight GPUs of 80 GB, all of which denoise. The ranks share one copy of the dense layers,
# and the text encoder is offloaded so that it can take turns with one of them.
# It has never run on a GPU. Check it with: reelserve plan THIS_FILE --gpus 8 --gpu-memory 79
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: reelserve
    route_prefix: /
    import_path: reelserve.app:build
    args:
      models:
        - source: sand-ai/MAGI-2-preview
          sequence_parallel: 8
          shard_weights: true
      vlm: {source: Qwen/Qwen3.5-4B}

    deployments:
      - name: TextEncoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
      - name: Denoiser
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 2}
      - name: VaeDecoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
