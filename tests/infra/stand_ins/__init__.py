"""Stand-ins for the platforms that run infra/: a container engine, Compose, Kubernetes with KubeRay, and CI runners.

Each reads the real files, and runs their commands unchanged as plain processes. docs/serving/deployment.md says what
that proves.
"""
