# A whole farm on one machine. docs/serving/deployment.md says how to start it.
name: kernel-farm

x-farm: &farm
  image: kernel-farm:0.1.0
  build: {context: .., dockerfile: infra/Dockerfile}
  init: true
  restart: unless-stopped
  # For Ray's object store.
  shm_size: 1gb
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
    command: [farm, serve]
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
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]
      start_period: 60s
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}
      head: {condition: service_started}

  head:
    <<: *farm
    command: [ray, start, --block, --head, --port=6379, --num-cpus=0, --object-store-memory=536870912, --include-dashboard=false]
    environment: *ray

  worker:
    <<: *farm
    command: [ray, start, --block, "--address=head:6379", "--num-cpus=${WORKER_CPUS:-2}", --object-store-memory=536870912]
    environment:
      <<: [*ray, *s3]
    deploy: {replicas: 2}
    depends_on: [head]

  postgres:
    image: postgres:15
    restart: unless-stopped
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
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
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

networks:
  # No route leads out of this one.
  inside: {internal: true}
  outside: {}

volumes:
  index: {}
  store: {}
