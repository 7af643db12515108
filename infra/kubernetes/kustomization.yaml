# It needs the KubeRay operator, a PostgreSQL, a bucket and three Secrets. docs/serving/deployment.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [ray-cluster.yaml, server.yaml]
images:
  # Add `newName` for where you pushed it.
  - {name: kernel-farm, newTag: 0.1.0}
