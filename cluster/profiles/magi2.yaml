# MAGI-2 Preview on eight GPUs of 80 GB. Its 12 MoE heads go two to a rank on six ranks, as they
# would on eight, so the text encoder has a GPU of its own and the decoders the last.
# It has never run on a GPU. Check it with: reelserve plan THIS_FILE --gpus 8 --gpu-memory 79
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: reelserve
    route_prefix: /
    import_path: reelserve.app:build
    args:
      models:
        - source: sand-ai/MAGI-2-preview
          sequence_parallel: 6
          gpus: {text_encoder: 1, denoiser: 1, vae_decoder: 0.5}
      vlm: {source: Qwen/Qwen3.5-4B, gpus: 0.5}

    deployments:
      - name: TextEncoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
      - name: Denoiser
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 2}
      - name: VaeDecoder
        autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 4}
