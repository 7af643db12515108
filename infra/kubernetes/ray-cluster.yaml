apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kernel-farm
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: kernel-farm-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    # It counts from when the servers give a node's CPUs back, which is after FARM_WORKER_IDLE.
    idleTimeoutSeconds: 60
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", object-store-memory: "536870912"}
    template:
      spec:
        securityContext:
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: kernel-farm
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            resources:
              requests: {cpu: "1", memory: 3Gi}
              limits: {memory: 3Gi}
  workerGroupSpecs:
    - groupName: compilers
      replicas: 1
      # `--fallback local` gives up on a farm that has no workers long before a pod can start, and cancels its job.
      # From none, the pipelines in infra/ci would therefore never fill the cache.
      minReplicas: 1
      maxReplicas: 16
      rayStartParams: {num-cpus: "8", object-store-memory: "536870912"}
      template:
        spec:
          # Workers run the compiler on anybody's source, and have no use for the Kubernetes API.
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          # This gives the pod an init process, to reap the children of a worker that has been killed.
          shareProcessNamespace: true
          containers:
            - name: worker
              image: kernel-farm
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              # Workers upload their own results. They never see the database.
              envFrom:
                - secretRef: {name: kernel-farm-s3}
              resources:
                # 1 GiB for each worker, and room for one kernel to reach FARM_COMPILE_MEMORY_MIB.
                requests: {cpu: "8", memory: 12Gi}
                limits: {memory: 12Gi}
