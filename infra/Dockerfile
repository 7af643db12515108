# One image for servers and Ray nodes, so that their toolchains cannot differ. From the repository's root:
#   docker build -f infra/Dockerfile -t kernel-farm:0.1.0 .
FROM python:3.11-slim-bookworm AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim-bookworm
# KubeRay probes its pods with wget, through the agent that ray[default] brings.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheels /wheels
# The version of jaxlib is part of every key, and the wheel leaves it open for the sake of users who have JAX.
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda]" "ray[default]" jaxlib==0.10.2

# With this file in its home, Ray asks no cloud metadata service where it runs.
RUN useradd --create-home --uid 1000 farm && echo '{}' > /home/farm/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/farm
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:// RAY_worker_niceness=0 FARM_HOST=0.0.0.0
EXPOSE 8080
CMD ["farm", "serve"]
