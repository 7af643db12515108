# One image for servers and Ray nodes, so that their toolchains cannot differ. From the repository's root:
#   docker build -f infra/Dockerfile -t kernel-farm:0.1.0 .
FROM python:3.11-slim-bookworm AS wheel
COPY . /source
# This compiles the C runtime too. pip installs the compiler for it.
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim-bookworm
# The health checks use wget. Debian's mirrors drop old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheels /wheels
# These are the source languages besides MLIR. Without Triton, the image is 1 GB smaller.
ARG EXTRAS=cuda,triton
# KubeRay probes a node through the agent that ray[default] brings, and the wheel pins Ray's version.
# The version of jaxlib is part of every key, and the wheel leaves it open for the sake of users who have JAX.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRAS]" "ray[default]" jaxlib==0.10.2

# With this file in its home, Ray asks no cloud metadata service where it runs.
RUN useradd --create-home --uid 1000 farm && echo '{}' > /home/farm/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/farm
ENV HOME=/home/farm RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:// RAY_worker_niceness=0
# After SIGTERM, a node would wait 30 s for its workers to leave. They never do, and the farm repeats their work anyway.
ENV RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
ENV FARM_HOST=0.0.0.0
EXPOSE 8080
CMD ["farm", "serve"]
