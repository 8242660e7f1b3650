# Start with `reelserve up serve_config.yaml`. docs/configuration.md lists every key.
http_options: {host: 127.0.0.1, port: 8000}

applications:
  - name: reelserve
    route_prefix: /
    import_path: reelserve.app:build
    args:
      models:
        - source: auto # or a hub id such as Wan-AI/Wan2.2-TI2V-5B-Diffusers, a folder, or demo
          cfg_parallel: 1
          sequence_parallel: 1
      vlm: {source: auto} # or a hub id or folder, a list of them, or null; loads on first use

    # To scale, change these numbers and run `serve deploy serve_config.yaml`: nothing restarts.
    # With several models, the names end in -NAME.
    deployments:
      - name: TextEncoder
        autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 4}
      - name: Denoiser
        autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 2}
      - name: VaeDecoder
        autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 4}
      - name: Vlm
        autoscaling_config: {min_replicas: 0, max_replicas: 1, target_ongoing_requests: 16, downscale_delay_s: 600}
