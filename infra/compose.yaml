# A whole farm on one machine. docs/serving/deployment.md says how to start it.
name: kernel-farm

x-farm: &farm
  image: kernel-farm:0.1.0
  # The service `server` builds this image. One of the same name in a public registry would be a stranger's.
  pull_policy: never
  init: true
  restart: unless-stopped
  # For Ray's object store.
  shm_size: 1gb
  # Ray holds several sockets for each worker, and an engine's default can be as low as 1,024 descriptors.
  ulimits: {nofile: 65536}
  networks: [inside]

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env}

x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: farm
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it in infra/.env}

services:
  server:
    <<: *farm
    build: {context: .., dockerfile: infra/Dockerfile}
    environment:
      <<: [*ray, *s3]
      FARM_RAY: head:6379
      FARM_STORE: s3://farm/cache
      FARM_DB: postgresql://farm@postgres/farm
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      FARM_MAX_SIZE: 50GiB
    # On loopback, for a proxy that adds TLS.
    ports: ["127.0.0.1:8080:8080"]
    networks: [inside, outside]
    # A server takes up to 30 s to stop if Ray and the index have frozen.
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]
      start_period: 90s
    # A server exits if it cannot use one of these when it starts.
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_healthy}
      head: {condition: service_healthy}

  head:
    <<: *farm
    command: [ray, start, --block, --head, --port=6379, --num-cpus=0, --object-store-memory=536870912, --include-dashboard=false]
    environment: *ray
    healthcheck:
      # This only connects. `ray health-check` would spend a second of CPU time on importing Ray, every time.
      test: [CMD, bash, -c, ": < /dev/tcp/head/6379"]
      interval: 2s
      start_period: 90s

  worker:
    <<: *farm
    command: [ray, start, --block, "--address=head:6379", "--num-cpus=${WORKER_CPUS:-2}", --object-store-memory=536870912]
    environment:
      <<: [*ray, *s3]
    deploy: {replicas: 2}
    depends_on:
      head: {condition: service_healthy}

  postgres:
    image: postgres:15
    restart: unless-stopped
    # Parallel queries share memory, and can need more than the default 64 MB.
    shm_size: 256mb
    environment:
      POSTGRES_USER: farm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes: ["index:/var/lib/postgresql/data"]
    networks: [inside]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, farm]
      interval: 2s
      retries: 30

  s3:
    # MinIO has withdrawn its images from Docker Hub.
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    restart: unless-stopped
    # On a single drive, a folder is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/farm && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: farm
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?set it in infra/.env}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes: ["store:/data"]
    networks: [inside]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:9000/minio/health/cluster"]
      interval: 2s
      retries: 30

networks:
  # No route leads out of this one.
  inside: {internal: true}
  outside: {}

volumes:
  index: {}
  store: {}
