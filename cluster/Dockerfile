# From the repository's root: docker build -f cluster/Dockerfile -t reelserve .
# This image has never been built. torch's wheels bring CUDA; the host brings the driver, 580 or later.
FROM python:3.11-slim-bookworm

# Compilers for torch.compile, rsync for `ray up`, wget for KubeRay's probes.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE serve_config.yaml /src/
COPY reelserve /src/reelserve
COPY deployments /src/deployments
COPY models /src/models
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[postgres,s3,quant,gguf]" && rm -rf /src

# The first user of most machine images has this id too, so the token that `ray up` mounts is readable.
RUN useradd --create-home --uid 1000 ray
USER ray
# `ray up` reads this from the image to expand `~` in its mounts. Without it, the token lands in /root.
ENV HOME=/home/ray
WORKDIR /home/ray
# Made here, so that volumes mounted on them belong to the user.
RUN mkdir -p .cache .local/share/reelserve .ray
# A published port reaches the container from outside its loopback.
COPY --chown=ray serve_config.yaml serve_config.yaml
RUN sed -i 's/host: 127.0.0.1/host: 0.0.0.0/' serve_config.yaml

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
# A frozen replica is killed at once, instead of keeping its GPU for its whole drain time.
ENV RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1
EXPOSE 8000
CMD ["reelserve", "up", "serve_config.yaml"]
